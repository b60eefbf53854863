/* Gives trees to the engine as tasks. Nothing is started for an empty array. */
#include <inttypes.h>

#include "daemon/query/plan/state.h"
#include "kernels/rows.h"
#include "kernels/scalar.h"

/* Bytes. A result may lie across the bus, where a fold's scattered stores are slower than a copy.
 */
enum { SMALL_RESULT = 16 << 10 };

void bq_require(bq_state *s, bq_status status) {
    if (status != BQ_OK)
        bq_fail(s, status, "%s",
                status == BQ_MEMORY_ERROR ? "out of device memory" : "the device failed");
}

void bq_defer(bq_state *s) {
    bq_fail(s, BQ_NEEDS_DATA, "the rest of the request depends on data");
}

void bq_run(bq_state *s, const bk_task *task) {
    s->needs_run = true;
    if (s->engine == NULL)
        return;
    s->running = true;
    bq_require(s, s->engine->run(s->request->context, task));
}

bool bq_wait(bq_state *s) {
    bool bad_index = false;
    if (s->running) {
        s->running = false;
        bq_require(s, s->engine->wait(s->request->context, &bad_index));
    }
    return bad_index;
}

bool bq_count_work(bq_state *s, const bq_shape *shape) {
    const int64_t points = bq_size(shape);
    if (points > BQ_MAX_POINTS)
        bq_fail(s, BQ_MEMORY_ERROR, "cannot compute %" PRId64 " elements: the limit is %" PRId64,
                points, BQ_MAX_POINTS);
    s->needs_run |= points > 0;
    s->outcome->needs.points += points;
    s->outcome->needs.waits |= s->waited;
    return points > 0 && s->engine != NULL;
}

void bq_count_cost(bq_state *s, int64_t points, int cost) {
    s->outcome->needs.points += points < BQ_MAX_POINTS / cost ? points * (cost - 1) : BQ_MAX_POINTS;
}

static bool begin(bq_state *s, bq_compiler *compiler, const bq_shape *shape) {
    bq_begin_program(compiler, shape);
    return bq_count_work(s, shape);
}

static bool unstaged_argument(const bq_block *block) {
    return block != NULL && block->kind == BQ_BLOCK_ARGUMENT && block->data == NULL;
}

/* Gives a short argument its private copy on the host, where a literal is. */
static void make_literal(bq_state *s, bq_block *block) {
    char *bytes = bq_new(s, char, block->size);
    if (!s->request->peek(s->request->context, block->array, 0, bytes, block->size))
        return;
    block->kind = BQ_BLOCK_LITERAL;
    block->literal = bytes;
}

/* Lets a lookup that is a result read its ids from host memory, which spares the task that would
 * copy them. That is the client's own memory only if no other result could see different ids. */
static void read_ids_on_host(bq_state *s, bq_compiler *compiler, const bk_map *map, bool alone) {
    bk_rows rows;
    if (!bk_match_rows(map, &rows))
        return;
    const int ids = compiler->program.steps[0].operand, size = bk_dtype_size(rows.id_dtype);
    const int64_t origin = compiler->origins[ids];
    bq_block *block = compiler->blocks[ids];
    void **address = &compiler->program.operands[ids].data;
    if (compiler->blocks[compiler->program.steps[compiler->program.value].operand] == block)
        return;
    if (alone)
        *address = bq_argument_address(block, rows.id_dtype, origin);
    if (*address != NULL || block->size > BQ_SHORT_LIST * (int64_t)sizeof(int64_t))
        return;
    if (unstaged_argument(block))
        make_literal(s, block);
    if (block->kind == BQ_BLOCK_LITERAL)
        *address = (void *)s->engine->pin(s->request->context, block->literal + origin * size,
                                          rows.count * size);
}

/* A dense copy reads each byte once, so it needs no private copy of an argument. */
static void copy_dense(bq_state *s, const bq_node *view, const bq_node *value) {
    const int size = bk_dtype_size(view->dtype);
    const bq_block *block = value->block;
    const char *host = unstaged_argument(block) ? block->array->data : block->literal;
    const void *from = host != NULL ? host + value->origin * size : bq_view_address(s, value);
    const bk_copy copy = {bq_view_address(s, view), from, bq_size(&view->shape) * size};
    bq_run(s, &(bk_task){BK_COPY, .copy = copy});
}

/* The block, if a node is all of a mask's positions and they have not been listed. */
static const bq_block *unlisted(const bq_node *node) {
    return bq_is_dense(node) && node->block->selection != NULL &&
                   bq_size(&node->shape) * (int64_t)sizeof(int64_t) == node->block->size
               ? node->block
               : NULL;
}

/* Likewise, if a tree of offsets picks single elements of a dense array at those positions. */
static const bq_block *unlisted_offsets(const bq_node *rows, const bq_node *offsets) {
    const bq_shape *shape = &rows->shape;
    for (int d = 0; d < shape->rank; d++)
        if (shape->dims[d] > 1 && rows->stride[d] != 0)
            return NULL;
    if (offsets == NULL || offsets->kind != BK_INDEX || offsets->in[1] != NULL ||
        offsets->step.stride != 1 || bq_size(&offsets->in[0]->shape) != bq_size(shape))
        return NULL;
    const bq_block *block = unlisted(offsets->in[0]);
    return block != NULL && block->points <= offsets->step.length ? block : NULL;
}

/* Does flatnonzero(m), x[m] and x[m] = v from the mask's bits. Returns whether it was one. */
static bool unpack_directly(bq_state *s, const bq_node *view, bq_node *offsets, bq_node *value) {
    bk_unpack unpack = {.size = bk_dtype_size(view->dtype),
                        .from_stride = bq_size(&value->shape) > 1};
    const bq_block *positions = NULL;
    if (offsets != NULL) {
        unpack.mode = BK_EXPAND;
        if (!unpack.from_stride || bq_is_dense(value))
            positions = unlisted_offsets(view, offsets);
    } else if (bq_is_dense(view) && bq_size(&view->shape) == bq_size(&value->shape) &&
               value->kind == BK_LOAD) {
        unpack.mode = bq_is_view(value) ? BK_POSITIONS : BK_COMPRESS;
        positions = bq_is_view(value) ? unlisted(value) : unlisted_offsets(value, value->in[0]);
    }
    if (positions == NULL)
        return false;
    unpack.selection = bq_view_address(s, positions->selection);
    unpack.points = positions->points;
    unpack.count = positions->size / (int64_t)sizeof(int64_t);
    unpack.to = bq_view_address(s, view);
    if (unpack.mode != BK_POSITIONS)
        unpack.from = bq_view_address(s, unpack.mode == BK_EXPAND ? bq_in_memory(s, value) : value);
    bq_run(s, &(bk_task){BK_UNPACK, .unpack = unpack});
    return true;
}

typedef enum { TO_ARRAY, TO_ONLY_RESULT, TO_ONE_OF_RESULTS } destination;

static void store(bq_state *s, const bq_node *view, bq_node *offsets, bq_node *value,
                  destination to) {
    static const bk_dtype bits[] = {
        [1] = BK_UINT8, [2] = BK_UINT16, [4] = BK_UINT32, [8] = BK_UINT64};
    if (offsets != NULL && (offsets->steps + value->steps > BK_MAX_STEPS ||
                            offsets->operands + value->operands > BK_MAX_OPERANDS)) {
        bq_materialize(s, offsets);
        bq_materialize(s, value);
    }
    bq_compiler compiler;
    if (!begin(s, &compiler, &view->shape) || unpack_directly(s, view, offsets, value))
        return;
    if (offsets == NULL && bq_is_dense(view) && bq_is_dense(value) &&
        bq_size(&view->shape) == bq_size(&value->shape) && view->block != value->block) {
        copy_dense(s, view, value);
        return;
    }
    bk_map map = {&compiler.program, {bq_view_address(s, view), view->dtype, {0}}, BK_NONE};
    memcpy(map.output.stride, view->stride, sizeof view->stride);
    bq_node moved = *value;
    if (value->kind == BK_LOAD && bk_dtype_size(value->dtype) <= 8)
        moved.dtype = map.output.dtype = bits[bk_dtype_size(value->dtype)];
    compiler.program.value = bq_compile(&compiler, &moved);
    if (offsets != NULL)
        map.offset = bq_compile(&compiler, offsets);
    bq_simplify(&compiler, &map.output, 0);
    if (to != TO_ARRAY)
        read_ids_on_host(s, &compiler, &map, to == TO_ONLY_RESULT);
    bq_bind(s, &compiler);
    bq_run(s, &(bk_task){BK_MAP, .map = map});
}

void bq_store(bq_state *s, const bq_node *view, bq_node *offsets, bq_node *value) {
    store(s, view, offsets, value, TO_ARRAY);
}

void bq_emit(bq_state *s, bq_node *value, bool alone) {
    const bq_node *result = bq_new_result(s, value->dtype, &value->shape);
    if (result->block->size <= SMALL_RESULT && bq_can_redirect(result, value))
        bq_redirect(s, result, value);
    else
        store(s, result, NULL, value, alone ? TO_ONLY_RESULT : TO_ONE_OF_RESULTS);
}

bq_node *bq_scratch_copy(bq_state *s, bq_node *node) {
    bq_node *copy = bq_new_scratch(s, node->dtype, &node->shape);
    bq_store(s, copy, NULL, node);
    copy->is_scalar = node->is_scalar;
    copy->read_only = node->read_only;
    return copy;
}

bq_node *bq_materialize(bq_state *s, bq_node *node) {
    if (!bq_is_view(node))
        *node = *bq_scratch_copy(s, node);
    return node;
}

bq_node *bq_in_memory(bq_state *s, bq_node *node) {
    if (node->kind != BK_CONSTANT)
        return bq_materialize(s, node);
    bq_node *literal = bq_new_literal(s, node->dtype, &(bq_shape){0});
    bk_store(node->dtype, literal->block->literal, 0, node->step.constant);
    return literal;
}

/* A mask written out in the text is counted here, so the supervisor knows the selection's shape. */
static bq_node *literal_nonzero(bq_state *s, const bq_node *mask) {
    const char *bytes = mask->block->literal + mask->origin;
    const bq_shape room = bq_vector(bq_size(&mask->shape));
    bq_node *positions = bq_new_literal(s, BK_INT64, &room);
    int64_t count = 0;
    for (int64_t i = 0; i < room.dims[0]; i++)
        if (bytes[i] != 0)
            bk_store(BK_INT64, positions->block->literal, count++, (bk_cell){.I = i});
    positions->shape.dims[0] = count;
    return positions;
}

bq_node *bq_flatnonzero(bq_state *s, bq_node *mask) {
    const int64_t points = bq_size(&mask->shape);
    bq_shape shape = bq_vector(0);
    mask = bq_cast(s, mask, BK_BOOL);
    if (points == 0 || mask->kind == BK_CONSTANT) {
        shape.dims[0] = points > 0 && mask->step.constant.I != 0 ? points : 0;
        return bq_positions(s, &shape);
    }
    if (bq_is_dense(mask) && mask->block->kind == BQ_BLOCK_LITERAL)
        return literal_nonzero(s, mask);

    bq_compiler compiler;
    if (!begin(s, &compiler, &mask->shape))
        bq_defer(s);
    shape.dims[0] = bk_selection_size(points) / (int64_t)sizeof(int64_t);
    bq_node *selection = bq_new_scratch(s, BK_INT64, &shape);
    compiler.program.value = bq_compile(&compiler, mask);
    bq_simplify(&compiler, NULL, 0);
    bq_bind(s, &compiler);
    bq_run(s, &(bk_task){BK_PACK, .pack = {&compiler.program, bq_view_address(s, selection)}});

    return bq_new_positions(s, selection, points, bq_fetch(s, selection).I);
}
