/* Bulk sums whose rows seem to be in order, into a target that must be saved.
 *
 * A block reads one tile of the target, saves it, adds the tile's rows in shared memory and writes
 * it back. So the target is read once, where a copy followed by a scatter would read it twice.
 *
 * Bisection gives the tiles ranges of rows. Its answers rise with the key even if the rows are out
 * of order, so every row is in one range. Strays, which are in the wrong range or in a crowded
 * one, are left to a second pass. */
#include "kernels/cuda/scatter.cuh"
#include "kernels/cuda/skeletons.cuh"

namespace {

constexpr int IN_FLIGHT = 4;

struct TileSum {
    Keys keys;
    bk_scatter task;
    uint32_t count, *starts, *has_strays;
};

GPU_KERNEL(find_starts, TileSum sum) {
    const uint64_t tile = thread_number();
    if (tile > sum.count)
        return;
    uint32_t high = sum.keys.rows, low = tile == sum.count ? high : 0;
    while (low < high) {
        const int64_t middle[1] = {(low + high) / 2};
        uint64_t key[1];
        sum.keys.read(middle, key);
        if (key[0] / BK_UNDO_TILE < tile)
            low = middle[0] + 1;
        else
            high = middle[0];
    }
    sum.starts[tile] = low;
}

/* Atomics on one address queue up, so neighbouring lanes with one key first add up their values.
 * Returns whether this lane has the total. */
template <class T>
GPU_INLINE bool total_runs(uint32_t key, T &value) {
    const int lane = threadIdx.x % 32;
    const uint32_t ends = __ballot_sync(WHOLE_WARP, key != __shfl_down_sync(WHOLE_WARP, key, 1));
    if (ends == WHOLE_WARP >> 1)
        return true;
    const int start = 32 - __clz(ends & ((1u << lane) - 1));
    GPU_EACH(i, 5) {
        const T before = __shfl_up_sync(WHOLE_WARP, value, 1 << i);
        value = lane - (1 << i) >= start ? before + value : value;
    }
    return lane == 31 || (ends >> lane & 1);
}

/* A thread's share of the block's rows from `first` on. */
template <class T, class Value>
struct Rows {
    uint32_t keys[IN_FLIGHT]; /* Missing for a row past the end. */
    T values[IN_FLIGHT];

    GPU_INLINE Rows(const TileSum &sum, uint32_t first, uint32_t end) {
        int64_t at[IN_FLIGHT];
        uint64_t wide[IN_FLIGHT];
        first += threadIdx.x;
        GPU_EACH(u, IN_FLIGHT) {
            at[u] = lesser(first + u * GPU_BLOCK, end > 0 ? end - 1 : 0);
            values[u] = static_cast<const Value *>(sum.task.values)[at[u] * sum.task.row_stride];
        }
        sum.keys.read(at, wide);
        GPU_EACH(u, IN_FLIGHT) keys[u] = first + u * GPU_BLOCK < end ? wide[u] : sum.keys.missing;
    }

    /* Returns whether any was a stray. */
    GPU_INLINE bool add(const TileSum &sum, T *tile) {
        bool strays = false;
        GPU_EACH(u, IN_FLIGHT) {
            if (!total_runs(keys[u], values[u]) || keys[u] == sum.keys.missing)
                continue;
            if (keys[u] / BK_UNDO_TILE == blockIdx.x)
                atomicAdd(&tile[keys[u] % BK_UNDO_TILE], values[u]);
            else
                strays = true;
        }
        return strays;
    }
};

/* A block waits at its fences, so as many as can should share a multiprocessor. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int MOST_BLOCKS = 2048 / GPU_BLOCK;
#else
constexpr int MOST_BLOCKS = 1024 / GPU_BLOCK;
#endif

template <class T, class Value>
__global__ void __launch_bounds__(GPU_BLOCK, MOST_BLOCKS * 4 / sizeof(T))
    sum_into_tile(const __grid_constant__ TileSum sum) {
    using Wide = Vector<T, 16 / sizeof(T)>;
    constexpr int EACH = BK_UNDO_TILE * sizeof(T) / sizeof(Wide) / GPU_BLOCK;
    __shared__ Wide held[EACH * GPU_BLOCK];
    const bk_undo &undo = sum.task.undo;
    const int64_t offset = int64_t(blockIdx.x) * BK_UNDO_TILE;
    T *live = static_cast<T *>(sum.task.target.base.data) + offset, *tile = held[0].lanes;
    const uint32_t begin = sum.starts[blockIdx.x], next = sum.starts[blockIdx.x + 1];
    const uint32_t end = lesser(next, begin + MOST_TILE_ROWS);
    const bool whole = blockIdx.x < undo.tiles; /* The rest has been saved already. */
    const int rest = whole ? 0 : int(sum.keys.missing - offset);
    pulse_for_block(sum.keys.signals);

    if (whole) {
        Wide old[EACH], *saved = reinterpret_cast<Wide *>(static_cast<T *>(undo.values) + offset);
        GPU_EACH(i, EACH) old[i] = reinterpret_cast<Wide *>(live)[i * GPU_BLOCK + threadIdx.x];
        GPU_EACH(i, EACH) {
            held[i * GPU_BLOCK + threadIdx.x] = saved[i * GPU_BLOCK + threadIdx.x] = old[i];
        }
    }
    for (int i = threadIdx.x; i < rest; i += GPU_BLOCK)
        tile[i] = live[i];
    Rows<T, Value> rows(sum, begin, end);

    /* However the kernel ends, the old values land before their offset, and that before the new. */
    __syncthreads();
    if (whole && threadIdx.x == 0) {
        __threadfence();
        undo.offsets[blockIdx.x] = offset;
        __threadfence();
    }
    if (begin == end)
        return;
    bool strays = rows.add(sum, tile) || end < next;
    for (uint32_t first = begin; (first += IN_FLIGHT * GPU_BLOCK) < end;)
        strays |= Rows<T, Value>(sum, first, end).add(sum, tile);
    if (__syncthreads_or(strays) && threadIdx.x == 0)
        *sum.has_strays = 1;

    if (whole) {
        GPU_EACH(i, EACH) {
            reinterpret_cast<Wide *>(live)[i * GPU_BLOCK + threadIdx.x] =
                held[i * GPU_BLOCK + threadIdx.x];
        }
    }
    for (int i = threadIdx.x; i < rest; i += GPU_BLOCK)
        live[i] = tile[i];
}

} // namespace

bool gpu_sums_in_tiles(const bk_scatter &scatter) {
    return scatter.undo.tiles > 0 && uintptr_t(scatter.target.base.data) % 16 == 0 &&
           scatter.target.rows <= scatter.ids.length;
}

bk_status gpu_sum_in_tiles(bk_device *device, const bk_scatter &scatter, const Keys &keys) {
    const uint32_t count = bk_divide_up(scatter.ids.length, BK_UNDO_TILE);
    void *starts;
    bk_status status = bk_scratch(device, (count + 1) * sizeof(uint32_t), &starts);
    if (status != BK_OK)
        return status;
    const TileSum sum = {keys, scatter, count, static_cast<uint32_t *>(starts),
                         &device->page->disordered};
    *sum.has_strays = 0;
    const void *kernel = kernel_for_sum(scatter, [](auto total, auto value) {
        return sum_into_tile<decltype(total), decltype(value)>;
    });
    status = gpu_launch(device, reinterpret_cast<const void *>(find_starts),
                        bk_divide_up(count + 1, GPU_BLOCK), &sum);
    if (status == BK_OK)
        status = gpu_launch(device, kernel, count, &sum);
    if (status == BK_OK)
        status = gpu_drain(device);
    if (status == BK_OK && *sum.has_strays != 0)
        status = gpu_accumulate(device, scatter, keys, {nullptr, nullptr, sum.starts});
    bk_scratch_free(device, starts);
    return status;
}
