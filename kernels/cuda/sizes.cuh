/* Kernels that only move elements are built once for each size of element. */
#ifndef BULKHEAD_KERNELS_CUDA_SIZES_CUH
#define BULKHEAD_KERNELS_CUDA_SIZES_CUH

#include "kernels/cuda/common.cuh"

/* choose is given a value of a type that has `size` bytes, and returns the kernel for that type. */
template <class Choose>
const void *kernel_for_size(int size, Choose choose) {
    return size == 1   ? reinterpret_cast<const void *>(choose(uint8_t()))
           : size == 2 ? reinterpret_cast<const void *>(choose(uint16_t()))
           : size == 4 ? reinterpret_cast<const void *>(choose(uint32_t()))
           : size == 8 ? reinterpret_cast<const void *>(choose(uint64_t()))
                       : reinterpret_cast<const void *>(choose(bk_Z()));
}

#endif
