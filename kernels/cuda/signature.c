/* Decides how generated code would walk a task, and leaves out all that may change between runs. */
#include <string.h>

#include "kernels/cuda/compiler.h"

enum {
    VECTOR_SIZE = 16,
    MOST_OUTPUTS = 4,        /* For one thread, whose totals are 64 bits or more. */
    NARROW_POINTS = 1 << 30, /* Leaves 32-bit numbers room to run past the end. */
    FAR_APART = 32,          /* A stride, as in a transposition. */
    LONG_PROGRAM = 24,       /* Steps that give a thread enough to do without unrolling. */
};

typedef struct {
    const bk_program *program;
    uint64_t varying;
    int last;
} walk;

static bool varies(const walk *w, int step) {
    return step != BK_NONE && (w->varying >> step & 1);
}

static bool is_dense(const walk *w, const bk_operand *operand, int offset) {
    return operand->stride[w->last] == 1 && !varies(w, offset);
}

static bool is_vector(const walk *w, const bk_operand *operand, int offset, int lanes) {
    if (!is_dense(w, operand, offset) ||
        (uintptr_t)operand->data % (lanes * bk_dtype_size(operand->dtype)) != 0)
        return false;
    for (int axis = 0; axis < w->last; axis++)
        if (operand->stride[axis] % lanes != 0)
            return false;
    for (; offset != BK_NONE; offset = w->program->steps[offset].b)
        if (w->program->steps[offset].kind != BK_INDEX ||
            w->program->steps[offset].stride % lanes != 0)
            return false;
    return true;
}

/* As many as make the widest dense access one vector. */
static int count_lanes(const walk *w, const bk_task *task, bool across) {
    const bk_program *program = w->program;
    const bk_map *map = task->kind == BK_MAP ? &task->map : NULL;
    int64_t widest = map != NULL ? bk_dtype_size(map->output.dtype) : 0;
    for (int s = 0; s < program->step_count; s++) {
        const bk_step *step = &program->steps[s];
        if (step->kind == BK_LOAD && is_dense(w, &program->operands[step->operand], step->a))
            widest = bk_max(widest, bk_dtype_size(program->operands[step->operand].dtype));
    }
    if (widest == 0 || (task->kind == BK_REDUCE && task->reduce.begin != NULL && !across))
        return 1;
    int lanes = (int)bk_min(VECTOR_SIZE / widest, across ? MOST_OUTPUTS : VECTOR_SIZE);
    const int64_t length = program->shape[w->last];
    while (lanes > 1 && (lanes > length || (program->rank > 1 && length % lanes != 0) ||
                         (map != NULL && !is_vector(w, &map->output, map->offset, lanes))))
        lanes /= 2;
    return lanes;
}

/* Whether one group of points gives a thread enough to do. Bisections cannot overlap at all. */
static bool is_long(const bk_program *program) {
    for (int s = 0; s < program->step_count; s++)
        if (program->steps[s].kind == BK_SEARCH)
            return true;
    return program->step_count >= LONG_PROGRAM;
}

static int count_groups(const walk *w, const bk_task *task, int lanes) {
    const bk_program *program = w->program;
    if (is_long(program))
        return 1;
    if (task->kind == BK_REDUCE)
        return lanes > 4 ? 2 : 4;
    for (int i = 0; i < program->operand_count; i++)
        if (program->operands[i].stride[w->last] >= FAR_APART) /* Each lane is a load to itself. */
            return lanes < 4 ? 4 / lanes : 1;
    return lanes > 2 ? 2 : 4;
}

static gpu_step sign_step(const walk *w, int s, int lanes) {
    const bk_step *step = &w->program->steps[s];
    int inputs[3];
    const int count = bk_step_inputs(step, inputs);
    gpu_step out = {.kind = step->kind,
                    .type = step->type,
                    .a = count > 0 ? inputs[0] : BK_NONE,
                    .b = count > 1 ? inputs[1] : BK_NONE,
                    .c = count > 2 ? inputs[2] : BK_NONE,
                    .operand = bk_step_has_operand(step) ? step->operand : 0,
                    .varies = lanes > 1 && varies(w, s)};
    const bk_operand *operand = &w->program->operands[out.operand];
    if (step->kind == BK_LOAD || step->kind == BK_SEARCH)
        out.dtype = operand->dtype;
    if (step->kind == BK_LOAD)
        out.is_vector = !out.varies || is_vector(w, operand, step->a, lanes);
    if (step->kind == BK_APPLY || step->kind == BK_SEARCH)
        out.op = step->op;
    if (step->kind == BK_SEARCH)
        out.convert = step->convert;
    if (step->kind == BK_INDEX) {
        out.bounds = step->bounds;
        out.is_unsigned = step->is_unsigned;
    }
    return out;
}

static void sign_program(const walk *w, int lanes, gpu_signature *out) {
    const bk_program *program = w->program;
    for (int i = 0; i < program->operand_count; i++)
        for (int axis = 0; axis < program->rank; axis++)
            out->axes[i] |= (program->operands[i].stride[axis] != 0) << axis;
    for (int s = 0; s < program->step_count; s++)
        out->steps[s] = sign_step(w, s, lanes);
}

void gpu_sign(const bk_task *task, const bk_program *program, bool across, gpu_signature *out) {
    const walk w = {program, bk_varying_steps(program, program->rank - 1), program->rank - 1};
    const int lanes = count_lanes(&w, task, across);
    *out = (gpu_signature){.kind = task->kind,
                           .rank = program->rank,
                           .lanes = lanes,
                           .unroll = count_groups(&w, task, lanes),
                           .wide = bk_points(program->shape, 0, program->rank) > NARROW_POINTS,
                           .value = program->value,
                           .across = across,
                           .step_count = program->step_count};
    if (task->kind == BK_MAP) {
        out->dtype = task->map.output.dtype;
        out->offset = task->map.offset;
    } else if (task->kind == BK_REDUCE) {
        out->dtype = task->reduce.dtype;
        out->folds_one_axis = task->reduce.kept == program->rank - 1;
        out->op = task->reduce.op;
        out->finish_count = task->reduce.finish.count;
        memcpy(out->finish, task->reduce.finish.ops, out->finish_count);
    }
    sign_program(&w, lanes, out);
}

static bool step_differs(const bk_program *a, const bk_program *b, int s) {
    const bk_step *step = &a->steps[s];
    if (step->length != b->steps[s].length || step->stride != b->steps[s].stride)
        return true; /* Those share their bytes with a constant. */
    const bk_operand *mine = &a->operands[step->operand], *other = &b->operands[step->operand];
    return bk_step_has_operand(step) &&
           (mine->data != other->data || mine->stride[0] != other->stride[0] ||
            mine->stride[1] != other->stride[1]);
}

/* The exact scan reads every step from the query, so that one kernel serves any company. */
void gpu_sign_search(const bk_search *search, const bk_query *queries, int count, bool aligned,
                     int tiles, gpu_signature *out) {
    const bk_program *program = queries[0].program;
    *out = (gpu_signature){.kind = BK_BEST_ROWS,
                           .rank = 2,
                           .value = program->value,
                           .dtype = search->table.dtype,
                           .search = {search->sum.term, search->sum_step, search->squares_step,
                                      search->filter, aligned,
                                      tiles > 0 && search->table.offsets != NULL, tiles},
                           .step_count = program->step_count};
    sign_program(&(walk){program, 0, 1}, 1, out);
    for (int s = 0; s < program->step_count; s++) {
        bool differs = tiles == 0;
        for (int q = 1; q < count && !differs; q++)
            differs = queries[q].program != program && step_differs(program, queries[q].program, s);
        out->steps[s].per_query = differs;
    }
}
