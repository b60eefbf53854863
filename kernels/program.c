/* Questions about a program that decide how to walk its space. */
#include <stdlib.h>

#include "kernels/support.h"

/* Beyond this many bytes, one jump through memory is as slow as another. */
enum { FAR = 64 };

int bk_step_inputs(const bk_step *step, int inputs[3]) {
    static const int most[] = {[BK_CONSTANT] = 0, [BK_POSITION] = 0, [BK_LOAD] = 1, [BK_INDEX] = 2,
                               [BK_SEARCH] = 1,   [BK_SELECT] = 3,   [BK_APPLY] = 2};
    inputs[0] = step->a;
    inputs[1] = step->b;
    inputs[2] = step->c;
    int count = 0;
    while (count < 3 && count < most[step->kind] && inputs[count] != BK_NONE)
        count++;
    return count;
}

bool bk_step_has_operand(const bk_step *step) {
    return step->kind == BK_POSITION || step->kind == BK_LOAD || step->kind == BK_SEARCH;
}

uint64_t bk_varying_steps(const bk_program *program, int axis) {
    uint64_t varying = 0;
    for (int s = 0; s < program->step_count; s++) {
        const bk_step *step = &program->steps[s];
        bool varies = bk_step_has_operand(step) && program->operands[step->operand].stride[axis];
        int inputs[3];
        for (int i = bk_step_inputs(step, inputs); i-- > 0;)
            varies |= varying >> inputs[i] & 1;
        varying |= (uint64_t)varies << s;
    }
    return varying;
}

int64_t bk_axis_cost(const bk_program *program, int axis) {
    const uint64_t varying = bk_varying_steps(program, axis);
    int64_t cost = 0;
    for (int s = 0; s < program->step_count; s++) {
        const bk_step *step = &program->steps[s];
        if (step->kind != BK_LOAD)
            continue;
        const bk_operand *operand = &program->operands[step->operand];
        if (step->a != BK_NONE && (varying >> step->a & 1))
            cost += FAR;
        else
            cost += bk_min(FAR, llabs(operand->stride[axis]) * bk_dtype_size(operand->dtype));
    }
    return cost;
}

bool bk_reduce_across(const bk_reduce *reduce) {
    const bk_program *program = reduce->program;
    const int axis = reduce->kept - 1;
    if (axis < 0 || (reduce->begin != NULL && reduce->segment_stride % program->shape[axis] != 0))
        return false;
    return bk_axis_cost(program, axis) < bk_axis_cost(program, program->rank - 1);
}

void bk_move_entry(int64_t *entries, int from, int to) {
    const int64_t moved = entries[from];
    const int direction = to > from ? 1 : -1;
    for (int i = from; i != to; i += direction)
        entries[i] = entries[i + direction];
    entries[to] = moved;
}

void bk_move_axis(bk_program *program, int from, int to) {
    bk_move_entry(program->shape, from, to);
    for (int i = 0; i < program->operand_count; i++)
        bk_move_entry(program->operands[i].stride, from, to);
}
