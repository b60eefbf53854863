/* The memory that an evaluation reads and fills. Without an engine it is only counted. */
#include "daemon/query/plan/state.h"
#include "kernels/scalar.h"

/* Deferred work starts the work that it reads, so this also bounds the depth of the stack. */
enum { MOST_PENDING = 8 };

static void count(int64_t *total, int64_t size) {
    if (__builtin_add_overflow(*total, size, total))
        *total = INT64_MAX;
}

static bq_node *new_view(bq_state *s, int kind, bk_dtype dtype, const bq_shape *shape) {
    bq_block *block = bq_new(s, bq_block, 1);
    block->kind = kind;
    block->writable = kind != BQ_BLOCK_LITERAL;
    block->size = bq_byte_size(s, dtype, shape);
    return bq_dense(s, block, dtype, shape);
}

bq_array bq_describe(bk_dtype dtype, const bq_shape *shape) {
    bq_array array = {.dtype = dtype, .rank = shape->rank};
    memcpy(array.shape, shape->dims, sizeof *array.shape * shape->rank);
    return array;
}

static void take_scratch(bq_state *s, bq_block *block) {
    void *data = NULL;
    if (block->size == 0)
        return;
    if (s->engine != NULL)
        bq_require(s, s->engine->scratch(s->request->context, block->size, &data));
    block->data = data;
    block->next_scratch = s->scratch;
    s->scratch = block;
    count(&s->scratch_size, block->size);
    if (s->scratch_size > s->outcome->needs.scratch_size)
        s->outcome->needs.scratch_size = s->scratch_size;
}

bq_node *bq_new_scratch(bq_state *s, bk_dtype dtype, const bq_shape *shape) {
    bq_node *view = new_view(s, BQ_BLOCK_SCRATCH, dtype, shape);
    take_scratch(s, view->block);
    return view;
}

bq_node *bq_new_array(bq_state *s, bk_dtype dtype, const bq_shape *shape) {
    bq_node *view = new_view(s, BQ_BLOCK_CREATED, dtype, shape);
    s->needs_run = true;

    count(&s->outcome->needs.created_size, view->block->size);
    if (s->engine != NULL) {
        const bq_array like = bq_describe(dtype, shape);
        bq_require(s, s->engine->create(s->request->context, &like, &view->block->array));
        view->block->data = view->block->array->data;
    }
    return view;
}

bq_node *bq_new_literal(bq_state *s, bk_dtype dtype, const bq_shape *shape) {
    bq_node *view = new_view(s, BQ_BLOCK_LITERAL, dtype, shape);
    view->block->literal = bq_new(s, char, view->block->size);
    return view;
}

bq_node *bq_new_positions(bq_state *s, const bq_node *selection, int64_t points, int64_t count) {
    const bq_shape shape = bq_vector(count);
    bq_node *view = new_view(s, BQ_BLOCK_SCRATCH, BK_INT64, &shape);
    view->block->selection = count > 0 ? selection : NULL;
    view->block->points = points;
    return view;
}

void bq_withdraw(bq_state *s, const bq_deferred *work) {
    bq_deferred **link = &s->pending;
    while (*link != NULL && *link != work)
        link = &(*link)->next;
    if (*link != NULL)
        *link = work->next;
}

static void start_deferred(bq_state *s, const bq_deferred *work) {
    bq_withdraw(s, work);
    take_scratch(s, work->outcome->block);
    work->outcome->block->deferred = NULL;
    work->fill(s, work, work->outcome);
}

void bq_start_pending(bq_state *s) {
    while (s->pending != NULL)
        start_deferred(s, s->pending);
}

bq_node *bq_new_deferred(bq_state *s, bq_deferred *work, bk_dtype dtype, const bq_shape *shape) {
    bq_node *view = new_view(s, BQ_BLOCK_SCRATCH, dtype, shape);
    view->block->deferred = work;
    work->outcome = bq_clone(s, view);
    work->next = NULL;
    int waiting = 0;
    bq_deferred **link = &s->pending;
    for (; *link != NULL; link = &(*link)->next)
        waiting++;
    *link = work;
    if (waiting >= MOST_PENDING)
        start_deferred(s, s->pending);
    return view;
}

bool bq_can_redirect(const bq_node *view, const bq_node *value) {
    const bq_deferred *work = value->block != NULL ? value->block->deferred : NULL;
    if (work == NULL || !bq_is_dense(value) || !bq_is_dense(view) || bq_is_held(value->block))
        return false;
    const int64_t size = bq_size(&work->outcome->shape);
    return bq_size(&value->shape) == size && bq_size(&view->shape) == size &&
           view->dtype == work->outcome->dtype;
}

void bq_redirect(bq_state *s, const bq_node *view, const bq_node *value) {
    const bq_deferred *work = value->block->deferred;
    bq_withdraw(s, work);
    work->fill(s, work, bq_reshape(s, bq_clone(s, view), &work->outcome->shape));
}

bq_node *bq_new_result(bq_state *s, bk_dtype dtype, const bq_shape *shape) {
    bq_outcome *outcome = s->outcome;
    if (outcome->result_count == BQ_MAX_RESULTS)
        bq_fail(s, BQ_LIMIT_ERROR, "a result may have at most %d arrays", BQ_MAX_RESULTS);
    bq_node *view = new_view(s, BQ_BLOCK_CREATED, dtype, shape);
    bq_array *array = &outcome->results[outcome->result_count++];
    *array = bq_describe(dtype, shape);
    outcome->needs.result_count++;
    count(&outcome->needs.result_size, view->block->size);
    if (s->engine != NULL)
        bq_require(s, s->engine->result(s->request->context, array));
    view->block->data = array->data;
    return view;
}

static void free_first(bq_state *s, bq_block **list) {
    bq_block *block = *list;
    if (s->engine != NULL)
        s->engine->scratch_free(s->request->context, block->data);
    block->data = NULL;
    s->scratch_size -= block->size;
    *list = block->next_scratch;
}

void bq_free_scratch(bq_state *s, bool all) {
    for (bq_block **link = &s->scratch; *link != NULL;) {
        if (!all && bq_is_held(*link))
            link = &(*link)->next_scratch;
        else
            free_first(s, link);
    }
}

void bq_free_scratch_since(bq_state *s, const bq_block *mark) {
    while (s->scratch != mark)
        free_first(s, &s->scratch);
}

void *bq_argument_address(const bq_block *block, bk_dtype dtype, int64_t origin) {
    const int size = bk_dtype_size(dtype);
    if (block->kind != BQ_BLOCK_ARGUMENT || block->data != NULL || block->array->data == NULL ||
        (uintptr_t)block->array->data % size != 0)
        return NULL;
    return (char *)block->array->data + origin * size;
}

void *bq_address(bq_state *s, bq_block *block, bk_dtype dtype, int64_t origin) {
    if (s->engine == NULL || block->size == 0)
        return NULL;
    if (block->deferred != NULL)
        start_deferred(s, block->deferred);
    block->addressed = true;
    if (block->selection != NULL) {
        take_scratch(s, block);
        const bk_unpack unpack = {block->selection->block->data, block->points, BK_POSITIONS,
                                  .to = block->data,
                                  .count = block->size / (int64_t)sizeof(int64_t)};
        block->selection = NULL;
        bq_run(s, &(bk_task){BK_UNPACK, .unpack = unpack});
    } else if (block->data == NULL) {
        take_scratch(s, block);
        const void *from = block->literal != NULL ? block->literal : block->array->data;
        bq_run(s, &(bk_task){BK_COPY, .copy = {block->data, from, block->size}});
    }
    return block->data + origin * bk_dtype_size(dtype);
}

void *bq_view_address(bq_state *s, const bq_node *view) {
    return bq_address(s, view->block, view->dtype, view->origin);
}

bool bq_peek(bq_state *s, const bq_node *node, bk_cell *out) {
    if (node->kind == BK_CONSTANT || node->kind == BK_POSITION) {
        *out = node->kind == BK_CONSTANT ? node->step.constant : (bk_cell){.I = node->origin};
        return true;
    }
    if (!bq_is_view(node))
        return false;
    const bq_block *block = node->block;
    const int size = bk_dtype_size(node->dtype);
    _Alignas(bk_cell) char element[sizeof(bk_cell)];
    if (block->kind == BQ_BLOCK_LITERAL)
        memcpy(element, block->literal + node->origin * size, size);
    else if (block->kind != BQ_BLOCK_ARGUMENT || block->data != NULL ||
             !s->request->peek(s->request->context, block->array, node->origin * size, element,
                               size))
        return false;
    *out = bk_load(node->dtype, element, 0);
    return true;
}

bk_cell bq_fetch(bq_state *s, bq_node *node) {
    bk_cell cell;
    if (bq_peek(s, node, &cell))
        return cell;
    if (s->engine == NULL)
        bq_defer(s);
    if (!bq_is_view(node)) {
        const bq_remapping first = {.axis = {[0 ... BK_MAX_RANK - 1] = -1}};
        node = bq_materialize(s, bq_remap(s, node, &first));
    }
    const bk_copy copy = {s->request->mailbox, bq_view_address(s, node),
                          bk_dtype_size(node->dtype)};
    bq_run(s, &(bk_task){BK_COPY, .copy = copy});
    bq_synchronize(s);
    return bk_load(node->dtype, s->request->mailbox, 0);
}
