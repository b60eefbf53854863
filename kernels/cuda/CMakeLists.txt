find_package(Threads REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# CMake links NVRTC's users with the driver, which it does not need and a machine may not have.
set_target_properties(CUDA::nvrtc PROPERTIES INTERFACE_LINK_LIBRARIES "")

# From a program to a cubin. It needs no GPU, so it is tested everywhere.
add_library(kernels-compiler STATIC cache.c compile.c generate.c generate_search.c signature.c
                                    source.c)
# By its path, since the target CUDA::nvrtc would also link the driver.
get_target_property(nvrtc CUDA::nvrtc IMPORTED_LOCATION)
target_link_libraries(kernels-compiler PRIVATE kernels-support ${nvrtc} CUDA::toolkit
                                               plumbing PkgConfig::xxhash)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH kernels)
set(embedded ops.h ordering.h types.h scalar.h cuda/launch.h cuda/common.cuh
             cuda/skeletons.cuh search.h cuda/search_job.h cuda/row_sums.cuh cuda/exact_scan.cuh
             cuda/ranges.cuh cuda/tensor_scan.cuh)
list(TRANSFORM embedded PREPEND ${kernels}/)
set_source_files_properties(generate.c generate_search.c PROPERTIES OBJECT_DEPENDS "${embedded}"
                            COMPILE_DEFINITIONS KERNELS_SOURCE_DIR="${kernels}")

add_executable(bulkhead-compiler compiler_main.c)
target_link_libraries(bulkhead-compiler PRIVATE CUDA::nvrtc)
install(TARGETS bulkhead-compiler)

# All but the tier policy. The runtime is static, and looks for the driver only when it is used.
add_library(kernels-gpu OBJECT device.c memory.c programs.c tiers.c trace.c user_kernel.c
                               accumulate.cu buckets.cu drill.cu interpreter.cu order.cu rows.cu
                               scatter.cu selection.cu sort.cu tile_sums.cu
                               contention.c row_copies.c
                               product.cu search.c search_choose.cu search_queries.cu
                               hash.cu reindex.cu scan.cu sort_rows.cu top_k.cu)
target_link_libraries(kernels-gpu PUBLIC kernels-compiler kernels-support CUDA::cudart_static
                                         Threads::Threads)
target_compile_features(kernels-gpu PRIVATE cuda_std_17)
target_compile_options(kernels-gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
if(BULKHEAD_WERROR)
  target_compile_options(kernels-gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()

add_library(kernels-cuda STATIC policy.c)
target_link_libraries(kernels-cuda PRIVATE kernels-gpu)

if(BULKHEAD_TESTS)
  add_library(kernels-cuda-eager STATIC ${PROJECT_SOURCE_DIR}/tests/kernels/eager.c)
  target_link_libraries(kernels-cuda-eager PRIVATE kernels-gpu)
endif()
