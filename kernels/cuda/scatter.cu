/* Scatters. A stable sort brings the updates of each row together, still in order. One thread then
 * does all that happens to an element, so there are no atomics and no races, and the stores sweep
 * through memory, which more than pays for the sort.
 *
 * A long run would leave that thread working alone. If values may be combined, aligned chunks that
 * lie within one run are merged beforehand, in a tree, and the thread takes the largest it can.
 *
 * Bulk work on single elements is sorted only in part: sums go to accumulate.cu, and stores to
 * buckets.cu. Rows that order.cu finds in order are not sorted at all, and tile_sums.cu may take
 * them.
 */
#include "kernels/cuda/scatter.cuh"

namespace {

constexpr int FAN_BITS = 4, FAN = 1 << FAN_BITS;
constexpr int LONG_RUN = 128; /* Shorter ones are exactly a serial loop, even for floats. */

constexpr int FEW_ROWS = LONG_RUN, FEW_ELEMENTS = 1 << 16;
static_assert(FEW_ROWS <= GPU_BLOCK, "a thread reads each key");
constexpr int LONGEST_STRETCH = 16 * GPU_BLOCK;
constexpr int IN_FLIGHT = 4, ONE_PASS_BITS = 8;
constexpr int64_t MANY_ROWS = 1 << 20; /* Worth a wait to learn that they are in order. */
constexpr int64_t CACHED_BYTES = 32 << 20;

__device__ __noinline__ bk_cell apply_any(int op, bk_cell a, bk_cell b) {
    return bk_apply(op, a, b);
}

/* Sums are most of what scatters do, and are worth sparing the call. */
GPU_INLINE bk_cell apply(int op, bk_cell a, bk_cell b) {
    return op == BK_ADD_F   ? bk_apply(BK_ADD_F, a, b)
           : op == BK_ADD_I ? bk_apply(BK_ADD_I, a, b)
                            : apply_any(op, a, b);
}

GPU_INLINE uint64_t read_bits(const void *from, int size) {
    return size == 4   ? *static_cast<const uint32_t *>(from)
           : size == 8 ? *static_cast<const uint64_t *>(from)
           : size == 2 ? *static_cast<const uint16_t *>(from)
                       : *static_cast<const uint8_t *>(from);
}

template <class T>
GPU_INLINE void copy_as(void *to, int64_t at, const void *from) {
    static_cast<T *>(to)[at] = *static_cast<const T *>(from);
}

GPU_INLINE void copy_element(void *data, int64_t at, const void *value, int size) {
    if (size == 1)
        copy_as<uint8_t>(data, at, value);
    else if (size == 2)
        copy_as<uint16_t>(data, at, value);
    else if (size == 4)
        copy_as<uint32_t>(data, at, value);
    else if (size == 8)
        copy_as<uint64_t>(data, at, value);
    else
        copy_as<bk_Z>(data, at, value);
}

GPU_KERNEL(make_keys, Scatter s) {
    const int64_t first = int64_t(blockIdx.x) * IN_FLIGHT * GPU_BLOCK + threadIdx.x;
    pulse_for_block(s.rows.signals);
    int64_t at[IN_FLIGHT];
    uint64_t keys[IN_FLIGHT], payloads[IN_FLIGHT];
    GPU_EACH(u, IN_FLIGHT) {
        at[u] = lesser(first + u * GPU_BLOCK, s.rows.rows - 1);
        const char *value =
            static_cast<const char *>(s.task.values) + at[u] * s.task.row_stride * s.size;
        payloads[u] = s.inline_values ? read_bits(value, s.size) : at[u];
    }
    s.rows.read(at, keys);
    GPU_EACH(u, IN_FLIGHT) {
        s.set_word(s.keys, at[u], keys[u]);
        s.set_word(s.payloads, at[u], payloads[u]);
    }
}

GPU_KERNEL(store_last, Scatter s) {
    const int64_t i = thread_number() / s.width, w = thread_number() % s.width;
    pulse_for_block(s.rows.signals);
    if (i >= s.task.target.rows)
        return;
    const uint64_t key = s.word(s.keys, i);
    if (key == s.rows.missing || s.has_key(i + 1, key))
        return;
    copy_element(s.task.target.base.data, s.place(i, key, w), s.value(i, w), s.size);
}

GPU_KERNEL(merge_chunks, Scatter s) {
    const int64_t chunk = thread_number() / s.width, w = thread_number() % s.width;
    const int bits = s.level * FAN_BITS;
    pulse_for_block(s.rows.signals);
    if (chunk >= s.task.target.rows >> bits ||
        !s.has_key(((chunk + 1) << bits) - 1, s.word(s.keys, chunk << bits)))
        return;
    bk_cell total = s.load(s.level - 1, chunk * FAN, w);
#pragma unroll 1
    for (int i = 1; i < FAN; i++)
        total = apply(s.task.combine, total, s.load(s.level - 1, chunk * FAN + i, w));
    s.merged[s.level][thread_number()] = total;
}

/* Updates element w from the run that starts at sorted row i. */
GPU_INLINE void fold_run(const Scatter &s, int64_t i, int64_t w) {
    const bk_operand &base = s.task.target.base;
    const uint64_t key = s.word(s.keys, i);
    const int64_t at = s.place(i, key, w);
    const int levels = s.has_key(i + LONG_RUN, key) ? s.levels : 0;
    bk_cell x = bk_load(base.dtype, base.data, at);
    for (uint32_t turns = 0;; pulse_for_turn(s.rows.signals, turns)) {
        int level = 0;
        for (int64_t rows = FAN;
             level < levels && (i & (rows - 1)) == 0 && s.has_key(i + rows - 1, key); rows *= FAN)
            level++;
        const bk_cell y = s.load(level, i >> level * FAN_BITS, w);
#pragma unroll 1
        for (int op = 0; op < s.task.update.count; op++)
            x = apply(s.task.update.ops[op], x, y);
        i += int64_t(1) << level * FAN_BITS;
        if (!s.has_key(i, key))
            break;
        if (!s.task.carry)
            x = bk_narrow(base.dtype, x);
    }
    bk_store(base.dtype, base.data, at, x);
}

/* A block first lists the elements of its stretch that start runs, so that the threads of a warp
 * all have one, however long the runs are. */
GPU_KERNEL(fold_runs, Scatter s) {
    __shared__ uint16_t starts[LONGEST_STRETCH];
    __shared__ int count;
    const uint64_t first = uint64_t(blockIdx.x) * s.stretch;
    pulse_for_block(s.rows.signals);
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < s.stretch; at += GPU_BLOCK) {
        const int64_t i = (first + at) / s.width;
        const uint64_t key = i < s.task.target.rows ? s.word(s.keys, i) : s.rows.missing;
        if (key != s.rows.missing && (i == 0 || s.word(s.keys, i - 1) != key))
            starts[atomicAdd(&count, 1)] = at;
    }
    __syncthreads();
    for (int n = threadIdx.x; n < count; n += GPU_BLOCK)
        fold_run(s, (first + starts[n]) / s.width, (first + starts[n]) % s.width);
}

/* A few rows need no sort, and so only one launch: each thread looks through all their keys. The
 * last row of a key stores, and the first does all its updates. */
GPU_KERNEL(scatter_few, Scatter s) {
    __shared__ uint64_t keys[FEW_ROWS];
    const bk_region &target = s.task.target;
    const int rows = int(target.rows);
    if (int(threadIdx.x) < rows) {
        const int64_t row[1] = {threadIdx.x};
        uint64_t found[1];
        s.rows.read(row, found);
        keys[threadIdx.x] = found[0];
    }
    __syncthreads();
    const int64_t i = thread_number() / s.width, w = thread_number() % s.width;
    if (i >= rows || keys[i] == s.rows.missing)
        return;
    const uint64_t key = keys[i];
    const bool stores = s.task.update.count == 0;
    for (int j = stores ? int(i) + 1 : 0; j < (stores ? rows : int(i)); j++)
        if (keys[j] == key)
            return;
    const int64_t at = (target.offsets != nullptr ? target.offsets[i] : s.rows.offset(key)) +
                       bk_locate(target.rank, target.shape, target.base.stride, w);
    const char *values =
        static_cast<const char *>(s.task.values) + w * s.task.column_stride * s.size;
    const int64_t step = s.task.row_stride * s.size;
    if (stores) {
        copy_element(target.base.data, at, values + i * step, s.size);
        return;
    }
    bk_cell x = bk_load(target.base.dtype, target.base.data, at);
    for (int j = int(i); j < rows; j++) {
        if (keys[j] != key)
            continue;
        if (j > i && !s.task.carry)
            x = bk_narrow(target.base.dtype, x);
        const bk_cell y = s.read(values + j * step);
#pragma unroll 1
        for (int op = 0; op < s.task.update.count; op++)
            x = apply(s.task.update.ops[op], x, y);
    }
    bk_store(target.base.dtype, target.base.data, at, x);
}

/* Different rows start at least a dense run apart, so these low bits of an offset say nothing. */
int idle_bits(const bk_region &target) {
    int64_t run = 1;
    for (int axis = target.rank - 1; axis >= 0; axis--)
        if (llabs(target.base.stride[axis]) == run)
            run *= target.shape[axis];
    return gpu_bit_length(run) - 1;
}

Keys keys_of(bk_device *device, const bk_scatter &scatter) {
    const bk_region &target = scatter.target;
    Keys keys = {scatter.ids, target.offsets,        target.rows,
                 0,           scatter.ids.stride,    uint64_t(scatter.ids.length),
                 0,           &device->page->signals};
    if (target.offsets != nullptr) {
        keys.lowest = target.lowest;
        keys.stride = 1;
        keys.shift = idle_bits(target);
        keys.missing = (uint64_t(target.highest - target.lowest) >> keys.shift) + 1;
    }
    return keys;
}

bk_status launch(bk_device *device, void (*kernel)(Scatter), int64_t threads, const Scatter &s) {
    return gpu_launch(device, reinterpret_cast<const void *>(kernel),
                      bk_divide_up(threads, GPU_BLOCK), &s);
}

int64_t aligned(int64_t size) {
    return bk_divide_up(size, 256) * 256;
}

/* Does the scatter from fully sorted keys. The tree goes in `cells`. */
bk_status apply_runs(bk_device *device, Scatter s, bk_cell *cells) {
    const int64_t rows = s.rows.rows, width = s.width.value;
    if (s.task.update.count == 0)
        return launch(device, store_last, rows * width, s);
    for (s.level = 1; s.level <= s.levels; s.level++) {
        const int64_t count = (rows >> s.level * FAN_BITS) * width;
        s.merged[s.level] = cells;
        cells += count;
        const bk_status status = launch(device, merge_chunks, count, s);
        if (status != BK_OK)
            return status;
    }
    const int64_t each = bk_min(1 + rows * width / GPU_FULL, LONGEST_STRETCH / GPU_BLOCK);
    s.stretch = int(each * GPU_BLOCK);
    return launch(device, fold_runs, bk_divide_up(rows * width, each), s);
}

enum Method { RUNS, SUMS, BUCKETS };

bk_status sort_and_apply(bk_device *device, Scatter s, Method method, bool seems_ordered) {
    const int64_t rows = s.rows.rows;
    const int high = gpu_bit_length(s.rows.missing | 1);
    const int low = method == SUMS ? high - ONE_PASS_BITS : method == BUCKETS ? BUCKET_BITS : 0;
    int64_t cells = 0;
    if (method == RUNS && s.task.update.count > 0 && s.task.combine != BK_SAME && rows > LONG_RUN)
        while (s.levels < MOST_LEVELS && rows >> (s.levels + 1) * FAN_BITS > 0)
            cells += (rows >> ++s.levels * FAN_BITS) * s.width.value;
    void *keys[2] = {}, *payloads[2] = {}, *scratch = nullptr;
    size_t workspace = 0;
    const int64_t list = aligned(rows * (s.wide ? 8 : 4));
    bk_status status = BK_OK;
    if (low < high)
        status = gpu_sort(device, nullptr, &workspace, keys, payloads, rows, low, high, s.wide);
    if (status == BK_OK) /* The tree takes the place of the sort's workspace. */
        status =
            bk_scratch(device, 4 * list + bk_max(workspace, cells * sizeof(bk_cell)), &scratch);
    if (status != BK_OK)
        return status;
    char *next = static_cast<char *>(scratch);
    for (int i = 0; i < 2; i++, next += 2 * list) {
        keys[i] = next;
        payloads[i] = next + list;
    }

    /* If the guess is wrong, every element that was stored is stored again. */
    const bool stores = s.task.update.count == 0 && s.width.value == 1;
    bool ordered = false;
    if (seems_ordered)
        status = gpu_survey_order(device, s, stores ? STORING : EVERY_ROW, &ordered);
    if (status == BK_OK && !(ordered && stores)) {
        s.keys = keys[0];
        s.payloads = payloads[0];
        status = launch(device, make_keys, bk_divide_up(rows, IN_FLIGHT), s);
        if (status == BK_OK && !ordered && low < high)
            status = gpu_sort(device, next, &workspace, keys, payloads, rows, low, high, s.wide);
        s.keys = keys[0];
        s.payloads = payloads[0];
        if (status == BK_OK)
            status = method == SUMS ? gpu_accumulate(device, s.task, s.rows, {s.keys, s.payloads})
                     : method == BUCKETS ? gpu_store_buckets(device, s, keys[1])
                                         : apply_runs(device, s, reinterpret_cast<bk_cell *>(next));
    }
    bk_scratch_free(device, scratch);
    return status;
}

} // namespace

bk_status gpu_scatter(bk_device *device, const bk_scatter *scatter) {
    const bk_region &target = scatter->target;
    const int64_t rows = target.rows, width = bk_points(target.shape, 0, target.rank);
    Scatter s = {*scatter, gpu_divisor_of(width), bk_dtype_size(scatter->dtype),
                 keys_of(device, *scatter)};
    s.wide = s.rows.missing > UINT32_MAX || rows > INT32_MAX;
    s.inline_values = width == 1 && s.size <= (s.wide ? 8 : 4);

    /* A sweep through the target repays a partial sort only if rows then share cache lines. */
    const bool sweeps = !s.wide && s.rows.missing / 32 <= uint64_t(rows);
    const bool sums = gpu_accumulates(*scatter);
    const bool sums_unsorted = sums && (!sweeps || s.rows.missing * s.size <= CACHED_BYTES);
    bool seems_ordered = false;
    bk_status status = BK_OK;
    if (rows >= MANY_ROWS && !sums_unsorted)
        status = gpu_survey_order(device, s, SAMPLE, &seems_ordered);
    if (status == BK_OK && sums && seems_ordered && gpu_sums_in_tiles(*scatter))
        return gpu_sum_in_tiles(device, *scatter, s.rows);
    if (status == BK_OK)
        status = bk_save_tiles(device, scatter);
    if (status != BK_OK)
        return status;
    if (sums_unsorted || (sums && seems_ordered))
        return gpu_accumulate(device, *scatter, s.rows);
    if (rows <= FEW_ROWS && rows * width <= FEW_ELEMENTS)
        return launch(device, scatter_few, rows * width, s);
    const bool buckets = sweeps && rows >= MANY_ROWS && width == 1 && scatter->update.count == 0;
    return sort_and_apply(device, s,
                          sums && s.inline_values ? SUMS
                          : buckets               ? BUCKETS
                                                  : RUNS,
                          seems_ordered);
}
