/* Untyped scalars: Python's arithmetic within 64 bits, and NumPy's rule for giving them a dtype. */
#ifndef BULKHEAD_QUERY_NUMBER_H
#define BULKHEAD_QUERY_NUMBER_H

#include "daemon/query/scope.h"
#include "daemon/query/value.h"

/* An integer literal is exact up to this. One beyond 64 bits also has its value in re. It can be
 * an index, a slice bound or a float, but takes part in no arithmetic. */
#define BQ_HUGE ((__int128)1 << 120)

static inline bool bq_is_whole(const bq_number *number) {
    return number->kind == BQ_BOOL || number->kind == BQ_INT;
}

double bq_real_part(const bq_number *number);
bool bq_is_true(const bq_number *number);
const char *bq_format_integer(bq_scope *scope, __int128 integer);

/* For the ufuncs that are operators. A unary one ignores b. */
bq_number bq_number_operator(bq_scope *scope, bq_ufunc ufunc, const bq_number *a,
                             const bq_number *b);

bk_dtype bq_number_dtype(bq_scope *scope, const bq_number *number); /* That of array(number). */
/* As x[0] = number converts it: what does not fit is an error. */
bk_cell bq_number_to_cell(bq_scope *scope, const bq_number *number, bk_dtype dtype);
bq_number bq_cell_to_number(bk_cell cell, bk_dtype dtype);

#endif
