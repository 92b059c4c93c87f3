# One target a folder, made of the sources in that folder.

function(deltad_strict target)
  if(DELTAD_WERROR)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:C>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
  endif()
endfunction()

# deltad_library(NAME DEPENDENCY...): everything in this folder but main.c.
function(deltad_library name)
  file(GLOB sources CONFIGURE_DEPENDS *.c *.cu)
  list(FILTER sources EXCLUDE REGEX "/main\\.c$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
  deltad_strict(${name})
endfunction()

# deltad_program(NAME DEPENDENCY...): this folder's main.c, as bin/NAME.
function(deltad_program name)
  add_executable(${name} main.c)
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  deltad_strict(${name})
  install(TARGETS ${name})
endfunction()

# deltad_tests(PREFIX DEPENDENCY...): each test_X.c becomes the cmocka program tests/bin/PREFIX_X,
# linked with the folder's other sources. A test that exits with 77 counts as skipped.
function(deltad_tests prefix)
  file(GLOB tests CONFIGURE_DEPENDS test_*.c)
  file(GLOB support CONFIGURE_DEPENDS *.c)
  list(FILTER support EXCLUDE REGEX "/test_[^/]*\\.c$")
  set(libraries ${ARGN} PkgConfig::CMOCKA)
  if(support)
    add_library(${prefix}_support STATIC ${support})
    target_link_libraries(${prefix}_support PUBLIC ${libraries})
    set(libraries ${prefix}_support)
  endif()
  foreach(source ${tests})
    get_filename_component(stem ${source} NAME_WE)
    string(REGEX REPLACE "^test" ${prefix} name ${stem})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${libraries})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  endforeach()
endfunction()

# deltad_add_folders(PATTERN...): every matching folder that has a CMakeLists.txt.
function(deltad_add_folders)
  list(TRANSFORM ARGN APPEND /CMakeLists.txt)
  file(GLOB lists CONFIGURE_DEPENDS ${ARGN})
  foreach(list ${lists})
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
