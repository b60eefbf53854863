/* Storing into an array so that it happens wholly or not at all.
 *
 * A write is protected in the cheapest way that applies. If running the request again would finish
 * it, the engine may commit to that, and nothing is saved. Otherwise the engine saves what the
 * write can change: the whole view if that is not much larger than the write, or else just its
 * rows. */
#include "daemon/query/plan/write.h"

#include "daemon/query/builtins/ufunc.h"
#include "daemon/query/plan/state.h"
#include "kernels/scalar.h"

enum {
    LARGE_WRITE = 1 << 20, /* Bytes. Saving less costs next to nothing. */
    SMALL_SAVE = 1 << 14,  /* Elements. Saving them takes less time than a wait. */
    SCATTER_SCRATCH = 64,  /* More bytes than a back end's scatter takes for each element. */
};

/* Whether a tree loads from the target, other than each point's own element of `in_place`. */
static bool overlaps(const bq_node *node, const bq_block *target, const bq_node *in_place) {
    if (node->block == target) {
        bool own = in_place != NULL && bq_is_view(node) && node->origin == in_place->origin &&
                   bk_dtype_size(node->dtype) == bk_dtype_size(in_place->dtype) &&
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
    region.rows = bq_size(&selection->picked);
    for (int i = 0; i < selection->picker_count; i++) {
        const bq_picker *picker = &selection->pickers[i];
        for (int d = picker->first; d < picker->first + picker->count; d++)
            *(view->stride[d] < 0 ? &region.lowest : &region.highest) +=
                view->stride[d] * (view->shape.dims[d] - 1);
    }
    return region;
}

static const int64_t *list_offsets(bq_state *s, bq_selection *selection) {
    if (!bq_is_dense(selection->offsets))
        selection->offsets = bq_scratch_copy(s, selection->offsets);
    return bq_view_address(s, selection->offsets);
}

/* What saving a selection's rows would take, in bytes. */
static __int128 sparse_size(bq_state *s, const bq_selection *selection) {
    const bq_shape shape = bq_selection_shape(s, selection);
    return (__int128)bq_size(&shape) * bk_dtype_size(selection->view->dtype) +
           (__int128)bq_size(&selection->picked) * (int)sizeof(int64_t);
}

static bool covers_much(bq_state *s, const bq_selection *selection) {
    const bq_node *view = selection->view;
    const int factor = s->request->exact_regions ? 1 : 2;
    return bq_byte_size(s, view->dtype, &view->shape) <= factor * sparse_size(s, selection);
}

/* For a store whose value does not depend on the target. It needs this much more scratch. */
static bool may_commit(bq_state *s, const bq_block *target, __int128 size, __int128 scratch) {
    scratch += s->outcome->needs.scratch_size;
    if (!s->only_statement || size < LARGE_WRITE || target->kind != BQ_BLOCK_STORED ||
        scratch >= s->request->repeat_room)
        return false;
    bq_settle(s);
    return !target->addressed;
}

static void save(bq_state *s, const bq_block *target, const bk_region *region, bk_undo *later) {
    __int128 elements = region->rows;
    for (int d = 0; d < region->rank && elements <= SMALL_SAVE; d++)
        elements *= region->shape[d];
    /* A bad index saves nothing, so a small save need not wait for the checks, and shares their
     * wait. */
    (elements <= SMALL_SAVE ? bq_start_checks : bq_settle)(s);
    if (s->engine != NULL && target->kind == BQ_BLOCK_STORED)
        bq_require(s, s->engine->before_write(s->request->context, target->array, region, later));
    bq_settle(s);
}

static void save_view(bq_state *s, const bq_node *view) {
    const bk_region region = describe_rows(s, view);
    save(s, view->block, &region, NULL);
}

/* A scatter that saves a large line itself may need to read it only once. That can take two of the
 * journal's records, which a request of many statements may not have to spare. */
static void save_view_for_scatter(bq_state *s, const bq_node *view, bk_scatter *task) {
    const bk_region region = describe_rows(s, view);
    const bool later = s->only_statement && view->shape.rank == 1 && bq_is_dense(view) &&
                       bq_byte_size(s, view->dtype, &view->shape) >= LARGE_WRITE;
    save(s, view->block, &region, later ? &task->undo : NULL);
}

static void save_rows(bq_state *s, bq_selection *selection) {
    const int64_t *on_host = bq_list_on_host(s, selection);
    bk_region region = describe_selection(s, selection);
    region.offsets = on_host != NULL ? on_host : list_offsets(s, selection);
    save(s, selection->view->block, &region, NULL);
}

static bool commit_view(bq_state *s, const bq_node *view, int64_t size, __int128 scratch) {
    if (!may_commit(s, view->block, size, scratch))
        return false;
    const bk_region region = describe_rows(s, view);
    bq_require(s, s->engine->commit(s->request->context, view->block->array, &region));
    return true;
}

/* Rows are committed only if their scratch is sure. Their journal is no larger, so an engine that
 * needs their region loses no memory by saving them. */
static bool commit_rows(bq_state *s, const bq_block *target, __int128 size, __int128 scratch) {
    if (s->request->exact_regions || !may_commit(s, target, size, scratch))
        return false;
    bq_require(s, s->engine->commit(s->request->context, target->array, NULL));
    return true;
}

/* Whether to run deferred work straight into the view. Its checks must then take a pass of their
 * own, which is worth it only if that reads less than the copy that is spared would move. */
static bool fills_directly(const bq_state *s, const bq_node *view, const bq_node *value,
                           int64_t size) {
    if (!bq_can_redirect(view, value) || bq_unchecked_size(s) / 2 > size)
        return false;
    const bq_node *const *inputs = value->block->deferred->inputs;
    for (int i = 0; i < 3 && inputs[i] != NULL; i++)
        if (overlaps(inputs[i], view->block, NULL))
            return false;
    return inputs[0] != NULL;
}

void bq_write_view(bq_state *s, bq_node *view, bq_node *value) {
    const int64_t size = bq_byte_size(s, view->dtype, &view->shape);
    if (size == 0)
        return;
    if (fills_directly(s, view, value, size)) {
        const bq_deferred *work = value->block->deferred;
        bq_withdraw(s, work); /* Settling would start it. */
        if (!commit_view(s, view, size, work->scratch))
            save_view(s, view);
        bq_redirect(s, view, value);
        return;
    }
    if (overlaps(value, view->block, view))
        value = bq_scratch_copy(s, value);
    if (overlaps(value, view->block, NULL) || !commit_view(s, view, size, 0))
        save_view(s, view);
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

/* Puts the values where a scatter can read them, row by row. */
static void lay_out_values(bq_state *s, bq_selection *selection, bq_node *value, bk_scatter *task) {
    const bq_shape shape = bq_selection_shape(s, selection);
    const int picked = selection->picked.rank, place = selection->place;
    int axis[BK_MAX_RANK];
    bq_shape by_row = {.rank = shape.rank};
    for (int d = 0; d < shape.rank; d++) {
        axis[d] = d < place ? d + picked : d < place + picked ? d - place : d;
        by_row.dims[axis[d]] = shape.dims[d];
    }
    const bool sums_doubles = selection->view->dtype == BK_FLOAT64 && task->update.count == 1 &&
                              task->update.ops[0] == BK_ADD_D;
    if (sums_doubles && value->kind == BK_APPLY && value->step.op == BK_F_TO_D &&
        value->in[0]->dtype == BK_FLOAT32)
        value = bq_broadcast(s, value->in[0], &value->shape); /* See bk_widens. */
    if (bq_size(&value->shape) < bq_size(&shape) || value->kind == BK_CONSTANT)
        value = bq_in_memory(s, value);
    value = bq_move_axes(s, bq_broadcast(s, value, &shape), &by_row, axis);
    while (!bq_is_view(value) || value->block == selection->view->block ||
           !bq_single_stride(value, 0, picked, &task->row_stride) ||
           !bq_single_stride(value, picked, shape.rank, &task->column_stride))
        value = bq_scratch_copy(s, value);
    task->values = bq_view_address(s, value);
    task->dtype = value->dtype;
}

/* Completes and runs a scatter whose update is set. */
static void scatter(bq_state *s, bq_selection *selection, bq_node *value, bk_scatter task) {
    lay_out_values(s, selection, value, &task);
    const bq_block *target = selection->view->block;
    const bq_node *offsets = selection->offsets, *ids = offsets->in[0];
    bool by_ids = bq_offsets_are_ids(selection) && ids->block != target;
    if (!by_ids)
        list_offsets(s, selection);
    const bq_shape shape = bq_selection_shape(s, selection);
    bq_count_work(s, &shape);
    bq_check *check = NULL;
    if (task.update.count > 0 || !commit_rows(s, target, sparse_size(s, selection),
                                              (__int128)bq_size(&shape) * SCATTER_SCRATCH)) {
        by_ids &= covers_much(s, selection);
        /* Once the view is saved, the scatter itself may as well be what checks the ids. */
        if (by_ids && (check = offsets->check) != NULL)
            check->performed = true;
        if (by_ids)
            save_view_for_scatter(s, selection->view, &task);
        else
            save_rows(s, selection);
    }
    task.target = describe_selection(s, selection);
    if (by_ids)
        task.ids = (bk_ids){bq_view_address(s, ids), ids->dtype, offsets->step.bounds,
                            offsets->step.length, offsets->step.stride};
    else
        task.target.offsets = list_offsets(s, selection);
    bq_run(s, &(bk_task){BK_SCATTER, .scatter = task});
    if (check != NULL)
        bq_expect(s, *check);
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
    const bq_block *target = selection->view->block;
    if (overlaps(value, target, NULL))
        value = bq_scratch_copy(s, value);
    if (overlaps(selection->offsets, target, NULL))
        selection->offsets = bq_scratch_copy(s, selection->offsets);
    /* At worst the store lists its rows and computes its values. */
    const __int128 size = sparse_size(s, selection);
    if (!commit_rows(s, target, size, 2 * size)) {
        if (covers_much(s, selection))
            save_view(s, selection->view);
        else
            save_rows(s, selection);
    }
    bq_node *places = bq_gather(s, selection);
    bq_store(s, places, places->in[0], value);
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
