/* table[ids], the request whose latency matters most. The ids and the output may be in host memory,
 * so a block reads its ids in one coalesced load and then moves its rows as one flat run of the
 * widest vectors that alignment allows. Each id is read once: a client may be changing it. */
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/gpu.h"
#include "kernels/rows.h"

namespace {

constexpr int IN_FLIGHT = 4; /* Vectors that a thread loads before it stores any. */
constexpr int MOST_ROWS = IN_FLIGHT * GPU_BLOCK;

struct Gather {
    bk_rows rows;
    gpu_divisor vectors; /* In a row. */
    int rows_per_block;
    gpu_signals *signals;
};

template <class T>
GPU_INLINE int64_t read_once(const void *ids, int64_t i) {
    return static_cast<const volatile T *>(ids)[i];
}

GPU_INLINE int64_t read_id(const bk_rows &rows, int64_t i) {
    switch (rows.id_dtype) {
    case BK_BOOL:
        return read_once<uint8_t>(rows.ids, i) != 0;
    case BK_INT8:
        return read_once<int8_t>(rows.ids, i);
    case BK_UINT8:
        return read_once<uint8_t>(rows.ids, i);
    case BK_INT16:
        return read_once<int16_t>(rows.ids, i);
    case BK_UINT16:
        return read_once<uint16_t>(rows.ids, i);
    case BK_INT32:
        return read_once<int32_t>(rows.ids, i);
    case BK_UINT32:
        return read_once<uint32_t>(rows.ids, i);
    default:
        return read_once<int64_t>(rows.ids, i);
    }
}

template <class Vector>
GPU_KERNEL(gather_rows, Gather gather) {
    __shared__ int64_t offsets[MOST_ROWS];
    const bk_rows &rows = gather.rows;
    const int64_t first = int64_t(blockIdx.x) * gather.rows_per_block;
    const uint32_t count = lesser<int64_t>(gather.rows_per_block, rows.count - first);
    for (uint32_t i = threadIdx.x; i < count; i += GPU_BLOCK) {
        const int64_t row = bk_bound(rows.bounds, rows.id_dtype == BK_UINT64,
                                     read_id(rows, first + i), rows.length);
        if (row < 0 && bk_bounds_fail(rows.bounds))
            gather.signals->bad_index = 1;
        offsets[i] = bk_offset(0, row, rows.row_stride);
    }
    if (blockIdx.x > 0) /* A small lookup is over too soon to need one. */
        pulse_for_block(gather.signals);
    __syncthreads();

    Vector *output = reinterpret_cast<Vector *>(rows.output + first * rows.row_size);
    const uint32_t total = count * uint32_t(gather.vectors.value);
    for (uint32_t start = threadIdx.x; start < total; start += IN_FLIGHT * GPU_BLOCK) {
        Vector loaded[IN_FLIGHT] = {};
        GPU_EACH(u, IN_FLIGHT) {
            const uint32_t i = start + u * GPU_BLOCK;
            const int64_t offset = i < total ? offsets[i / gather.vectors] : BK_MISSING;
            if (offset != BK_MISSING)
                loaded[u] =
                    reinterpret_cast<const Vector *>(rows.table + offset)[i % gather.vectors];
        }
        GPU_EACH(u, IN_FLIGHT) {
            if (start + u * GPU_BLOCK < total)
                output[start + u * GPU_BLOCK] = loaded[u];
        }
    }
}

} // namespace

bool gpu_gather_rows(bk_device *device, const bk_map *map, bk_status *status) {
    static void (*const kernels[])(Gather) = {gather_rows<uint8_t>, gather_rows<uint16_t>,
                                              gather_rows<uint32_t>, gather_rows<uint2>,
                                              gather_rows<uint4>};
    Gather gather;
    const bk_rows &rows = gather.rows;
    if (!bk_match_rows(map, &gather.rows))
        return false;
    const int size_bits = __builtin_ctzll(uintptr_t(rows.output) | uintptr_t(rows.table) |
                                          rows.row_size | rows.row_stride | sizeof(uint4));
    const int64_t vectors = rows.row_size >> size_bits;
    /* Few rows are spread out, as long as every thread has a vector. */
    const int64_t spread = bk_max(GPU_BLOCK / vectors, rows.count / device->multiprocessors);
    gather.vectors = gpu_divisor_of(vectors);
    gather.rows_per_block = int(bk_max(1, bk_min(spread, MOST_ROWS / vectors)));
    gather.signals = &device->page->signals;
    *status = gpu_launch(device, reinterpret_cast<const void *>(kernels[size_bits]),
                         bk_divide_up(rows.count, gather.rows_per_block), &gather);
    return true;
}
