/* Reductions. Outputs are made a group at a time, in one of two ways: along the fold, an output
 * after another, or across it, with a row of outputs advancing together.
 *
 * When there are few groups each fold is cut into parts, whose totals are merged in order. The cuts
 * depend on the task alone, so the number of threads never changes a result. */
#include "kernels/cpu/cpu.h"

enum { ENOUGH_JOBS = 64 };

typedef struct {
    const bk_reduce *reduce;
    bool across;
    int size;             /* Of a total. */
    int64_t fold;         /* Points for each output, without segments. */
    int64_t width, group; /* Groups of outputs tile lines of this width. */
    int64_t groups, groups_per_job, parts;
    char *partial; /* The totals of every group and part, if there are several parts. */
} plan;

typedef struct {
    int64_t line, column, output;
    int count;
} group;

static group group_at(const plan *p, int64_t number) {
    const int64_t per_line = bk_divide_up(p->width, p->group);
    const int64_t line = number / per_line, column = number % per_line * p->group;
    return (group){line, column, line * p->width + column,
                   (int)bk_min(p->group, p->width - column)};
}

static void part_range(const plan *p, int64_t output, int64_t part, int64_t *begin, int64_t *end) {
    const bk_reduce *reduce = p->reduce;
    *begin = 0;
    *end = p->fold;
    if (reduce->begin != NULL) {
        const int64_t segment = output / reduce->segment_stride % reduce->segments;
        *begin = reduce->begin[segment];
        *end = reduce->end[segment];
    }
    if (p->parts > 1 && *begin < *end) {
        const int64_t length = bk_divide_up(*end - *begin, p->parts);
        *begin += part * length;
        *end = bk_min(*end, *begin + length);
    }
}

/* Folds the points [at, end) into successive totals, p->fold of them into each. */
static void fold_points(cpu_thread *thread, const plan *p, int64_t at, int64_t end, char *total) {
    for (int64_t room = p->fold; at < end;) {
        int left = cpu_evaluate_next(thread, at, end);
        at += left;
        if (p->reduce->only_checks)
            continue;
        for (const char *values = cpu_result(thread); left > 0;) {
            const int count = (int)bk_min(left, room);
            cpu_folds[p->reduce->op](total, values, count);
            values += count * p->size;
            left -= count;
            if ((room -= count) == 0) {
                room = p->fold;
                total += p->size;
            }
        }
    }
}

static void fold_along(cpu_thread *thread, const plan *p, group g, int64_t part, char *totals) {
    if (p->reduce->begin == NULL && p->parts == 1) {
        fold_points(thread, p, g.output * p->fold, (g.output + g.count) * p->fold, totals);
        return;
    }
    for (int i = 0; i < g.count; i++) {
        int64_t begin, end;
        part_range(p, g.output + i, part, &begin, &end);
        const int64_t start = (g.output + i) * p->fold;
        fold_points(thread, p, start + begin, start + end, totals + i * p->size);
    }
}

void cpu_merge(bk_op op, int size, cpu_buffer totals[2], const char *values, int64_t rows,
               int64_t row_size, int count) {
    for (int64_t r = 0; r < rows; r++)
        cpu_applies[op](&totals[~r & 1], &totals[r & 1], values + r * row_size, count);
    if (rows & 1)
        memcpy(&totals[0], &totals[1], (size_t)count * size);
}

static void fold_across(cpu_thread *thread, const plan *p, group g, int64_t part,
                        cpu_buffer totals[2]) {
    int64_t row, end;
    part_range(p, g.output, part, &row, &end);
    while (row < end) {
        const int rows = cpu_evaluate(thread, g.line * p->fold + row, end - row, g.column, g.count);
        cpu_merge(p->reduce->op, p->size, totals, cpu_result(thread), rows, g.count * p->size,
                  g.count);
        row += rows;
    }
}

static void start(const plan *p, group g, cpu_buffer *totals) {
    const bk_program *program = p->reduce->program;
    cpu_classes[program->steps[program->value].type].repeat(totals, &p->reduce->identity, 1,
                                                            g.count);
}

static void finish(cpu_thread *thread, const plan *p, group g, const cpu_buffer *totals) {
    const bk_reduce *reduce = p->reduce;
    const cpu_patch patch = {
        .data = reduce->output, .start = g.output, .across = 1, .rows = 1, .columns = g.count};
    cpu_dtypes[reduce->dtype].store(
        &patch, cpu_apply_chain(&reduce->finish, totals, NULL, g.count, thread->spare));
}

static char *partial_at(const plan *p, int64_t number, int64_t part) {
    return p->partial + (number * p->parts + part) * p->group * p->size;
}

static void fold_groups(cpu_thread *thread, const void *context, int64_t job) {
    const plan *p = context;
    const int64_t part = job % p->parts, first = job / p->parts * p->groups_per_job;
    cpu_buffer totals[2];
    for (int64_t number = first; number < bk_min(p->groups, first + p->groups_per_job); number++) {
        const group g = group_at(p, number);
        start(p, g, totals);
        if (p->across)
            fold_across(thread, p, g, part, totals);
        else
            fold_along(thread, p, g, part, (char *)totals);
        if (p->parts == 1)
            finish(thread, p, g, totals);
        else
            memcpy(partial_at(p, number, part), totals, (size_t)g.count * p->size);
    }
}

static void merge_parts(cpu_thread *thread, const plan *p, int64_t number) {
    const group g = group_at(p, number);
    cpu_buffer totals[2];
    start(p, g, totals);
    cpu_merge(p->reduce->op, p->size, totals, partial_at(p, number, 0), p->parts,
              p->group * p->size, g.count);
    finish(thread, p, g, totals);
}

bk_status cpu_reduce(bk_device *device, const bk_reduce *reduce) {
    bk_program program = *reduce->program;
    const int64_t outputs = bk_points(program.shape, 0, reduce->kept);
    plan p = {.reduce = reduce,
              .across = bk_reduce_across(reduce),
              .size = cpu_classes[program.steps[program.value].type].size,
              .fold = bk_points(program.shape, reduce->kept, program.rank)};
    /* Segments usually share out the axis. */
    const int64_t typical = reduce->begin ? bk_divide_up(p.fold, reduce->segments) : p.fold;
    p.width = p.across ? program.shape[reduce->kept - 1] : outputs;
    p.group = bk_min(bk_min(p.width, CPU_TILE), p.across ? CPU_TILE : bk_max(1, CPU_JOB / typical));
    p.groups = outputs / p.width * bk_divide_up(p.width, p.group);
    p.groups_per_job = bk_max(1, CPU_JOB / (p.group * typical));
    p.parts = bk_max(1, bk_min(ENOUGH_JOBS / p.groups, p.group * typical / CPU_JOB));
    if (p.across)
        bk_move_axis(&program, reduce->kept - 1, program.rank - 1);
    if (p.parts > 1) {
        void *partial;
        const bk_status status =
            bk_scratch(device, p.groups * p.parts * p.group * p.size, &partial);
        if (status != BK_OK)
            return status;
        p.partial = partial;
    }
    cpu_parallel(device, &program, bk_divide_up(p.groups, p.groups_per_job) * p.parts, fold_groups,
                 &p);
    for (int64_t number = 0; p.parts > 1 && number < p.groups; number++)
        merge_parts(device->threads, &p, number);
    bk_scratch_free(device, p.partial);
    return BK_OK;
}
