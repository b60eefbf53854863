# Programs that only tests and benchmarks use go to build/tests, apart from the shipped ones.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_subdirectory(kernels)
add_subdirectory(system)
add_subdirectory(faults)
add_subdirectory(persistence)
add_subdirectory(sandbox)
add_subdirectory(client)
add_subdirectory(cli)
add_subdirectory(bench)
add_subdirectory(packaging)
