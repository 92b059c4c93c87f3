pkg_check_modules(UCX REQUIRED IMPORTED_TARGET GLOBAL ucx>=1.13)
pkg_check_modules(IBVERBS REQUIRED IMPORTED_TARGET GLOBAL libibverbs)
pkg_check_modules(NET_XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

deltad_library(net common PkgConfig::UCX PkgConfig::IBVERBS PkgConfig::NET_XXHASH)
