pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

deltad_library(worker_model common PkgConfig::XXHASH)
