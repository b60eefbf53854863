/* What the two ways of scattering share: the keys that stand for the target's rows. */
#ifndef BULKHEAD_KERNELS_CUDA_SCATTER_CUH
#define BULKHEAD_KERNELS_CUDA_SCATTER_CUH

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/ids.cuh"

/* A key is the row's bounded id, or else (offset - lowest) >> shift. Without a shift, the row is at
 * lowest + key * stride. A missing row's key is `missing`, which is above all others. */
struct Keys {
    bk_ids ids;
    const int64_t *offsets;
    int64_t rows, lowest, stride;
    uint64_t missing;
    int shift;
    gpu_signals *signals;

    template <int N>
    GPU_INLINE void read(const int64_t (&at)[N], uint64_t (&out)[N]) const {
        int64_t raw[N];
        bool bad_index = false;
        read_ids(offsets ? offsets : ids.data, offsets ? BK_INT64 : ids.dtype, at, raw);
        GPU_EACH(u, N) {
            if (offsets != nullptr) {
                out[u] = raw[u] == BK_MISSING ? missing : (raw[u] - lowest) >> shift;
            } else {
                const int64_t id = bk_bound(ids.bounds, ids.dtype == BK_UINT64, raw[u], ids.length);
                bad_index |= id < 0;
                out[u] = id < 0 ? missing : stride != 0 ? id : 0;
            }
        }
        if (bad_index && bk_bounds_fail(ids.bounds))
            signals->bad_index = 1;
    }
};

/* Whether gpu_accumulate can do the scatter, and would be the faster. */
bool gpu_accumulates(const bk_scatter &scatter);
/* If sorted_keys is not NULL, it and the values have 32 bits each and replace the scatter's own. */
bk_status gpu_accumulate(bk_device *device, const bk_scatter &scatter, const Keys &keys,
                         const void *sorted_keys, const void *sorted_values);

#endif
