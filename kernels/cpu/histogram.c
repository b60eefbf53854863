/* Scatters that add many single elements into few bins.
 *
 * Dealing out the bins would leave each thread reading every id, so the rows are cut into parts
 * instead, each with bins of its own. The cuts depend on the task alone and the parts are merged in
 * order, so the number of threads never changes a result. */
#include "kernels/cpu/cpu.h"

enum {
    MOST_BINS = 1 << 15,
    MOST_PARTS = 32,
    ROWS_PER_BIN = 16, /* In each part, so that merging is cheap beside summing. */
};

typedef struct {
    const bk_scatter *task;
    int64_t parts, part_size; /* In bytes. */
    char *bins;
} histogram;

static int64_t count_parts(const bk_scatter *task) {
    return bk_min(MOST_PARTS, task->target.rows / bk_max(CPU_JOB, ROWS_PER_BIN * task->ids.length));
}

bool cpu_is_histogram(const bk_scatter *task) {
    const bk_dtype dtype = task->target.base.dtype;
    const bk_class type = bk_dtype_class(dtype);
    const bool rounds = type != BK_CLASS_I && bk_dtype_size(dtype) < cpu_classes[type].size;
    return task->target.offsets == NULL && task->target.rank == 0 && bk_only_adds(task) &&
           task->combine == task->update.ops[0] && !rounds && task->ids.length <= MOST_BINS &&
           count_parts(task) > 1;
}

static void sum_part(cpu_thread *thread, const void *context, int64_t number) {
    static const bk_dtype dtypes[] = {BK_INT64, BK_FLOAT32, BK_FLOAT64, BK_COMPLEX64,
                                      BK_COMPLEX128};
    /* Adding one changes nothing, not even the sign of a zero. */
    static const bk_cell nothing[] = {
        {.I = 0}, {.F = -0.0F}, {.D = -0.0}, {.C = {-0.0F, -0.0F}}, {.Z = {-0.0, -0.0}}};
    const histogram *h = context;
    bk_scatter part = *h->task;
    const bk_class type = bk_dtype_class(part.target.base.dtype);
    const int64_t each = bk_divide_up(part.target.rows, h->parts), first = number * each;
    part.target.base = (bk_operand){h->bins + number * h->part_size, dtypes[type], {0}};
    part.target.rows = bk_min(each, part.target.rows - first);
    part.ids.data = (const char *)part.ids.data + first * bk_dtype_size(part.ids.dtype);
    part.ids.stride = 1;
    part.values = (const char *)part.values + first * part.row_stride * bk_dtype_size(part.dtype);
    part.update.count = 1;
    cpu_classes[type].repeat(part.target.base.data, &nothing[type], 1, (int)part.ids.length);
    cpu_scatter_alone(thread, &part);
}

bk_status cpu_histogram(bk_device *device, const bk_scatter *task) {
    const bk_operand *base = &task->target.base;
    const int size = cpu_classes[bk_dtype_class(base->dtype)].size;
    const int64_t parts = count_parts(task);
    const int64_t part_size = bk_divide_up(task->ids.length * size, CPU_LINE) * CPU_LINE;
    void *bins;
    const bk_status status = bk_scratch(device, parts * part_size, &bins);
    if (status != BK_OK)
        return status;
    const histogram h = {task, parts, part_size, bins};
    cpu_parallel(device, NULL, parts, sum_part, &h);
    cpu_buffer *totals = device->threads->spare;
    for (int64_t bin = 0; bin < task->ids.length; bin += CPU_TILE) {
        const cpu_patch patch = {.data = base->data,
                                 .start = bin * task->ids.stride,
                                 .across = task->ids.stride,
                                 .rows = 1,
                                 .columns = (int)bk_min(CPU_TILE, task->ids.length - bin)};
        cpu_dtypes[base->dtype].load(&patch, totals);
        cpu_merge(task->combine, size, totals, h.bins + bin * size, parts, h.part_size,
                  patch.columns);
        cpu_dtypes[base->dtype].store(&patch, totals);
    }
    bk_scratch_free(device, h.bins);
    return BK_OK;
}
