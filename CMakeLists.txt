cmake_minimum_required(VERSION 3.22)
project(bulkhead VERSION 0.1.0 LANGUAGES C)

option(BULKHEAD_CUDA "Build the CUDA worker if the toolkit is present" ON)
option(BULKHEAD_TESTS "Build the tests and benchmarks (needs cmocka)" OFF)
option(BULKHEAD_SANITIZE "Build host code with ASan and UBSan" OFF)
option(BULKHEAD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)

add_compile_definitions(_GNU_SOURCE BULKHEAD_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})

# Arithmetic is NumPy's bit for bit, so a multiply and an add are never fused.
set(c_flags -ffp-contract=off -Wall -Wextra -Wshadow -Wformat=2 -Wstrict-prototypes
            -Wmissing-prototypes -Wvla)
if(BULKHEAD_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(BULKHEAD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND c_flags ${sanitizers} -fno-omit-frame-pointer)
  add_link_options("$<$<LINK_LANGUAGE:C>:${sanitizers}>")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

if(BULKHEAD_TESTS)
  enable_testing()
  pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
endif()

# A cmocka program that ctest runs: bulkhead_unit_test(NAME SOURCE LIBRARY...).
function(bulkhead_unit_test name source)
  if(BULKHEAD_TESTS)
    add_executable(test-${name} ${PROJECT_SOURCE_DIR}/tests/unit/${source})
    target_link_libraries(test-${name} PRIVATE PkgConfig::cmocka ${ARGN})
    set_target_properties(test-${name} PROPERTIES
                          RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    add_test(NAME ${name} COMMAND test-${name})
  endif()
endfunction()

add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(daemon/query)
add_subdirectory(daemon/worker)
add_subdirectory(daemon/supervisor)
add_subdirectory(formats)
add_subdirectory(client)
if(BULKHEAD_TESTS)
  add_subdirectory(tests)
endif()
