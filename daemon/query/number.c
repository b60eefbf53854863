#include "daemon/query/number.h"

#include <complex.h>
#undef I /* A class of cell. */

#include "daemon/query/dtype.h"
#include "kernels/scalar.h"

static bool fits(__int128 integer) {
    return integer >= INT64_MIN && integer <= UINT64_MAX;
}

static _Noreturn void overflow(bq_scope *scope) {
    bq_raise(scope, BQ_OVERFLOW_ERROR, "the integer does not fit in 64 bits");
}

static _Noreturn void zero_division(bq_scope *scope) {
    bq_raise(scope, BQ_ZERO_DIVISION_ERROR, "division by zero");
}

static _Noreturn void unsupported(bq_scope *scope, const char *type) {
    bq_raise(scope, BQ_TYPE_ERROR, "unsupported operator for an untyped %s", type);
}

double bq_real_part(const bq_number *number) {
    return bq_is_whole(number) && fits(number->integer) ? (double)number->integer : number->re;
}

static double imaginary_part(const bq_number *number) {
    return number->kind == BQ_COMPLEX ? number->im : 0;
}

bool bq_is_true(const bq_number *number) {
    return bq_real_part(number) != 0 || imaginary_part(number) != 0;
}

const char *bq_format_integer(bq_scope *scope, __int128 integer) {
    enum { ROOM = 48 };
    if (integer >= BQ_HUGE || integer <= -BQ_HUGE)
        return "(over 36 digits)";
    char *text = (char *)bq_alloc(scope, ROOM) + ROOM - 1;
    __int128 rest = integer < 0 ? -integer : integer;
    do
        *--text = (char)('0' + rest % 10);
    while ((rest /= 10) != 0);
    if (integer < 0)
        *--text = '-';
    return text;
}

static __int128 multiply(bq_scope *scope, __int128 a, __int128 b) {
    if (__builtin_mul_overflow(a, b, &a) || !fits(a))
        overflow(scope);
    return a;
}

static __int128 integer_operator(bq_scope *scope, bq_ufunc ufunc, __int128 a, __int128 b) {
    if ((ufunc == BQ_FLOOR_DIVIDE || ufunc == BQ_REMAINDER) && b == 0)
        zero_division(scope);
    if ((ufunc == BQ_LEFT_SHIFT || ufunc == BQ_RIGHT_SHIFT) && b < 0)
        bq_raise(scope, BQ_VALUE_ERROR, "negative shift count");
    __int128 power = 1;
    switch (ufunc) {
    case BQ_ADD:
        return a + b;
    case BQ_SUBTRACT:
        return a - b;
    case BQ_MULTIPLY:
        return multiply(scope, a, b);
    case BQ_FLOOR_DIVIDE:
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case BQ_REMAINDER:
        return (a % b + b) % b;
    case BQ_POWER:
        for (; b > 0; b >>= 1, a = b > 0 ? multiply(scope, a, a) : a)
            power = b & 1 ? multiply(scope, power, a) : power;
        return power;
    case BQ_LEFT_SHIFT:
        return multiply(scope, a, power << (b < 65 ? b : 65));
    case BQ_RIGHT_SHIFT:
        return a >> (b < 65 ? b : 65);
    case BQ_AND:
        return a & b;
    case BQ_OR:
        return a | b;
    case BQ_XOR:
        return a ^ b;
    case BQ_NEGATIVE:
        return -a;
    case BQ_INVERT:
        return ~a;
    default:
        return a;
    }
}

static double float_operator(bq_scope *scope, bq_ufunc ufunc, double a, double b) {
    if (ufunc == BQ_POWER ? a == 0 && b < 0 && isfinite(b)
                          : ufunc >= BQ_DIVIDE && ufunc <= BQ_REMAINDER && b == 0)
        zero_division(scope);
    switch (ufunc) {
    case BQ_ADD:
        return a + b;
    case BQ_SUBTRACT:
        return a - b;
    case BQ_MULTIPLY:
        return a * b;
    case BQ_DIVIDE:
        return a / b;
    case BQ_FLOOR_DIVIDE:
        return bk_floordiv(a, b);
    case BQ_REMAINDER:
        return bk_mod(a, b);
    case BQ_POWER:
        if (isinf(pow(a, b)) && isfinite(a) && isfinite(b))
            bq_raise(scope, BQ_OVERFLOW_ERROR, "the result is out of range");
        return pow(a, b);
    case BQ_NEGATIVE:
        return -a;
    case BQ_POSITIVE:
        return a;
    default:
        unsupported(scope, "float");
    }
}

static bk_Z complex_operator(bq_scope *scope, bq_ufunc ufunc, bk_Z a, bk_Z b) {
    const double complex x = __builtin_complex(a.re, a.im), y = __builtin_complex(b.re, b.im);
    switch (ufunc) {
    case BQ_ADD:
        return bk_op_ADD_Z(a, b);
    case BQ_SUBTRACT:
        return bk_op_SUB_Z(a, b);
    case BQ_MULTIPLY:
        return bk_op_MUL_Z(a, b);
    case BQ_DIVIDE:
        if (y == 0)
            zero_division(scope);
        return bk_make_Z(creal(x / y), cimag(x / y));
    case BQ_POWER: {
        if (x == 0 && (b.re < 0 || b.im != 0))
            zero_division(scope);
        const double complex power = y == 0 ? 1 : cpow(x, y);
        if (isinf(creal(power)) || isinf(cimag(power)))
            bq_raise(scope, BQ_OVERFLOW_ERROR, "the result is out of range");
        return bk_make_Z(creal(power), cimag(power));
    }
    case BQ_NEGATIVE:
        return bk_op_NEG_Z(a, a);
    case BQ_POSITIVE:
        return a;
    default:
        unsupported(scope, "complex");
    }
}

/* A long double holds every 64-bit integer, so integers and floats compare exactly. */
static long double exactly(const bq_number *number) {
    return bq_is_whole(number) ? (long double)number->integer : number->re;
}

static bool compare(bq_scope *scope, bq_ufunc ufunc, const bq_number *a, const bq_number *b) {
    const long double x = exactly(a), y = exactly(b);
    if (ufunc == BQ_EQUAL || ufunc == BQ_NOT_EQUAL)
        return (x == y && imaginary_part(a) == imaginary_part(b)) == (ufunc == BQ_EQUAL);
    if (a->kind == BQ_COMPLEX || b->kind == BQ_COMPLEX)
        unsupported(scope, "complex");
    return ufunc == BQ_LESS         ? x < y
           : ufunc == BQ_LESS_EQUAL ? x <= y
           : ufunc == BQ_GREATER    ? x > y
                                    : x >= y;
}

bq_number bq_number_operator(bq_scope *scope, bq_ufunc ufunc, const bq_number *a,
                             const bq_number *b) {
    if ((bq_is_whole(a) && !fits(a->integer)) || (bq_is_whole(b) && !fits(b->integer)))
        overflow(scope);
    if (bq_is_comparison(ufunc))
        return (bq_number){BQ_BOOL, .integer = compare(scope, ufunc, a, b)};
    const bool whole = bq_is_whole(a) && bq_is_whole(b);
    if (whole && ufunc == BQ_DIVIDE && b->integer != 0)
        return (bq_number){BQ_FLOAT, .re = (double)(exactly(a) / exactly(b))};
    if (whole && ufunc != BQ_DIVIDE && (ufunc != BQ_POWER || b->integer >= 0)) {
        const __int128 result = integer_operator(scope, ufunc, a->integer, b->integer);
        if (!fits(result))
            overflow(scope);
        const bool logical =
            a->kind == BQ_BOOL && b->kind == BQ_BOOL && ufunc >= BQ_AND && ufunc <= BQ_XOR;
        return (bq_number){logical ? BQ_BOOL : BQ_INT, .integer = result};
    }
    const bk_Z x = {bq_real_part(a), imaginary_part(a)}, y = {bq_real_part(b), imaginary_part(b)};
    const bool root =
        ufunc == BQ_POWER && x.re < 0 && isfinite(x.re) && isfinite(y.re) && y.re != floor(y.re);
    if (a->kind != BQ_COMPLEX && b->kind != BQ_COMPLEX && !root)
        return (bq_number){BQ_FLOAT, .re = float_operator(scope, ufunc, x.re, y.re)};
    const bk_Z result = complex_operator(scope, ufunc, x, y);
    return (bq_number){BQ_COMPLEX, .re = result.re, .im = result.im};
}

bk_dtype bq_number_dtype(bq_scope *scope, const bq_number *number) {
    if (number->kind != BQ_INT)
        return bq_promote_number(BK_BOOL, number);
    if (!fits(number->integer))
        overflow(scope);
    return number->integer > INT64_MAX ? BK_UINT64 : BK_INT64;
}

static __int128 to_integer(bq_scope *scope, const bq_number *number) {
    if (bq_is_whole(number))
        return number->integer;
    if (isnan(number->re))
        bq_raise(scope, BQ_VALUE_ERROR, "cannot convert float NaN to integer");
    if (isinf(number->re))
        bq_raise(scope, BQ_OVERFLOW_ERROR, "cannot convert float infinity to integer");
    return fabs(number->re) < (double)BQ_HUGE ? (__int128)number->re : BQ_HUGE;
}

bk_cell bq_number_to_cell(bq_scope *scope, const bq_number *number, bk_dtype dtype) {
    bk_cell cell = {0};
    if (dtype == BK_BOOL) {
        cell.I = bq_is_true(number);
    } else if (number->kind == BQ_COMPLEX && bq_dtype_family(dtype) != BQ_COMPLEX_FLOATING) {
        bq_raise(scope, BQ_TYPE_ERROR, "cannot convert a complex number to %s",
                 bq_dtype_name(dtype));
    } else if (bq_is_integer(dtype)) {
        const __int128 integer = to_integer(scope, number);
        if (integer < bq_lowest(dtype) || integer > bq_highest(dtype))
            bq_raise(scope, BQ_OVERFLOW_ERROR, "Python integer %s out of bounds for %s",
                     bq_format_integer(scope, integer), bq_dtype_name(dtype));
        cell.I = (int64_t)integer;
    } else {
        bk_chain chain = {0};
        bq_chain_cast(&chain, BK_COMPLEX128, dtype);
        cell.Z = bk_make_Z(bq_real_part(number), imaginary_part(number));
        cell = bk_apply_chain(&chain, cell, cell);
    }
    return cell;
}

bq_number bq_cell_to_number(bk_cell cell, bk_dtype dtype) {
    if (bk_dtype_class(dtype) == BK_CLASS_I)
        return (bq_number){dtype == BK_BOOL ? BQ_BOOL : BQ_INT,
                           .integer = dtype == BK_UINT64 ? (__int128)(uint64_t)cell.I : cell.I};
    bk_chain chain = {0};
    bq_chain_cast(&chain, dtype, BK_COMPLEX128);
    const bk_Z value = bk_apply_chain(&chain, cell, cell).Z;
    return (bq_number){bq_dtype_family(dtype) == BQ_FLOATING ? BQ_FLOAT : BQ_COMPLEX,
                       .re = value.re, .im = value.im};
}
