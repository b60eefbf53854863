/* Maps. Points may be visited in any order, so threads take runs of them as they come free. */
#include "kernels/cpu/cpu.h"
#include "kernels/rows.h"

enum {
    SMALL_TILE = 64, /* Below this, starting each step costs more than running it. */
    BYTES_AHEAD = 8192,
    ROWS_AHEAD = 32,
    IDS_AT_ONCE = 4096,
};

static int64_t rows_per_job(const bk_rows *rows) {
    return 8 * CPU_JOB / bk_max(rows->row_size, CPU_LINE);
}

/* A client may be changing the ids, so the value that is bounded is the one that is used. Only a
 * prefetch takes another look. Returns whether an id was missing. */
static inline __attribute__((always_inline)) bool
copy_rows(const bk_rows *rows, const volatile int64_t *ids, int count, char *to, size_t size) {
    const char *table = rows->table;
    const uint64_t length = rows->length, stride = rows->row_stride;
    const int ahead = (int)bk_min(bk_min(ROWS_AHEAD, count), 1 + BYTES_AHEAD / size);
    const bool is_unsigned = rows->id_dtype == BK_UINT64 && rows->index == NULL;
    bool missing = false;
    for (int i = 0; i < ahead; i++)
        cpu_prefetch_row(table, ids[i] * stride, size);
    for (int i = 0; i < count; i++, to += size) {
        if (i + ahead < count)
            cpu_prefetch_row(table, ids[i + ahead] * stride, size);
        int64_t id = ids[i];
        if (__builtin_expect((uint64_t)id >= length, false) &&
            (id = bk_bound(rows->bounds, is_unsigned, id, rows->length)) < 0) {
            missing = true;
            memset(to, 0, size);
        } else {
            memcpy(to, table + (int64_t)(id * stride), size);
        }
    }
    return missing;
}

/* found may be ids. */
static const int64_t *find_rows(const bk_rows *rows, const volatile int64_t *ids, int count,
                                int64_t *found, bool *bad_index) {
    const int64_t slots = bk_index_slots(rows);
    for (int i = -ROWS_AHEAD; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            cpu_prefetch(rows->index, bk_first_slot(ids[i + ROWS_AHEAD], rows->index->key, slots),
                         sizeof *rows->index);
        if (i >= 0)
            found[i] = bk_find_row(rows, ids[i], bad_index);
    }
    return found;
}

static void gather_rows(cpu_thread *thread, const void *context, int64_t job) {
    const bk_rows *rows = context;
    const int64_t end = bk_min(rows->count, (job + 1) * rows_per_job(rows));
    for (int64_t first = job * rows_per_job(rows); first < end; first += IDS_AT_ONCE) {
        const int count = (int)bk_min(IDS_AT_ONCE, end - first);
        const cpu_patch patch = {
            .data = (void *)rows->ids, .start = first, .across = 1, .rows = 1, .columns = count};
        int64_t widened[IDS_AT_ONCE];
        const int64_t *ids = cpu_load(&patch, rows->id_dtype, widened);
        if (rows->index != NULL)
            ids = find_rows(rows, ids, count, widened, &thread->bad_index);
        const int64_t size = rows->row_size;
        char *to = rows->output + first * size;
        /* A constant size makes each copy one instruction. */
        if (size == 2   ? copy_rows(rows, ids, count, to, 2)
            : size == 4 ? copy_rows(rows, ids, count, to, 4)
            : size == 8 ? copy_rows(rows, ids, count, to, 8)
                        : copy_rows(rows, ids, count, to, size))
            thread->bad_index |= bk_bounds_fail(rows->bounds);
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
