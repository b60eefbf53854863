# boot.sh builds this against the packages. It is built here so that it is warned about and linted.
add_executable(witness witness.c)
target_link_libraries(witness PRIVATE bulkhead-static)
