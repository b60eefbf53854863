pkg_check_modules(protobuf_c REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

add_custom_command(
  OUTPUT bulkhead.pb-c.c bulkhead.pb-c.h
  COMMAND ${PROTOC_C} -I${CMAKE_CURRENT_SOURCE_DIR} --c_out=. bulkhead.proto
  DEPENDS bulkhead.proto)

add_library(proto STATIC bulkhead.pb-c.c frame.c)
target_link_libraries(proto PUBLIC PkgConfig::protobuf_c)
