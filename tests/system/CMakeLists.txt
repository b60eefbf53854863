# The tests' own client reads the protocol from this, so that they need no protoc.
add_custom_target(
  protocol-descriptor ALL
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${PROJECT_BINARY_DIR}/proto/bulkhead.desc
          ${PROJECT_BINARY_DIR}/tests/bulkhead.desc)
add_dependencies(protocol-descriptor proto)
