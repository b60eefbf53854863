/* Bulk stores of single elements, where the last duplicate must win.
 *
 * The rows have been sorted stably into buckets, each for a stretch of the target. A block takes a
 * bucket, finds in shared memory the last row for each element, and stores those. That is cheaper
 * than the passes that would finish the sort.
 *
 * A crowded bucket would leave its block working alone. So aligned pieces of the rows that lie
 * within one bucket get blocks of their own first, which merge their winners in a table for it. */
#include "kernels/cuda/scatter.cuh"
#include "kernels/cuda/sizes.cuh"

namespace {

constexpr uint32_t SLOTS = 1 << BUCKET_BITS, PIECE = 2 * SLOTS;
constexpr int IN_FLIGHT = 8;

/* A winner is 1 + a row's place in the sorted list, or 0 for none. */
struct Buckets {
    Scatter s;
    uint32_t count;
    uint32_t *starts; /* Of each bucket, and then the end of the last. */
    uint32_t *tables; /* SLOTS winners for each piece. A bucket uses its first piece's. */

    GPU_INLINE uint32_t key(uint32_t row) const {
        return static_cast<const uint32_t *>(s.keys)[row];
    }

    GPU_INLINE uint32_t first_piece(uint32_t bucket) const {
        return (starts[bucket] + PIECE - 1) / PIECE;
    }

    GPU_INLINE void compete(uint32_t *winners, uint32_t begin, uint32_t end) const {
        for (uint32_t first = begin + threadIdx.x; first < end; first += IN_FLIGHT * GPU_BLOCK) {
            uint32_t rows[IN_FLIGHT], keys[IN_FLIGHT];
            GPU_EACH(u, IN_FLIGHT) {
                rows[u] = lesser(first + u * GPU_BLOCK, end - 1);
                keys[u] = key(rows[u]);
            }
            GPU_EACH(u, IN_FLIGHT) {
                if (first + u * GPU_BLOCK < end)
                    atomicMax(&winners[keys[u] % SLOTS], rows[u] + 1);
            }
        }
    }
};

GPU_KERNEL(find_starts, Buckets b) {
    const uint32_t bucket = thread_number();
    if (bucket > b.count)
        return;
    uint32_t low = 0, high = b.s.rows.rows;
    while (low < high) {
        const uint32_t middle = (low + high) / 2;
        if (b.key(middle) / SLOTS < bucket)
            low = middle + 1;
        else
            high = middle;
    }
    b.starts[bucket] = low;
}

GPU_KERNEL(settle_piece, Buckets b) {
    __shared__ uint32_t winners[SLOTS];
    const uint32_t begin = blockIdx.x * PIECE, bucket = b.key(begin) / SLOTS;
    pulse_for_block(b.s.rows.signals);
    if (b.key(begin + PIECE - 1) / SLOTS != bucket)
        return;
    for (uint32_t slot = threadIdx.x; slot < SLOTS; slot += GPU_BLOCK)
        winners[slot] = 0;
    __syncthreads();
    b.compete(winners, begin, begin + PIECE);
    __syncthreads();
    uint32_t *table = b.tables + b.first_piece(bucket) * SLOTS;
    for (uint32_t slot = threadIdx.x; slot < SLOTS; slot += GPU_BLOCK)
        if (winners[slot] != 0)
            atomicMax(&table[slot], winners[slot]);
}

template <class T>
GPU_KERNEL(store_bucket, Buckets b) {
    __shared__ uint32_t winners[SLOTS];
    const Scatter &s = b.s;
    const uint32_t begin = b.starts[blockIdx.x], end = b.starts[blockIdx.x + 1];
    pulse_for_block(s.rows.signals);
    if (begin == end)
        return;
    const uint32_t first = b.first_piece(blockIdx.x), last = end / PIECE;
    const bool crowded = first < last;
    for (uint32_t slot = threadIdx.x; slot < SLOTS; slot += GPU_BLOCK)
        winners[slot] = crowded ? b.tables[first * SLOTS + slot] : 0;
    __syncthreads();
    b.compete(winners, begin, crowded ? first * PIECE : end);
    if (crowded)
        b.compete(winners, last * PIECE, end);
    __syncthreads();

    T *target = static_cast<T *>(s.task.target.base.data);
    for (uint32_t start = threadIdx.x; start < SLOTS; start += IN_FLIGHT * GPU_BLOCK) {
        const uint32_t key = blockIdx.x * SLOTS + start;
        uint32_t rows[IN_FLIGHT];
        T values[IN_FLIGHT];
        GPU_EACH(u, IN_FLIGHT) {
            rows[u] = key + u * GPU_BLOCK < s.rows.missing ? winners[start + u * GPU_BLOCK] : 0;
            if (rows[u] != 0)
                values[u] = *static_cast<const T *>(s.value(rows[u] - 1, 0));
        }
        GPU_EACH(u, IN_FLIGHT) {
            if (rows[u] != 0)
                target[s.rows.offset(key + u * GPU_BLOCK)] = values[u];
        }
    }
}

} // namespace

bk_status gpu_store_buckets(bk_device *device, const Scatter &s, void *spare) {
    const int64_t pieces = s.rows.rows / PIECE;
    uint32_t *tables = static_cast<uint32_t *>(spare);
    const Buckets b = {s, uint32_t(bk_divide_up(s.rows.missing, SLOTS)), tables + pieces * SLOTS,
                       tables};
    const void *store = kernel_for_size(s.size, [](auto t) { return store_bucket<decltype(t)>; });
    bk_status status = bk_clear(device, tables, pieces * SLOTS * sizeof *tables);
    if (status == BK_OK)
        status = gpu_launch(device, reinterpret_cast<const void *>(find_starts),
                            bk_divide_up(b.count + 1, GPU_BLOCK), &b);
    if (status == BK_OK)
        status = gpu_launch(device, reinterpret_cast<const void *>(settle_piece), pieces, &b);
    return status != BK_OK ? status : gpu_launch(device, store, b.count, &b);
}
