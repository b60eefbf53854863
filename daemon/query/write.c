#include "daemon/query/write.h"

#include <inttypes.h>

#include "daemon/query/convert.h"
#include "daemon/query/dtype.h"
#include "daemon/query/state.h"
#include "daemon/query/ufunc.h"
#include "kernels/scalar.h"

bq_node *bq_require_target(bq_state *s, bq_node *view) {
    if (view->is_scalar && (view->is_copy || view->block != s->target))
        bq_fail(s, BQ_TYPE_ERROR, "a scalar does not support item assignment");
    if (view->read_only)
        bq_fail(s, BQ_VALUE_ERROR, "assignment destination is read-only");
    if (!bq_is_view(view) || view->is_copy || view->block != s->target)
        bq_fail(s, BQ_VALUE_ERROR,
                "the target is a copy, so the write would be lost: index the array in one step");
    return view;
}

/* Whether a tree loads from the target, other than each point's own element of `in_place`. */
static bool overlaps(const bq_node *node, const bq_block *target, const bq_node *in_place) {
    if (node->block == target) {
        bool own = in_place != NULL && bq_is_view(node) && node->origin == in_place->origin &&
                   bq_same_shape(&node->shape, &in_place->shape);
        for (int d = 0; own && d < node->shape.rank; d++)
            own = node->shape.dims[d] == 1 || node->stride[d] == in_place->stride[d];
        if (!own)
            return true;
    }
    for (int i = 0; i < 3 && node->in[i] != NULL; i++)
        if (overlaps(node->in[i], target, in_place))
            return true;
    return false;
}

static bk_region describe_rows(bq_state *s, const bq_node *row) {
    bk_region region = {{bq_view_address(s, row), row->dtype, {0}}, row->shape.rank, .rows = 1};
    memcpy(region.base.stride, row->stride, sizeof row->stride);
    memcpy(region.shape, row->shape.dims, sizeof row->shape.dims);
    return region;
}

static bk_region describe_selection(bq_state *s, bq_selection *selection) {
    const bq_node *view = selection->view;
    bk_region region = describe_rows(s, bq_row_view(s, selection));
    if (!bq_is_dense(bq_offsets(s, selection)))
        selection->offsets = bq_scratch_copy(s, selection->offsets);
    region.offsets = bq_view_address(s, selection->offsets);
    region.rows = bq_size(&selection->picked);
    for (const bq_picker *p = selection->pickers; p < selection->pickers + selection->picker_count;
         p++)
        for (int d = p->first; d < p->first + p->count; d++)
            *(view->stride[d] < 0 ? &region.lowest : &region.highest) +=
                view->stride[d] * (view->shape.dims[d] - 1);
    return region;
}

/* The point of no return: every check is complete before the first store. */
static void announce(bq_state *s, const bq_block *block, const bk_region *region) {
    bq_settle(s);
    if (s->engine != NULL && block->kind == BQ_BLOCK_STORED)
        bq_require(s, s->engine->before_write(s->request->context, block->array, region));
}

void bq_write_view(bq_state *s, bq_node *view, bq_node *value) {
    if (bq_size(&view->shape) == 0)
        return;
    if (overlaps(value, view->block, view))
        value = bq_scratch_copy(s, value);
    const bk_region region = describe_rows(s, view);
    announce(s, view->block, &region);
    bq_store(s, view, NULL, value);
}

/* Checks the pickers, and returns whether there is any element to store. */
static bool has_elements(bq_state *s, bq_selection *selection) {
    const bq_shape shape = bq_selection_shape(s, selection);
    bq_offsets(s, selection);
    return bq_size(&shape) > 0 && bq_size(&selection->view->shape) > 0;
}

/* Whether it matters which of two rows with one offset is stored last. */
static bool order_matters(const bq_selection *selection, const bq_shape *shape,
                          const bq_node *value) {
    if (selection->picker_count == 1 && selection->pickers[0].trusted)
        return false;
    for (int d = 0; d < selection->picked.rank; d++) {
        const int axis = selection->place + d - (shape->rank - value->shape.rank);
        if (axis >= 0 && value->shape.dims[axis] > 1)
            return true;
    }
    return false;
}

/* Completes and runs a scatter whose update is set. */
static void scatter(bq_state *s, bq_selection *selection, bq_node *value, bk_scatter task) {
    const bq_shape shape = bq_selection_shape(s, selection);
    const int picked = selection->picked.rank, place = selection->place;
    int axis[BK_MAX_RANK];
    bq_shape by_row = {.rank = shape.rank};
    for (int d = 0; d < shape.rank; d++) {
        axis[d] = d < place ? d + picked : d < place + picked ? d - place : d;
        by_row.dims[axis[d]] = shape.dims[d];
    }
    if (value->kind == BK_CONSTANT) {
        const bk_cell constant = value->step.constant;
        value = bq_new_literal(s, value->dtype, &(bq_shape){0});
        bk_store(value->dtype, value->block->literal, 0, constant);
    } else if (bq_size(&value->shape) < bq_size(&shape)) {
        bq_materialize(s, value);
    }
    value = bq_move_axes(s, bq_broadcast(s, value, &shape), &by_row, axis);
    while (!bq_is_view(value) || value->block == selection->view->block ||
           !bq_single_stride(value, 0, picked, &task.row_stride) ||
           !bq_single_stride(value, picked, shape.rank, &task.column_stride))
        value = bq_scratch_copy(s, value);
    task.values = bq_view_address(s, value);
    task.dtype = value->dtype;
    task.target = describe_selection(s, selection);
    announce(s, selection->view->block, &task.target);
    bq_run(s, &(bk_task){BK_SCATTER, .scatter = task});
}

void bq_write(bq_state *s, bq_selection *selection, bq_node *value) {
    if (!selection->advanced) {
        bq_write_view(s, selection->view, value);
        return;
    }
    if (!has_elements(s, selection))
        return;
    const bq_shape shape = bq_selection_shape(s, selection);
    if (order_matters(selection, &shape, value)) {
        scatter(s, selection, value, (bk_scatter){0});
        return;
    }
    if (overlaps(value, selection->view->block, NULL))
        value = bq_scratch_copy(s, value);
    const bk_region region = describe_selection(s, selection);
    bq_node *places = bq_gather(s, selection);
    announce(s, places->block, &region);
    bq_store(s, places, places->in[0], value);
}

/* The value for x[0, 0] = value. */
static bq_node *to_single(bq_state *s, const bq_value *value, bk_dtype dtype) {
    if (bq_is_sequence(value) && dtype == BK_BOOL)
        return bq_constant(s, dtype, (bk_cell){.I = value->count > 0});
    if (bq_is_sequence(value))
        bq_fail(s, bq_dtype_family(dtype) == BQ_FLOATING ? BQ_VALUE_ERROR : BQ_TYPE_ERROR,
                "setting an array element with a sequence");
    bq_node *single = bq_to_element(s, value, dtype);
    if (single->shape.rank > 0 && (dtype != BK_BOOL || bq_size(&single->shape) != 1))
        bq_fail(s, BQ_VALUE_ERROR, "setting an array element with a sequence");
    return bq_reshape(s, single, &(bq_shape){0});
}

void bq_assign_selection(bq_state *s, bq_selection *selection, bool flat, const bq_value *value) {
    const bk_dtype dtype = selection->view->dtype;
    if (selection->scalar) {
        bq_write(s, selection, to_single(s, value, dtype));
        return;
    }
    bq_node *values = (flat || selection->copies ? bq_to_typed : bq_to_element)(s, value, dtype);
    const bq_shape shape = bq_selection_shape(s, selection);
    if (!flat && !selection->copies && bq_is_sequence(value) && values->shape.rank > shape.rank)
        bq_fail(s, BQ_VALUE_ERROR, "setting an array element with a sequence");
    if (!flat && selection->whole_mask && values->shape.rank > 1)
        bq_fail(s, BQ_TYPE_ERROR,
                "boolean array indexing assignment requires a 0 or 1-dimensional input, input has "
                "%d dimensions",
                values->shape.rank);
    if (!flat)
        bq_write(s, selection, bq_fit(s, values, &shape, selection->advanced));
    else if (bq_size(&values->shape) > 0)
        bq_write(s, selection, bq_cycle(s, values, &shape));
}

void bq_assign_item(bq_state *s, const bq_value *base, const bq_value *index,
                    const bq_value *value) {
    if (!bq_is_array(base))
        bq_fail(s, BQ_TYPE_ERROR, "'%s' object does not support item assignment",
                bq_type_name(base));
    const bool flat = base->kind == BQ_IS_FLAT;
    bq_node *view = bq_require_target(s, base->array);
    bq_assign_selection(s, (flat ? bq_select_flat : bq_select_index)(s, view, index), flat, value);
}

bq_node *bq_updated(bq_state *s, bq_ufunc ufunc, bq_node *array, const bq_value *operand) {
    const bq_value operands[] = {bq_array_value(array), *operand};
    bq_node *result = bq_elementwise(s, ufunc, operands, NULL, array);
    return bq_cast(s, result, array->dtype);
}

void bq_update_selection(bq_state *s, bq_ufunc ufunc, bq_selection *selection,
                         const bq_value *operand) {
    bk_scatter task = {0};
    bq_node *value = bq_plan_update(s, ufunc, selection->view->dtype, operand, &task);
    const bq_shape shape = bq_selection_shape(s, selection);
    const bool any = has_elements(s, selection);
    if (!bq_broadcasts_to(&value->shape, &shape))
        bq_fail(s, BQ_VALUE_ERROR, "array of shape %s is not broadcastable to correct shape %s",
                bq_format_shape(s, &value->shape), bq_format_shape(s, &shape));
    if (any)
        scatter(s, selection, value, task);
}
