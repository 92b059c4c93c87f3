pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
pkg_check_modules(LIBEVENT REQUIRED IMPORTED_TARGET GLOBAL libevent libevent_pthreads)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)

deltad_library(common PkgConfig::JANSSON PkgConfig::LIBEVENT PkgConfig::CRYPTO Threads::Threads m)
