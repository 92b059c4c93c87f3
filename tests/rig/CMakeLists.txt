add_library(rig STATIC moe_case.c rig.c)
target_link_libraries(rig PUBLIC kernels)
