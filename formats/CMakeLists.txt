pkg_check_modules(json_c REQUIRED IMPORTED_TARGET json-c)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

add_library(formats STATIC npy.c npz.c reader.c report.c safetensors.c)
target_link_libraries(formats PUBLIC proto PkgConfig::json_c PRIVATE PkgConfig::zip)

bulkhead_fuzzer(files files.c formats)
