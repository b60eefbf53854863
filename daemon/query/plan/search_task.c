/* Turns scores into a search task: a filter, and a program around one row sum of a table.
 *
 * Here the scores have two axes, the query and the row, and a fold's terms have a third. */
#include "daemon/query/dtype.h"
#include "daemon/query/plan/row_sum.h"
#include "daemon/query/plan/search.h"

enum { QUERY_AXIS = -3, ROW_AXIS = -2 }; /* Of a fold's terms. */
enum {
    FEW_ROWS = 2048, /* It is faster to compute all their scores. */
    MOST_QUERIES = 1 << 17,
    ADDED_STEPS = 4, /* To cast the scores, negate them and invert a filter. */
};

/* A row sum whose first side is the table. */
static bool find_row_sum(bq_state *s, const bq_node *node, bq_row_sum *out) {
    bq_folding fold;
    if (!bq_varies(node, -1) || !bq_fold_of_view(s, node, &fold) ||
        !bq_recognise_row_sum(&fold, out))
        return false;
    const int table = !bq_varies(out->sides[0], ROW_AXIS);
    bq_node *rows = out->sides[table], *queries = out->sides[1 - table];
    if (bq_varies(rows, QUERY_AXIS) || (out->sum.term != BK_SQUARE && bq_varies(queries, ROW_AXIS)))
        return false;
    const bq_shape *shape = &fold.terms->shape;
    out->sides[0] = bq_slice_axis(s, bq_broadcast(s, rows, shape), 0, 0, 1);
    out->sides[1] = bq_slice_axis(s, bq_broadcast(s, queries, shape), 1, 0, 1);
    return bq_has_dense_rows(out->sides[0]);
}

/* Finds the first sum that has a query. */
static bool find_scanned_sum(bq_state *s, const bq_node *node, bq_row_sum *out) {
    if (find_row_sum(s, node, out) && out->sum.term != BK_SQUARE)
        return true;
    for (int i = 0; i < 3 && node->in[i] != NULL; i++)
        if (find_scanned_sum(s, node->in[i], out))
            return true;
    return false;
}

typedef enum { THE_SUM, THE_SQUARES, SUPPLIED, NOT_SUPPLIED = SUPPLIED } role;

typedef struct {
    bq_row_sum scanned;
    bq_node *supplied[SUPPLIED]; /* The loads that stand for each, once there are any. */
} scan;

static role role_of(bq_state *s, const scan *plan, const bq_node *node) {
    const bq_row_sum *scanned = &plan->scanned;
    bq_row_sum form;
    if (!find_row_sum(s, node, &form) || form.sum.carried != scanned->sum.carried ||
        !bq_same_tree(form.sides[0], scanned->sides[0]))
        return NOT_SUPPLIED;
    if (form.sum.term == BK_SQUARE)
        return THE_SQUARES;
    return form.sum.term == scanned->sum.term && bq_same_tree(form.sides[1], scanned->sides[1])
               ? THE_SUM
               : NOT_SUPPLIED;
}

/* How many leaves the scan supplies. Adds to *others those that would need a score stored for each
 * query and row. */
static int count_supplied(bq_state *s, const scan *plan, const bq_node *node, int *others) {
    if (role_of(s, plan, node) != NOT_SUPPLIED)
        return 1;
    *others += bq_deferred_fold(node) != NULL && bq_varies(node, -1) && bq_varies(node, -2);
    int count = 0;
    for (int i = 0; i < 3 && node->in[i] != NULL; i++)
        count += count_supplied(s, plan, node->in[i], others);
    return count;
}

/* Replaces those leaves, in a tree that nothing else holds, by loads that have no memory. */
static void supply(bq_state *s, scan *plan, bq_node *node) {
    const role which = role_of(s, plan, node);
    for (int i = 0; i < 3 && node->in[i] != NULL; i++)
        supply(s, plan, node->in[i]);
    if (which == NOT_SUPPLIED)
        return;
    bq_withdraw(s, node->block->deferred);
    if (plan->supplied[which] == NULL) {
        const bq_shape rows = bq_vector(plan->scanned.sides[0]->shape.dims[1]);
        plan->supplied[which] =
            bq_dense(s, bq_new(s, bq_block, 1), plan->scanned.sum.carried, &rows);
    }
    *node = *bq_cast(s, plan->supplied[which], node->dtype);
}

static bool reads_supplied(const scan *plan, const bq_node *node) {
    for (int which = 0; which < SUPPLIED; which++)
        if (plan->supplied[which] != NULL && node->block == plan->supplied[which]->block)
            return true;
    for (int i = 0; i < 3 && node->in[i] != NULL; i++)
        if (reads_supplied(plan, node->in[i]))
            return true;
    return false;
}

/* Scores as where(filter, score, rejected). There may be no filter. */
typedef struct {
    bq_node *filter, *score;
    bk_cell rejected;
} filtered;

/* As bq_apply, which might compute an input first. */
static bq_node *apply_lazily(bq_state *s, bk_op op, bq_node *a, bq_node *b) {
    return bq_clone(s, &(bq_node){BK_APPLY, bq_op_dtype(op), .in = {a, b}, .step.op = op});
}

static filtered find_filter(bq_state *s, const scan *plan, bq_node *node) {
    bq_node **in = node->in;
    if (node->kind == BK_APPLY && (in[1] == NULL || in[1]->kind == BK_CONSTANT)) {
        filtered inner = find_filter(s, plan, in[0]);
        inner.rejected = bk_apply(node->step.op, inner.rejected,
                                  in[1] != NULL ? in[1]->step.constant : inner.rejected);
        in[0] = inner.score;
        inner.score = node;
        return inner;
    }
    if (node->kind != BK_SELECT || reads_supplied(plan, in[0]) ||
        (in[1]->kind != BK_CONSTANT && in[2]->kind != BK_CONSTANT))
        return (filtered){.score = node};
    const bool inverted = in[2]->kind != BK_CONSTANT;
    return (filtered){inverted ? apply_lazily(s, BK_NOT_I, in[0], NULL) : in[0],
                      in[inverted ? 2 : 1], in[inverted ? 1 : 2]->step.constant};
}

static void compile_scores(bq_state *s, const scan *plan, bq_node *scores, bq_compiler *compiler,
                           bk_search *task) {
    const bool single = bk_dtype_class(scores->dtype) == BK_CLASS_F;
    const filtered parts = find_filter(s, plan, scores);
    compiler->partial = true;
    task->filter = parts.filter != NULL ? bq_compile(compiler, parts.filter) : BK_NONE;
    if (parts.filter != NULL)
        task->rejected = single ? parts.rejected.F : parts.rejected.D;
    task->sum_step = bq_compile(compiler, plan->supplied[THE_SUM]);
    const bq_node *squares = plan->supplied[THE_SQUARES];
    task->squares_step = squares != NULL ? bq_compile(compiler, squares) : BK_NONE;
    compiler->program.value = bq_compile(compiler, parts.score);
    bq_bind(s, compiler);
}

/* Where the first query lies, and the bytes from one to the next. */
static const char *locate_queries(bq_state *s, bq_node *queries, int64_t *step) {
    if (!bq_is_view(queries) || !bq_has_dense_rows(queries))
        queries = bq_scratch_copy(s, queries);
    const int size = bk_dtype_size(queries->dtype);
    *step = queries->shape.dims[0] > 1 ? queries->stride[0] * size : 0;
    const char *in_place = bq_argument_address(queries->block, queries->dtype, queries->origin);
    return in_place != NULL ? in_place : bq_view_address(s, queries);
}

static void run(bq_state *s, const scan *plan, bq_node *scores, const bq_shape *space,
                const bq_best *best, bool largest) {
    const int64_t count = space->dims[0],
                  k = best->values->shape.dims[best->values->shape.rank - 1];
    bk_search task = {plan->scanned.sum,
                      bq_bind_rows(s, plan->scanned.sides[0], 1, 2),
                      .negated = !largest,
                      .vector_dtype = plan->scanned.sides[1]->dtype,
                      .score_dtype = best->values->dtype,
                      .query_count = count};
    int64_t step;
    const char *vectors = locate_queries(s, plan->scanned.sides[1], &step);
    bk_query *queries = bq_new(s, bk_query, count);
    s->outcome->needs.searches = true;
    if (s->engine == NULL)
        return;
    bq_compiler compiler;
    bq_begin_program(&compiler, space);
    compile_scores(s, plan, scores, &compiler, &task);
    char *values = bq_view_address(s, best->values);
    int64_t *positions = bq_view_address(s, best->positions);
    for (int64_t q = 0; q < count; q++)
        queries[q] = (bk_query){vectors + q * step,
                                &compiler.program,
                                q,
                                k,
                                values + q * k * bk_dtype_size(task.score_dtype),
                                positions + q * k};
    task.queries = queries;
    bq_run(s, &(bk_task){BK_BEST_ROWS, .search = &task});
}

/* The scores as a tree of its own with two axes, or NULL if they have more that matter. */
static bq_node *as_queries_by_rows(bq_state *s, const bq_node *scores) {
    const int last = scores->shape.rank - 1;
    bq_shape space = {2, {1, scores->shape.dims[last]}};
    int axis[BK_MAX_RANK];
    for (int d = 0; d < last; d++) {
        if (scores->shape.dims[d] > 1 && space.dims[0] > 1)
            return NULL;
        space.dims[0] *= scores->shape.dims[d];
        axis[d] = scores->shape.dims[d] > 1 ? 0 : -1;
    }
    axis[last] = 1;
    return space.dims[0] <= MOST_QUERIES ? bq_move_axes(s, scores, &space, axis) : NULL;
}

/* A sort that is read from its end selects on ranks, which for float32 have 32 bits. */
static bool fits_float64(const bq_node *scores) {
    return bq_dtype_family(scores->dtype) == BQ_FLOATING || bk_dtype_size(scores->dtype) <= 4 ||
           (scores->kind == BK_APPLY && scores->step.op == BK_RANK_F);
}

bool bq_search(bq_state *s, bq_node *scores, int64_t k, bool largest, bq_best *out) {
    const bk_dtype dtype = scores->dtype;
    const bool floating = bq_dtype_family(dtype) == BQ_FLOATING;
    const int64_t rows = scores->shape.dims[scores->shape.rank - 1];
    if (rows < FEW_ROWS || rows > BK_MAX_SEARCHED_ROWS || k > BK_MAX_BEST || k > rows / 2 ||
        !fits_float64(scores))
        return false;
    bq_node *tree = as_queries_by_rows(s, scores);
    scan plan = {0};
    if (tree == NULL || !find_scanned_sum(s, tree, &plan.scanned))
        return false;
    int others = 0;
    const int supplied = count_supplied(s, &plan, tree, &others);
    if (others > 0 || tree->steps + supplied + ADDED_STEPS > BK_MAX_STEPS)
        return false;

    const bq_shape space = tree->shape;
    supply(s, &plan, tree);
    if (!floating)
        tree = apply_lazily(s, BK_I_TO_D, tree, NULL);
    if (!largest)
        tree = apply_lazily(s, bk_dtype_class(tree->dtype) == BK_CLASS_F ? BK_NEG_F : BK_NEG_D,
                            tree, NULL);
    bq_shape shape = scores->shape;
    shape.dims[shape.rank - 1] = k;
    const bq_best best = {bq_new_scratch(s, floating ? dtype : BK_FLOAT64, &shape),
                          bq_new_scratch(s, BK_INT64, &shape)};
    run(s, &plan, tree, &space, &best, largest);
    *out = (bq_best){bq_cast(s, best.values, dtype), best.positions};
    return true;
}
