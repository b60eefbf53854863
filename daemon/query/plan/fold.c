/* Folds. One is not a step of a program, so it has a task to itself, and scratch for its outcome.
 *
 * That task is deferred until the outcome is needed or the checks are settled, which they are
 * before any write. A statement that only stores the outcome can meanwhile take the fold and run it
 * straight into the destination, and a search can take it and never store the outcome at all. */
#include "daemon/query/dtype.h"
#include "daemon/query/plan/row_sum.h"
#include "kernels/scalar.h"

/* A back end's fold takes at most this, and a byte for each point. */
enum { FOLD_SCRATCH = 1 << 20 };
enum { PRODUCT_GAIN = 64 }; /* Terms of a row sum that count as one element against the limit. */

static bk_reduce describe(bk_op op, bk_op finish, bk_dtype dtype) {
    bk_reduce reduce = {.op = op,
                        .identity = bk_identity(op),
                        .finish = {finish != BK_SAME, {finish}},
                        .dtype = dtype};
    bq_chain_cast(&reduce.finish, bq_op_dtype(op), dtype);
    return reduce;
}

void bq_run_fold(bq_state *s, const bq_folding *fold, const bq_node *destination) {
    if (bq_run_product(s, fold, destination))
        return;
    if (fold->segments.begins == NULL && bq_size(&fold->terms->shape) > BQ_MAX_POINTS)
        bq_count_work(s, &fold->terms->shape); /* Refuses what was let in as a product. */
    if (s->engine == NULL)
        return;
    const bq_segments *segments = &fold->segments;
    bq_compiler compiler;
    bk_reduce reduce = describe(fold->op, fold->finish, fold->work.outcome->dtype);
    reduce.program = &compiler.program;
    reduce.only_checks = fold->only_checks;
    bq_begin_program(&compiler, &fold->terms->shape);
    if (segments->begins != NULL) {
        const bq_shape inner = bq_axes(&fold->terms->shape, segments->axis + 1, fold->kept);
        compiler.partial = true;
        if (segments->from_first && fold->op == BK_ADD_D)
            reduce.identity.D = -0.0;
        reduce.short_segments = segments->all_short;
        reduce.segments = fold->terms->shape.dims[segments->axis];
        reduce.segment_stride = bq_size(&inner);
        reduce.begin = bq_view_address(s, segments->begins);
        reduce.end = bq_view_address(s, segments->ends);
    }
    compiler.program.value = bq_compile(&compiler, fold->terms);
    reduce.kept = bq_simplify(&compiler, NULL, fold->kept);
    reduce.output = bq_view_address(s, destination);
    bq_bind(s, &compiler);
    bq_run(s, &(bk_task){BK_REDUCE, .reduce = reduce});
}

static void fill(bq_state *s, const bq_deferred *work, const bq_node *destination) {
    bq_run_fold(s, (const bq_folding *)work, destination);
}

bq_folding *bq_deferred_fold(const bq_node *node) {
    bq_deferred *work = node->block != NULL ? node->block->deferred : NULL;
    return work != NULL && work->fill == fill ? (bq_folding *)work : NULL;
}

bq_node *bq_fold(bq_state *s, bq_node *node, int kept, bk_op op, bk_dtype dtype,
                 const bq_segments *segments) {
    const bq_shape shape = bq_axes(&node->shape, 0, kept);
    if (bq_size(&node->shape) == 0) {
        const bk_reduce reduce = describe(op, BK_SAME, dtype);
        bq_node *empty = bq_zeros(s, dtype, &shape);
        empty->step.constant = bk_apply_chain(&reduce.finish, reduce.identity, reduce.identity);
        return empty;
    }
    bq_folding *fold = bq_new(s, bq_folding, 1);
    *fold = (bq_folding){{fill, .inputs = {node}}, node, kept, op};
    /* Segments share out their axis, so the work is not that of the whole space. */
    bq_shape work = node->shape;
    if (segments != NULL) {
        fold->segments = *segments;
        fold->work.inputs[1] = segments->begins;
        fold->work.inputs[2] = segments->ends;
        work.dims[work.dims[kept] >= work.dims[segments->axis] ? segments->axis : kept] = 1;
    }
    fold->work.scratch = bq_size(&work) + FOLD_SCRATCH;
    bq_node *outcome = bq_new_deferred(s, &fold->work, dtype, &shape);
    bq_row_sum form;
    if (bq_size(&work) > BQ_MAX_POINTS && bq_recognise_row_sum(fold, &form))
        work.dims[kept] = (work.dims[kept] + PRODUCT_GAIN - 1) / PRODUCT_GAIN;
    bq_count_work(s, &work);
    return outcome;
}

bq_node *bq_fold_all(bq_state *s, bq_node *node, bk_op op) {
    bq_node *total = bq_fold(s, node, 0, op, bq_op_dtype(op), NULL);
    bq_start_pending(s);
    return total;
}

void bq_visit(bq_state *s, bq_node *offsets) {
    bq_node *unused = bq_new_scratch(s, BK_INT64, &(bq_shape){0});
    bq_count_work(s, &offsets->shape);
    bq_run_fold(s, &(bq_folding){{fill, unused}, offsets, .op = BK_MIN_I, .only_checks = true},
                unused);
}
