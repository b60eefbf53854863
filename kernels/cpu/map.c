/* Maps. Points may be visited in any order, so threads take runs of them as they come free. */
#include "kernels/cpu/cpu.h"
#include "kernels/rows.h"

enum {
    SMALL_TILE = 64, /* Below this, starting each step costs more than running it. */
    BYTES_AHEAD = 8192,
    ROWS_AHEAD = 32,
};

static int64_t rows_per_job(const bk_rows *rows) {
    return 8 * CPU_JOB / bk_max(rows->row_size, CPU_LINE);
}

static inline __attribute__((always_inline)) void copy_rows(const char *table, char *to,
                                                            const int64_t *offsets, int count,
                                                            size_t size, const char *next_ids) {
    const int ahead = (int)bk_min(bk_min(ROWS_AHEAD, count), 1 + BYTES_AHEAD / size);
    for (int i = 0; i < ahead; i++)
        cpu_prefetch_row(table, offsets[i], size);
    for (int i = 0; i < count; i++, to += size) {
        cpu_prefetch(next_ids, i, sizeof(int64_t));
        if (i + ahead < count)
            cpu_prefetch_row(table, offsets[i + ahead], size);
        if (offsets[i] == BK_MISSING)
            memset(to, 0, size);
        else
            memcpy(to, table + offsets[i], size);
    }
}

const int64_t *cpu_read_ids(cpu_thread *thread, const bk_ids *ids, int64_t first, int count,
                            int64_t buffers[2][CPU_TILE]) {
    const bk_step index = {.bounds = ids->bounds,
                           .is_unsigned = ids->dtype == BK_UINT64,
                           .length = ids->length,
                           .stride = ids->stride};
    const cpu_patch patch = {
        .data = (void *)ids->data, .start = first, .across = 1, .rows = 1, .columns = count};
    return cpu_index(&index, buffers[0], cpu_load(&patch, ids->dtype, buffers[1]), NULL, count,
                     &thread->bad_index);
}

/* The ids are read once, into a buffer, since a client may be changing them. */
static void gather_rows(cpu_thread *thread, const void *context, int64_t job) {
    const bk_rows *rows = context;
    const bk_ids ids = {thread->spare, rows->id_dtype, rows->bounds, rows->length,
                        rows->row_stride};
    const int64_t end = bk_min(rows->count, (job + 1) * rows_per_job(rows));
    const size_t id_size = bk_dtype_size(rows->id_dtype);
    int64_t buffers[2][CPU_TILE];
    for (int64_t first = job * rows_per_job(rows); first < end; first += CPU_TILE) {
        const int count = (int)bk_min(CPU_TILE, end - first);
        const char *given = (const char *)rows->ids + first * id_size;
        const char *next = given + count * id_size;
        memcpy(thread->spare, given, count * id_size);
        const int64_t *offsets = cpu_read_ids(thread, &ids, 0, count, buffers);
        char *to = rows->output + first * rows->row_size;
        if (rows->row_size == 2) /* A constant size makes each copy one instruction. */
            copy_rows(rows->table, to, offsets, count, 2, next);
        else if (rows->row_size == 4)
            copy_rows(rows->table, to, offsets, count, 4, next);
        else if (rows->row_size == 8)
            copy_rows(rows->table, to, offsets, count, 8, next);
        else
            copy_rows(rows->table, to, offsets, count, rows->row_size, next);
    }
}

static void map_points(cpu_thread *thread, const void *context, int64_t job) {
    const bk_map *map = context;
    const int64_t points = bk_points(map->program->shape, 0, map->program->rank);
    const int64_t end = bk_min(points, (job + 1) * CPU_JOB);
    for (int64_t at = job * CPU_JOB; at < end;) {
        at += cpu_evaluate_next(thread, at, end);
        const cpu_patch patch = cpu_tile_patch(thread, &map->output, map->offset);
        cpu_dtypes[map->output.dtype].store(&patch, cpu_result(thread));
    }
}

void cpu_map(bk_device *device, const bk_map *map) {
    bk_rows rows;
    if (bk_match_rows(map, &rows)) {
        cpu_parallel(device, NULL, bk_divide_up(rows.count, rows_per_job(&rows)), gather_rows,
                     &rows);
        return;
    }
    bk_program program = *map->program;
    bk_map arranged = *map;
    arranged.program = &program;
    bk_tile(&program, &arranged.output);
    const int down = program.rank - 2;
    if (down > 0 && program.shape[down] * program.shape[down + 1] < SMALL_TILE) {
        int longest = down;
        for (int axis = 0; axis < down; axis++)
            if (program.shape[axis] > program.shape[longest])
                longest = axis;
        bk_move_axis(&program, longest, down);
        bk_move_entry(arranged.output.stride, longest, down);
    }
    cpu_parallel(device, &program, bk_divide_up(bk_points(program.shape, 0, program.rank), CPU_JOB),
                 map_points, &arranged);
}
