add_library(rig STATIC attention.c moe_case.c split_case.c rig.c)
target_link_libraries(rig PUBLIC kernels)
