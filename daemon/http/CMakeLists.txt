pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd)

    deltad_library(daemon_http daemon_api proto PkgConfig::MICROHTTPD)
