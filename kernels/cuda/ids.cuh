/* Loads of indices whose dtype is known only at run time. */
#ifndef BULKHEAD_KERNELS_CUDA_IDS_CUH
#define BULKHEAD_KERNELS_CUDA_IDS_CUH

#include <type_traits>

#include "kernels/cuda/common.cuh"

template <class T, class Void, int N>
GPU_INLINE void read_as(const Void *ids, const int64_t (&at)[N], int64_t (&out)[N]) {
    using Element = std::conditional_t<std::is_volatile_v<Void>, volatile T, T>;
    GPU_EACH(u, N) {
        out[u] = static_cast<const Element *>(ids)[at[u]];
    }
}

/* The N loads are in flight together. If Void is volatile, each is certain to happen only once. */
template <class Void, int N>
GPU_INLINE void read_ids(const Void *ids, bk_dtype dtype, const int64_t (&at)[N],
                         int64_t (&out)[N]) {
    if (dtype == BK_INT64 || dtype == BK_UINT64)
        read_as<int64_t>(ids, at, out);
    else if (dtype == BK_INT32)
        read_as<int32_t>(ids, at, out);
    else if (dtype == BK_UINT32)
        read_as<uint32_t>(ids, at, out);
    else if (dtype == BK_INT16)
        read_as<int16_t>(ids, at, out);
    else if (dtype == BK_UINT16)
        read_as<uint16_t>(ids, at, out);
    else if (dtype == BK_INT8)
        read_as<int8_t>(ids, at, out);
    else
        read_as<uint8_t>(ids, at, out);
    if (dtype == BK_BOOL) {
        GPU_EACH(u, N) {
            out[u] = out[u] != 0;
        }
    }
}

#endif
