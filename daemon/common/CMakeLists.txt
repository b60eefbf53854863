pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

add_library(daemon-common STATIC parses.c text.c)
target_link_libraries(daemon-common PUBLIC formats query worker-proto PkgConfig::xxhash unistring)
