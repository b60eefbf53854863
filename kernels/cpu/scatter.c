/* Scatters, on one thread and in order: that is the result that they are defined to have. */
#include "kernels/cpu/cpu.h"

enum {
    WIDE = 8, /* A run of this many elements is worth a vector loop. */
    ROWS_AHEAD = 8,
    ELEMENTS_PER_TICK = 1 << 14,
};

static void tick(bk_device *device, int64_t *work, int64_t elements) {
    if ((*work += elements) >= ELEMENTS_PER_TICK) {
        *work = 0;
        bk_count(&device->counters->progress);
    }
}

static int64_t locate(const bk_region *region, int64_t element) {
    return bk_locate(region->rank, region->shape, region->base.stride, element);
}

static const void *load_values(const bk_scatter *scatter, int64_t row, int64_t element,
                               int64_t stride, int count, cpu_buffer *out) {
    const cpu_patch patch = {.data = (void *)scatter->values,
                             .start = row * scatter->row_stride + element * scatter->column_stride,
                             .across = stride,
                             .rows = 1,
                             .columns = count};
    cpu_dtypes[scatter->dtype].load(&patch, out);
    return out;
}

/* Whether the update is an addition, followed at most by what the store does anyway. */
static bool only_adds(const bk_scatter *scatter) {
#define LIST_ADD(cls) BK_ADD_##cls,
    static const uint8_t adds[] = {BK_CLASSES(LIST_ADD)};
    static const uint8_t narrows[BK_DTYPE_COUNT] = {
        [BK_INT8] = BK_WRAP_INT8,       [BK_INT16] = BK_WRAP_INT16,
        [BK_INT32] = BK_WRAP_INT32,     [BK_UINT8] = BK_WRAP_UINT8,
        [BK_UINT16] = BK_WRAP_UINT16,   [BK_UINT32] = BK_WRAP_UINT32,
        [BK_FLOAT16] = BK_F_TO_FLOAT16, [BK_BFLOAT16] = BK_F_TO_BFLOAT16};
    const bk_chain *update = &scatter->update;
    const bk_dtype dtype = scatter->target.base.dtype;
    return update->ops[0] == adds[bk_dtype_class(dtype)] &&
           (update->count == 1 || (update->count == 2 && update->ops[1] == narrows[dtype]));
}

/* One element of each of some rows. Any of them may be the same, so they go one by one. */
static void scatter_column(cpu_thread *thread, const bk_scatter *scatter, int64_t row,
                           int64_t element, int count) {
    const bk_operand *base = &scatter->target.base;
    const cpu_patch patch = {.data = base->data,
                             .start = locate(&scatter->target, element),
                             .rows = 1,
                             .columns = count,
                             .offsets = scatter->target.offsets + row,
                             .scattered = true};
    if (scatter->update.count == 0 || only_adds(scatter)) {
        const cpu_dtype_loops *loops = &cpu_dtypes[base->dtype];
        (scatter->update.count == 0 ? loops->store : loops->add)(
            &patch, load_values(scatter, row, element, scatter->row_stride, count, thread->spare));
        return;
    }
    for (int i = 0; i < count; i++) {
        if (patch.offsets[i] == BK_MISSING)
            continue;
        const int64_t at = patch.start + patch.offsets[i];
        const bk_cell value =
            bk_load(scatter->dtype, scatter->values,
                    (row + i) * scatter->row_stride + element * scatter->column_stride);
        bk_store(base->dtype, base->data, at,
                 bk_apply_chain(&scatter->update, bk_load(base->dtype, base->data, at), value));
    }
}

/* Applies a run of one row's values to `old`, and returns the results. */
static const void *update_run(cpu_thread *thread, const bk_scatter *scatter, const void *old,
                              int64_t row, int64_t element, int count) {
    const void *values =
        load_values(scatter, row, element, scatter->column_stride, count, &thread->spare[2]);
    return scatter->update.count == 0
               ? values
               : cpu_apply_chain(&scatter->update, old, values, count, thread->spare);
}

/* Updates a row's elements from that row of the values, and then from those that `next` chains to
 * it, if it is not NULL. Each element is stored once. */
static void scatter_row(bk_device *device, const bk_scatter *scatter, int64_t first,
                        const int64_t *next, int64_t *work) {
    const bk_region *target = &scatter->target;
    const cpu_dtype_loops *loops = &cpu_dtypes[target->base.dtype];
    cpu_thread *thread = device->threads;
    const int64_t width = bk_points(target->shape, 0, target->rank);
    const int64_t run = target->rank > 0 ? target->shape[target->rank - 1] : 1;
    for (int64_t element = 0; element < width;) {
        const int count = (int)bk_min(CPU_TILE, run - element % run);
        const cpu_patch patch = {.data = target->base.data,
                                 .start = target->offsets[first] + locate(target, element),
                                 .across =
                                     target->rank > 0 ? target->base.stride[target->rank - 1] : 0,
                                 .rows = 1,
                                 .columns = count};
        const void *values = &thread->spare[3];
        if (scatter->update.count > 0)
            loops->load(&patch, &thread->spare[3]);
        for (int64_t row = first; row >= 0; row = next != NULL ? next[row] : -1) {
            values = update_run(thread, scatter, values, row, element, count);
            tick(device, work, count);
        }
        loops->store(&patch, values);
        element += count;
    }
}

/* For elements too narrow to hold their running value. A hash table of offsets leads to the first
 * row that has each, and `next` to the others. */
static bk_status scatter_carrying(bk_device *device, const bk_scatter *scatter) {
    const int64_t rows = scatter->target.rows, *offsets = scatter->target.offsets;
    const int bits = 65 - __builtin_clzll((uint64_t)rows);
    const int64_t slots = (int64_t)1 << bits;
    void *scratch;
    const bk_status status = bk_scratch(device, (slots + rows) * 8, &scratch);
    if (status != BK_OK)
        return status;
    int64_t *first = scratch, *next = first + slots, work = 0;
    for (int64_t slot = 0; slot < slots; slot++, tick(device, &work, 1))
        first[slot] = -1;
    for (int64_t row = rows - 1; row >= 0; row--, tick(device, &work, 1)) {
        if (offsets[row] == BK_MISSING)
            continue;
        uint64_t slot = (uint64_t)offsets[row] * 0x9e3779b97f4a7c15 >> (64 - bits);
        while (first[slot] >= 0 && offsets[first[slot]] != offsets[row])
            slot = (slot + 1) & (slots - 1);
        next[row] = first[slot];
        first[slot] = row;
    }
    for (int64_t slot = 0; slot < slots; slot++, tick(device, &work, 1))
        if (first[slot] >= 0)
            scatter_row(device, scatter, first[slot], next, &work);
    bk_scratch_free(device, scratch);
    return BK_OK;
}

bk_status cpu_scatter(bk_device *device, const bk_scatter *scatter) {
    const bk_region *target = &scatter->target;
    const int size = bk_dtype_size(target->base.dtype);
    if (scatter->carry && size < cpu_classes[bk_dtype_class(target->base.dtype)].size)
        return scatter_carrying(device, scatter);
    int64_t work = 0;
    if (target->rank > 0 && target->shape[target->rank - 1] >= WIDE) {
        for (int64_t row = 0; row < target->rows; row++, tick(device, &work, 1)) {
            const int64_t ahead = target->offsets[bk_min(row + ROWS_AHEAD, target->rows - 1)];
            if (ahead != BK_MISSING)
                __builtin_prefetch((char *)target->base.data + ahead * size);
            if (target->offsets[row] != BK_MISSING)
                scatter_row(device, scatter, row, NULL, &work);
        }
        return BK_OK;
    }
    const int64_t width = bk_points(target->shape, 0, target->rank);
    for (int64_t row = 0; row < target->rows; row += CPU_TILE) {
        const int count = (int)bk_min(CPU_TILE, target->rows - row);
        for (int64_t element = 0; element < width; element++, tick(device, &work, count))
            scatter_column(device->threads, scatter, row, element, count);
    }
    return BK_OK;
}
