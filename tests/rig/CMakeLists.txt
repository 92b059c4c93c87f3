add_library(rig STATIC rig.c)
target_link_libraries(rig PUBLIC kernels)
