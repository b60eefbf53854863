/* ufunc.reduce and its common spellings. Folds are made in 64 bits, so float32 sums are nearly
 * exact. */
#include "daemon/query/builtins/reduce.h"

#include "daemon/query/builtins/builtins.h"
#include "daemon/query/builtins/ufunc.h"
#include "daemon/query/dtype.h"
#include "daemon/query/plan/convert.h"
#include "daemon/query/plan/sort.h"
#include "daemon/query/plan/state.h"
#include "daemon/query/plan/write.h"
#include "kernels/scalar.h"

enum { SKIPS_NAN = 1 << 8 }; /* Added to a variant that is a ufunc. */

static unsigned read_axes(bq_state *s, const bq_value *axis, int rank, bool lenient) {
    if (!bq_given(axis))
        return (1u << rank) - 1;
    if (axis->kind != BQ_IS_TUPLE)
        return 1u << bq_to_axis(s, axis, rank == 0 && lenient ? 1 : rank);
    return bq_to_axes(s, axis, rank, NULL);
}

bq_node *bq_arrange(bq_state *s, const bq_reduction *plan, bq_node *other,
                    const bq_shape *original) {
    bq_shape shape = {.rank = original->rank};
    int axis[BK_MAX_RANK];
    for (int d = 0, front = 0, back = plan->kept; d < original->rank; d++) {
        axis[d] = plan->axes >> d & 1 ? back++ : front++;
        shape.dims[axis[d]] = original->dims[d];
    }
    return bq_move_axes(s, bq_broadcast(s, other, original), &shape, axis);
}

bq_reduction bq_plan_reduction(bq_state *s, bq_node *array, const bq_value *axis,
                               const bq_value *keepdims, const bq_value *where, bool lenient) {
    const bq_shape *old = &array->shape;
    bq_reduction plan = {.axes = read_axes(s, axis, old->rank, lenient), .count = 1};
    const bool keeps = bq_to_flag(s, keepdims);
    for (int d = 0; d < old->rank; d++) {
        const bool folded = plan.axes >> d & 1;
        plan.kept += !folded;
        plan.count *= folded ? old->dims[d] : 1;
        if (!folded || keeps)
            bq_append_axis(s, &plan.result, folded ? 1 : old->dims[d]);
    }
    plan.array = bq_arrange(s, &plan, array, old);
    bq_node *mask = where != NULL ? bq_to_where(s, where, old) : NULL;
    plan.mask = mask != NULL ? bq_arrange(s, &plan, mask, old) : NULL;
    return plan;
}

bq_value bq_reduction_result(bq_state *s, const bq_reduction *plan, bq_node *outcome) {
    int axis[BK_MAX_RANK];
    for (int d = 0, kept = 0; d < plan->result.rank; d++)
        if (!(plan->axes >> d & 1))
            axis[kept++] = d;
    if (plan->result.rank > plan->kept)
        outcome = bq_move_axes(s, outcome, &plan->result, axis);
    return bq_array_value(bq_as_result(s, outcome));
}

bk_dtype bq_accumulator(bk_dtype dtype) {
    const bq_family family = bq_dtype_family(dtype);
    return family == BQ_FLOATING  ? BK_FLOAT64
           : family > BQ_FLOATING ? BK_COMPLEX128
                                  : bq_widest(dtype);
}

bk_dtype bq_reduction_dtype(bq_state *s, bq_ufunc ufunc, bk_dtype dtype, const bq_value *asked) {
    if (bq_is_float8(dtype))
        bq_ufunc_dtype(s, ufunc, dtype, true);
    if ((ufunc == BQ_ADD || ufunc == BQ_MULTIPLY) && bq_dtype_family(dtype) < BQ_FLOATING)
        dtype = bq_widest(dtype);
    dtype = bq_ufunc_dtype(s, ufunc, bq_to_dtype(s, asked, dtype), bq_given(asked));
    if (bq_is_comparison(ufunc) && dtype != BK_BOOL)
        bq_fail(s, BQ_TYPE_ERROR, "only bools can be reduced with %s", bq_ufunc_name(s, ufunc));
    return dtype;
}

bk_op bq_fold_op(bq_state *s, bq_ufunc ufunc, bk_dtype dtype) {
    const bool logical = ufunc >= BQ_LOGICAL_AND && ufunc <= BQ_LOGICAL_XOR;
    const bk_op op = bq_ufunc_op(ufunc, logical ? BK_BOOL : bq_accumulator(dtype));
    if (op == BK_MUL_Z)
        bq_fail(s, BQ_TYPE_ERROR, "a product is not supported for %s", bq_dtype_name(dtype));
    return dtype == BK_BOOL ? bq_ufunc_op(ufunc, BK_BOOL) : op;
}

bq_node *bq_fold_terms(bq_state *s, const bq_reduction *plan, bq_ufunc ufunc, bq_node *terms,
                       bk_dtype dtype) {
    const bk_dtype wide = bq_accumulator(terms->dtype);
    const bk_op op = bq_fold_op(s, ufunc, terms->dtype);
    bq_node *identity = bq_constant(s, wide, bk_identity(op));
    terms = bq_cast(s, terms, wide);
    if (plan->mask != NULL)
        terms = bq_select(s, plan->mask, terms, identity);
    if (plan->kept < terms->shape.rank)
        return bq_fold(s, terms, plan->kept, op, dtype, NULL);
    /* A sum starts from +0, so -0 alone sums to that. */
    return bq_cast(s, bq_retype(s, bq_apply(s, op, identity, terms), wide), dtype);
}

static bq_node *to_initial(bq_state *s, const bq_value *initial, bk_dtype dtype) {
    bq_node *start = bq_to_element(s, initial, dtype);
    if (start->shape.rank > 0)
        bq_fail(s, BQ_VALUE_ERROR, "initial= must be a scalar");
    return start;
}

/* One element after another, which is what ufunc.at does when every index is the same. */
static bq_node *fold_in_order(bq_state *s, const bq_reduction *plan, bq_ufunc ufunc, bq_node *terms,
                              const bq_value *initial) {
    const int axis = plan->kept;
    if (terms->shape.rank > axis + 1)
        bq_fail(s, BQ_VALUE_ERROR, "%s is not reorderable, so at most one axis may be reduced",
                bq_ufunc_name(s, ufunc));
    terms = bq_insert_axes(s, terms, axis, terms->shape.rank == axis);
    const int64_t skipped = !bq_given(initial);
    bq_shape shape = terms->shape;
    shape.dims[axis] = 1;
    bq_node *totals =
        bq_scratch_copy(s, skipped ? bq_slice_axis(s, terms, axis, 0, 1)
                                   : bq_broadcast(s, to_initial(s, initial, terms->dtype), &shape));
    const bq_shape line = bq_vector(plan->count - skipped);
    bq_node *places = bq_zeros(s, BK_INT64, &line);
    if (plan->mask != NULL)
        bq_fail(s, BQ_TYPE_ERROR, "%s.reduce does not take where=", bq_ufunc_name(s, ufunc));
    const bq_value rest = bq_array_value(bq_slice_axis(s, terms, axis, skipped, line.dims[0]));
    bq_update_selection(s, ufunc,
                        bq_select_axes(s, totals, (bq_picker){places, axis, 1, .bounds = BK_SKIP}),
                        &rest);
    shape.rank = axis;
    return bq_reshape(s, totals, &shape);
}

static bool has_identity(bq_ufunc ufunc) {
    return bq_is_reorderable(ufunc) && !(ufunc >= BQ_MINIMUM && ufunc <= BQ_FMAX);
}

static bq_node *reduce(bq_state *s, const bq_reduction *plan, bq_ufunc ufunc, bk_dtype dtype,
                       const bq_value *initial) {
    const bool needs_start = !has_identity(ufunc) || initial->kind == BQ_IS_NONE;
    if (needs_start && !bq_given(initial) && (plan->count == 0 || plan->mask != NULL))
        bq_fail(s, BQ_VALUE_ERROR, "%s has no %s: give initial=",
                plan->mask != NULL ? "what where= leaves out" : "a zero-size array",
                bq_ufunc_name(s, ufunc));
    bq_node *terms = bq_cast(s, plan->array, dtype);
    if (!bq_is_reorderable(ufunc))
        return fold_in_order(s, plan, ufunc, terms, initial);
    if (!bq_given(initial))
        return bq_fold_terms(s, plan, ufunc, terms, dtype);
    const bk_dtype wide = bq_accumulator(dtype);
    bq_node *start = bq_cast(s, to_initial(s, initial, dtype), wide);
    bq_node *total =
        bq_apply(s, bq_fold_op(s, ufunc, dtype), start, bq_fold_terms(s, plan, ufunc, terms, wide));
    return bq_cast(s, total, dtype);
}

/* args are a, axis, dtype, keepdims, initial, where and out. */
static bq_value call_reduce(BQ_ARGS) {
    const bq_ufunc ufunc = variant & ~SKIPS_NAN;
    bq_node *array = bq_to_array(s, &args[0]);
    if (ufunc != BQ_ADD)
        bq_require_real(s, array, "this reduction");
    bq_reduction plan = bq_plan_reduction(s, array, &args[1], &args[3], &args[5], true);
    bk_dtype source = array->dtype;
    if (args[6].kind == BQ_IS_ARRAY && bq_casts_safely(source, args[6].array->dtype))
        source = args[6].array->dtype; /* NumPy computes in the output's dtype. */
    const bk_dtype dtype = bq_reduction_dtype(s, ufunc, source, &args[2]);
    if ((variant & SKIPS_NAN) && bq_dtype_family(array->dtype) >= BQ_FLOATING) {
        const bq_value identity = bq_int_value(ufunc == BQ_MULTIPLY);
        plan.array = bq_select(s, bq_unary(s, BQ_ISNAN, plan.array),
                               bq_to_typed(s, &identity, array->dtype), plan.array);
    }
    return bq_reduction_result(s, &plan, reduce(s, &plan, ufunc, dtype, &args[4]));
}

static bq_value call_count_nonzero(BQ_ARGS) {
    bq_node *array = bq_require_real(s, bq_to_array(s, &args[0]), "count_nonzero");
    const bq_reduction plan = bq_plan_reduction(s, array, &args[1], &args[2], NULL, true);
    bq_node *ones = bq_cast(s, bq_cast(s, plan.array, BK_BOOL), BK_INT64);
    return bq_reduction_result(s, &plan, bq_fold_terms(s, &plan, BQ_ADD, ones, BK_INT64));
}

/* One pass, for elements of up to 4 bytes and places below 2^32. Each element's rank and place make
 * a word, and the least word ends in the answer. A NaN has the highest rank. */
static bq_node *place_of_extreme(bq_state *s, const bq_reduction *plan, const bq_shape *folded,
                                 bool least) {
    bq_node *rank = plan->array;
    const bk_op op = rank->dtype == BK_UINT32 ? BK_MIN_U : BK_MIN_I;
    if (bq_dtype_family(rank->dtype) == BQ_FLOATING)
        rank = bq_apply(s, BK_RANK_F, least ? bq_apply(s, BK_NEG_F, rank, NULL) : rank, NULL);
    else if (least)
        rank = bq_apply(s, BK_INVERT_I, rank, NULL);
    bq_node *words = bq_apply(s, BK_PLACED_I, rank, bq_positions(s, folded));
    bq_node *best = bq_fold(s, words, plan->kept, op, BK_INT64, NULL);
    bq_deferred_fold(best)->finish = BK_WRAP_UINT32;
    return best;
}

/* As a search for the best one along the last axis. A NaN has the highest rank. */
static bq_node *search_for_extreme(bq_state *s, bq_node *array, const bq_shape *kept, bool least) {
    const bool inexact = bq_dtype_family(array->dtype) == BQ_FLOATING;
    bq_node *ranks = bq_ranks(s, inexact && least ? bq_unary(s, BQ_NEGATIVE, array) : array);
    return bq_reshape(s, bq_top_k(s, ranks, 1, inexact || !least).positions, kept);
}

/* For argmin and argmax, where no pass is needed or one will do. Otherwise NULL. */
static bq_node *find_extreme_at_once(bq_state *s, const bq_reduction *plan, const bq_shape *folded,
                                     bool least) {
    const bq_shape kept = bq_axes(&plan->array->shape, 0, plan->kept);
    if (folded->rank == 0 || bq_size(&kept) == 0)
        return bq_zeros(s, BK_INT64, &kept);
    if (folded->rank == 1 && bq_has_many_scores(plan->array))
        return search_for_extreme(s, plan->array, &kept, least);
    if (bk_dtype_size(plan->array->dtype) <= 4 && plan->count <= UINT32_MAX)
        return place_of_extreme(s, plan, folded, least);
    return NULL;
}

/* Finds the extreme, and then the first place that holds it. A NaN is the extreme for argmax, and
 * for nanargmax it is that only where there is nothing else, which is an error. */
static bq_value call_arg_extreme(BQ_ARGS) {
    bq_node *array = bq_require_real(s, bq_to_array(s, &args[0]), "this reduction");
    if (args[1].kind == BQ_IS_TUPLE)
        bq_to_integer(s, &args[1]);
    const bq_reduction plan = bq_plan_reduction(s, array, &args[1], &args[2], NULL, true);
    if (plan.count == 0)
        bq_fail(s, BQ_VALUE_ERROR, "a zero-size array has no %s", bq_ufunc_name(s, variant));
    const bq_shape folded = bq_axes(&plan.array->shape, plan.kept, plan.array->shape.rank);
    bq_node *at_once =
        variant < BQ_FMIN ? find_extreme_at_once(s, &plan, &folded, variant == BQ_MINIMUM) : NULL;
    if (at_once != NULL)
        return bq_reduction_result(s, &plan, at_once);
    bq_node *best = bq_fold_terms(s, &plan, variant, plan.array, array->dtype);
    const bool inexact = bq_dtype_family(array->dtype) == BQ_FLOATING;
    if (inexact && variant >= BQ_FMIN)
        bq_expect_within(s, bq_unary(s, BQ_ISNAN, best), 1, "All-NaN slice encountered");
    bq_node *found =
        bq_binary(s, BQ_EQUAL, plan.array, bq_insert_axes(s, best, plan.kept, folded.rank));
    if (inexact && variant < BQ_FMIN)
        found = bq_binary(s, BQ_OR, found, bq_unary(s, BQ_ISNAN, plan.array));
    bq_node *places = bq_select(s, found, bq_positions(s, &folded), bq_int64(s, plan.count - 1));
    return bq_reduction_result(s, &plan, bq_fold_terms(s, &plan, BQ_MINIMUM, places, BK_INT64));
}

#define TOTAL "(a, axis=None, dtype=None, out=, keepdims=False, initial=, where=)"
#define EXTREME "(a, axis=None, _, out=, keepdims=False, initial=, where=)"
#define TRUTH "(a, axis=None, _, out=, keepdims=False, _, *, where=)"
#define PLACE "(a, axis=None, out=, *, keepdims=False)"

const bq_builtin bq_reduce_builtins[] = {
    {"reduce(array, axis=0, dtype=None, out=, keepdims=False, initial=, where=)", BQ_OF_UFUNC,
     call_reduce},
    {"sum" TOTAL, BQ_BOTH, call_reduce, BQ_ADD},
    {"prod" TOTAL, BQ_BOTH, call_reduce, BQ_MULTIPLY},
    {"nansum" TOTAL, BQ_FUNCTION, call_reduce, BQ_ADD | SKIPS_NAN},
    {"nanprod" TOTAL, BQ_FUNCTION, call_reduce, BQ_MULTIPLY | SKIPS_NAN},
    {"min|amin" EXTREME, BQ_BOTH, call_reduce, BQ_MINIMUM},
    {"max|amax" EXTREME, BQ_BOTH, call_reduce, BQ_MAXIMUM},
    {"nanmin" EXTREME, BQ_FUNCTION, call_reduce, BQ_FMIN},
    {"nanmax" EXTREME, BQ_FUNCTION, call_reduce, BQ_FMAX},
    {"any" TRUTH, BQ_BOTH, call_reduce, BQ_LOGICAL_OR},
    {"all" TRUTH, BQ_BOTH, call_reduce, BQ_LOGICAL_AND},
    {"count_nonzero(a, axis=None, *, keepdims=False)", BQ_FUNCTION, call_count_nonzero},
    {"argmin" PLACE, BQ_BOTH, call_arg_extreme, BQ_MINIMUM},
    {"argmax" PLACE, BQ_BOTH, call_arg_extreme, BQ_MAXIMUM},
    {"nanargmin" PLACE, BQ_FUNCTION, call_arg_extreme, BQ_FMIN},
    {"nanargmax" PLACE, BQ_FUNCTION, call_arg_extreme, BQ_FMAX},
    {NULL},
};
