# What is installed besides the programs and the .proto files, and the Debian package.

# The CUDA toolkit is often outside the loader's own paths.
if(DELTAD_HAS_CUDA)
  target_link_options(deltad-worker PRIVATE LINKER:-rpath,${CUDAToolkit_LIBRARY_DIR})
endif()

install(FILES systemd/deltad.service systemd/deltad-worker@.service DESTINATION lib/systemd/system)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION share/deltad USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/demo/model/ DESTINATION share/deltad/demo)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs/ DESTINATION share/doc/deltad)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/doc/deltad RENAME copyright)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The deltad developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed inference daemon for Kimi Linear")
set(CPACK_PACKAGE_DESCRIPTION
  "Serves the model over gRPC and OpenAI's HTTP API, from separate pools of\nprefill and decode workers.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ibverbs-providers, passwd")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/debian/postinst)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
