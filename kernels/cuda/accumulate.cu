/* Bulk sums into single elements, with atomics, and so in no fixed order.
 *
 * Atomics on one address queue up, so each block first adds what it can in shared memory. If the
 * whole target fits there, it is held in as many copies as fit, which spreads the threads out.
 * Otherwise each slot goes to the first key that hashes to it, as a frequent key is likely to be,
 * and the losers go straight to the target. */
#include "kernels/cuda/scatter.cuh"

namespace {

constexpr int IN_FLIGHT = 4;
constexpr int SLOTS = 4096, HASH_BITS = 10;
constexpr int64_t BULK_ROWS = 1 << 17;
constexpr unsigned long long UNCLAIMED = ~0ULL;

struct Sum {
    Keys keys;
    void *target;
    const void *values;
    int64_t value_stride;
    const uint32_t *sorted_keys, *tile_starts;
    int copy_bits; /* 2^copy_bits copies of a target that fits. */
    int turns;     /* A block takes IN_FLIGHT * GPU_BLOCK rows in each. */
};

template <class T>
GPU_INLINE void add_to_target(T *element, T value) {
    atomicAdd(element, value);
}

/* The hardware's addition flushes subnormals. Beside a value this large, one in the target is
 * rounded away regardless, and the sum cannot be one. */
GPU_INLINE void add_to_target(float *element, float value) {
    if (fabsf(value) >= 0x1p-99f) {
        atomicAdd(element, value);
        return;
    }
    unsigned *bits = reinterpret_cast<unsigned *>(element);
    for (unsigned seen = __ldcg(bits), old = ~seen; seen != old;) {
        old = seen;
        const unsigned sum = __float_as_uint(__uint_as_float(old) + value);
        if (sum != old)
            seen = atomicCAS(bits, old, sum);
    }
}

/* Adding it changes nothing, not even the sign of a zero. */
template <class T>
constexpr T NOTHING = -T(0);

template <class T>
GPU_INLINE void flush(const Sum &sum, uint64_t key, T total) {
    bool nothing = total == 0;
    if constexpr (std::is_floating_point_v<T>)
        nothing &= signbit(total);
    if (!nothing)
        add_to_target(static_cast<T *>(sum.target) + sum.keys.offset(key), total);
}

GPU_INLINE bool is_stray(const uint32_t *tile_starts, int64_t row, uint64_t key) {
    const uint32_t *range = tile_starts + key / BK_UNDO_TILE;
    return row < range[0] || row >= lesser(range[1], range[0] + MOST_TILE_ROWS);
}

/* Calls add(key, value) for the block's rows. A warp that has only one key adds up its own. */
template <class T, class Value, bool STRAYS, class Add>
GPU_INLINE void each_row(const Sum &sum, Add add) {
    int64_t first = int64_t(blockIdx.x) * sum.turns * IN_FLIGHT * GPU_BLOCK + threadIdx.x;
    for (int turn = 0; turn < sum.turns; turn++, first += IN_FLIGHT * GPU_BLOCK) {
        int64_t at[IN_FLIGHT];
        uint64_t keys[IN_FLIGHT];
        T values[IN_FLIGHT];
        GPU_EACH(u, IN_FLIGHT) {
            at[u] = lesser(first + u * GPU_BLOCK, sum.keys.rows - 1);
            values[u] = static_cast<const Value *>(sum.values)[at[u] * sum.value_stride];
        }
        if (sum.sorted_keys != nullptr) {
            GPU_EACH(u, IN_FLIGHT) {
                keys[u] = sum.sorted_keys[at[u]];
            }
        } else {
            sum.keys.read(at, keys);
        }
        if constexpr (STRAYS) {
            GPU_EACH(u, IN_FLIGHT) {
                if (keys[u] != sum.keys.missing && !is_stray(sum.tile_starts, at[u], keys[u]))
                    keys[u] = sum.keys.missing;
            }
        }
        GPU_EACH(u, IN_FLIGHT) {
            const uint64_t key = first + u * GPU_BLOCK < sum.keys.rows ? keys[u] : sum.keys.missing;
            const bool shared = __all_sync(WHOLE_WARP, key == __shfl_sync(WHOLE_WARP, key, 0));
            for (int apart = 16; shared && apart > 0; apart /= 2)
                values[u] += __shfl_xor_sync(WHOLE_WARP, values[u], apart);
            if (key != sum.keys.missing && (!shared || threadIdx.x % 32 == 0))
                add(key, values[u]);
        }
    }
}

template <class T, class Value>
GPU_KERNEL(sum_into_few, Sum sum) {
    __shared__ T totals[SLOTS];
    const int bins = sum.keys.missing, copies = 1 << sum.copy_bits;
    pulse_for_block(sum.keys.signals);
    for (int slot = threadIdx.x; slot < bins * copies; slot += GPU_BLOCK)
        totals[slot] = NOTHING<T>;
    __syncthreads();
    each_row<T, Value, false>(sum, [&](uint64_t key, T value) {
        atomicAdd(&totals[(int(key) << sum.copy_bits) + (threadIdx.x & (copies - 1))], value);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += GPU_BLOCK) {
        T total = NOTHING<T>;
        for (int copy = 0; copy < copies; copy++) /* Each thread starts in another bank. */
            total += totals[bin * copies + ((copy + bin) & (copies - 1))];
        flush(sum, bin, total);
    }
}

template <class T, class Value, bool STRAYS>
GPU_KERNEL(sum_into_many, Sum sum) {
    __shared__ T totals[1 << HASH_BITS];
    __shared__ unsigned long long owners[1 << HASH_BITS];
    pulse_for_block(sum.keys.signals);
    for (int slot = threadIdx.x; slot < 1 << HASH_BITS; slot += GPU_BLOCK) {
        totals[slot] = NOTHING<T>;
        owners[slot] = UNCLAIMED;
    }
    __syncthreads();
    each_row<T, Value, STRAYS>(sum, [&](uint64_t key, T value) {
        /* The first to claim a slot also goes to the target: most keys come only once. */
        const uint32_t slot = uint32_t(key) * 0x9e3779b9u >> (32 - HASH_BITS);
        if (atomicCAS(&owners[slot], UNCLAIMED, key) == key)
            atomicAdd(&totals[slot], value);
        else
            flush(sum, key, value);
    });
    __syncthreads();
    for (int slot = threadIdx.x; slot < 1 << HASH_BITS; slot += GPU_BLOCK)
        flush(sum, owners[slot], totals[slot]);
}

} // namespace

bool gpu_accumulates(const bk_scatter &scatter) {
    const bk_region &target = scatter.target;
    const bk_class type = bk_dtype_class(scatter.dtype);
    return target.rows >= BULK_ROWS && bk_points(target.shape, 0, target.rank) == 1 &&
           bk_only_adds(&scatter) && scatter.combine == scatter.update.ops[0] &&
           (scatter.dtype == target.base.dtype || bk_widens(&scatter)) &&
           bk_dtype_size(scatter.dtype) >= 4 && type != BK_CLASS_C && type != BK_CLASS_Z;
}

bk_status gpu_accumulate(bk_device *device, const bk_scatter &scatter, const Keys &keys,
                         Prepared prepared) {
    const bool few = keys.missing <= SLOTS, sorted = prepared.sorted_keys != nullptr;
    Sum sum = {keys,
               scatter.target.base.data,
               sorted ? prepared.sorted_values : scatter.values,
               sorted ? 1 : scatter.row_stride,
               static_cast<const uint32_t *>(prepared.sorted_keys),
               prepared.tile_starts};
    if (few)
        sum.copy_bits = bk_min(5, gpu_bit_length(SLOTS / bk_max(keys.missing, 1) / 2));
    /* Sorted rows go in short blocks, so that those running share a cached part of the target. */
    sum.turns = sorted ? 1 : bk_min(few ? 32 : 4, 1 + keys.rows / (IN_FLIGHT * GPU_FULL));
    const void *kernel = kernel_for_sum(scatter, [&](auto total, auto value) {
        using T = decltype(total);
        using Value = decltype(value);
        return sum.tile_starts != nullptr ? sum_into_many<T, Value, true>
               : few                      ? sum_into_few<T, Value>
                                          : sum_into_many<T, Value, false>;
    });
    return gpu_launch(device, kernel, bk_divide_up(keys.rows, sum.turns * IN_FLIGHT * GPU_BLOCK),
                      &sum);
}
