/* What an expression can evaluate to: the few kinds of Python object that the language has. */
#ifndef BULKHEAD_QUERY_VALUE_H
#define BULKHEAD_QUERY_VALUE_H

#include "daemon/query/query.h"

typedef struct bq_node bq_node;   /* An array that may not have been computed yet. */
typedef struct bq_state bq_state; /* One evaluation. */

typedef enum {
    BQ_IS_ABSENT, /* An argument left out, or a name that is not defined. */
    BQ_IS_NONE,
    BQ_IS_ELLIPSIS,
    BQ_IS_NUMBER,
    BQ_IS_STRING,
    BQ_IS_DTYPE,
    BQ_IS_SLICE, /* Three items. */
    BQ_IS_TUPLE,
    BQ_IS_LIST,
    BQ_IS_ARRAY,
    BQ_IS_FLAT, /* array.flat */
} bq_kind;

typedef struct bq_value {
    bq_kind kind;
    int count; /* Of items. */
    union {
        bq_number number;
        const char *string;
        bk_dtype dtype;
        struct bq_value *items;
        bq_node *array;
    };
} bq_value;

typedef enum {
    BQ_ADD,
    BQ_SUBTRACT,
    BQ_MULTIPLY,
    BQ_DIVIDE,
    BQ_FLOOR_DIVIDE,
    BQ_REMAINDER,
    BQ_POWER,
    BQ_LEFT_SHIFT,
    BQ_RIGHT_SHIFT,
    BQ_AND,
    BQ_OR,
    BQ_XOR,
    BQ_MINIMUM,
    BQ_MAXIMUM,
    BQ_LESS, /* The comparisons run from here to BQ_NOT_EQUAL. */
    BQ_LESS_EQUAL,
    BQ_GREATER,
    BQ_GREATER_EQUAL,
    BQ_EQUAL,
    BQ_NOT_EQUAL,
    BQ_NEGATIVE, /* This and the rest take one operand. */
    BQ_POSITIVE,
    BQ_INVERT,
    BQ_ABS,
    BQ_EXP,
    BQ_LOG,
    BQ_LOG1P,
    BQ_SQRT,
    BQ_TANH,
    BQ_SIN,
    BQ_COS,
    BQ_FLOOR,
    BQ_CEIL,
    BQ_ISNAN,
    BQ_ISFINITE,
} bq_ufunc;

static inline bool bq_is_comparison(bq_ufunc ufunc) {
    return ufunc >= BQ_LESS && ufunc <= BQ_NOT_EQUAL;
}

static inline bool bq_given(const bq_value *value) {
    return value->kind != BQ_IS_ABSENT && value->kind != BQ_IS_NONE;
}

static inline bool bq_is_sequence(const bq_value *value) {
    return value->kind == BQ_IS_TUPLE || value->kind == BQ_IS_LIST;
}

static inline bq_value bq_none(void) {
    return (bq_value){.kind = BQ_IS_NONE};
}

static inline bq_value bq_int_value(__int128 integer) {
    return (bq_value){.kind = BQ_IS_NUMBER, .number = {.kind = BQ_INT, .integer = integer}};
}

static inline bq_value bq_array_value(bq_node *array) {
    return (bq_value){.kind = BQ_IS_ARRAY, .array = array};
}

#endif
