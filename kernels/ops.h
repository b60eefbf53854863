/* Dtypes, and the operations on single values.
 *
 * A value in flight belongs to one of five classes, whatever its dtype in memory. Narrow types are
 * computed in their class and then wrapped or rounded by an op of their own, as NumPy does for
 * float16. The table below is the only definition of each op: both back ends and the generated
 * device code expand it, with the helpers in scalar.h. No op traps or is undefined on any input. */
#ifndef BULKHEAD_KERNELS_OPS_H
#define BULKHEAD_KERNELS_OPS_H

#ifndef __CUDACC_RTC__
#include <stdint.h>
#endif

#if defined(__CUDACC_RTC__)
#define BK_INLINE static __device__ __forceinline__
#define BK_OUT_OF_LINE static __device__ __noinline__
#elif defined(__CUDACC__)
#define BK_INLINE static __host__ __device__ __forceinline__
#define BK_OUT_OF_LINE inline __host__ __device__ __noinline__
#else
#define BK_INLINE static inline
#define BK_OUT_OF_LINE static inline
#endif

typedef int64_t bk_I; /* Every integer, extended to 64 bits; bool as 0 or 1. */
typedef float bk_F;   /* float32 and every narrower float */
typedef double bk_D;
typedef struct {
    float re, im;
} bk_C;
typedef struct {
    double re, im;
} bk_Z;

typedef enum { BK_CLASS_I, BK_CLASS_F, BK_CLASS_D, BK_CLASS_C, BK_CLASS_Z } bk_class;

typedef union {
    bk_Z Z; /* The widest comes first, so that {0} clears it all. */
    bk_C C;
    bk_D D;
    bk_F F;
    bk_I I;
} bk_cell;

/* X(NAME, NumPy's name, type in memory, class). The order is that of the protocol, from 0. */
#define BK_DTYPES(X)                                                                               \
    X(BOOL, "bool", uint8_t, I)                                                                    \
    X(INT8, "int8", int8_t, I)                                                                     \
    X(INT16, "int16", int16_t, I)                                                                  \
    X(INT32, "int32", int32_t, I)                                                                  \
    X(INT64, "int64", int64_t, I)                                                                  \
    X(UINT8, "uint8", uint8_t, I)                                                                  \
    X(UINT16, "uint16", uint16_t, I)                                                               \
    X(UINT32, "uint32", uint32_t, I)                                                               \
    X(UINT64, "uint64", uint64_t, I)                                                               \
    X(FLOAT16, "float16", uint16_t, F)                                                             \
    X(FLOAT32, "float32", float, F)                                                                \
    X(FLOAT64, "float64", double, D)                                                               \
    X(COMPLEX64, "complex64", bk_C, C)                                                             \
    X(COMPLEX128, "complex128", bk_Z, Z)                                                           \
    X(BFLOAT16, "bfloat16", uint16_t, F)                                                           \
    X(FLOAT8_E4M3FN, "float8_e4m3fn", uint8_t, F)                                                  \
    X(FLOAT8_E5M2, "float8_e5m2", uint8_t, F)

#define BK_ENUMERATE(name, ...) BK_##name,
typedef enum { BK_DTYPES(BK_ENUMERATE) BK_DTYPE_COUNT } bk_dtype;

#define BK_SIZE_CASE(name, text, type, cls) dtype == BK_##name ? (int)sizeof(type):
BK_INLINE int bk_dtype_size(bk_dtype dtype) {
    return BK_DTYPES(BK_SIZE_CASE) 0;
}

#define BK_CLASS_CASE(name, text, type, cls) dtype == BK_##name ? BK_CLASS_##cls:
BK_INLINE bk_class bk_dtype_class(bk_dtype dtype) {
    return BK_DTYPES(BK_CLASS_CASE) BK_CLASS_I;
}

#define BK_PI 3.14159265358979323846

/* clang-format off */
#define BK_ORDER_OPS(X, T)                                                                         \
    X(LT_##T, I, T, a < b)                                                                         \
    X(LE_##T, I, T, a <= b)                                                                        \
    X(EQ_##T, I, T, a == b)                                                                        \
    X(NE_##T, I, T, a != b)

#define BK_FLOAT_OPS(X, T, f)                                                                      \
    BK_ORDER_OPS(X, T)                                                                             \
    X(ADD_##T, T, T, a + b)                                                                        \
    X(SUB_##T, T, T, a - b)                                                                        \
    X(MUL_##T, T, T, a * b)                                                                        \
    X(DIV_##T, T, T, a / b)                                                                        \
    X(MIN_##T, T, T, a < b || a != a ? a : b)                                                      \
    X(MAX_##T, T, T, a > b || a != a ? a : b)                                                      \
    X(NEG_##T, T, T, -a)                                                                           \
    X(ABS_##T, T, T, fabs##f(a))                                                                   \
    X(FMIN_##T, T, T, a < b || b != b ? a : b)                                                     \
    X(FMAX_##T, T, T, a > b || b != b ? a : b)                                                     \
    X(SQRT_##T, T, T, sqrt##f(a))                                                                  \
    X(RECIPROCAL_##T, T, T, 1 / a)                                                                 \
    X(SIGN_##T, T, T, a != a ? a : (bk_##T)((a > 0) - (a < 0)))                                    \
    X(COPYSIGN_##T, T, T, copysign##f(a, b))                                                       \
    X(RADIANS_##T, T, T, a * ((bk_##T)BK_PI / 180))                                                \
    X(DEGREES_##T, T, T, a * (180 / (bk_##T)BK_PI))                                                \
    X(RINT_##T, T, T, rint##f(a))                                                                  \
    X(TRUNC_##T, T, T, trunc##f(a))                                                                \
    X(FLOOR_##T, T, T, floor##f(a))                                                                \
    X(CEIL_##T, T, T, ceil##f(a))                                                                  \
    X(ISNAN_##T, I, T, a != a)                                                                     \
    X(ISFINITE_##T, I, T, a - a == 0)                                                              \
    X(ISINF_##T, I, T, a == a && a - a != 0)                                                       \
    X(SIGNBIT_##T, I, T, copysign##f((bk_##T)1, a) < 0)                                            \
    X(TRUTH_##T, I, T, a != 0)                                                                     \
    X(I_TO_##T, T, I, (bk_##T)a)                                                                   \
    X(U_TO_##T, T, I, (bk_##T)(uint64_t)a)

#define BK_FLOAT_LIBRARY_OPS(X, T, f)                                                              \
    X(FLOORDIV_##T, T, T, bk_floordiv##f(a, b))                                                    \
    X(MOD_##T, T, T, bk_mod##f(a, b))                                                              \
    X(FMOD_##T, T, T, fmod##f(a, b))                                                               \
    X(POW_##T, T, T, b == 2 ? a * a : pow##f(a, b))                                                \
    /* With a scalar exponent NumPy takes the square root, which differs at -0 and -inf. */        \
    X(POWSCALAR_##T, T, T, b == 2 ? a * a : b + b == 1 ? sqrt##f(a) : pow##f(a, b))                \
    X(EXP_##T, T, T, exp##f(a))                                                                    \
    X(EXP2_##T, T, T, exp2##f(a))                                                                  \
    X(EXPM1_##T, T, T, expm1##f(a))                                                                \
    X(LOG_##T, T, T, log##f(a))                                                                    \
    X(LOG2_##T, T, T, log2##f(a))                                                                  \
    X(LOG10_##T, T, T, log10##f(a))                                                                \
    X(LOG1P_##T, T, T, log1p##f(a))                                                                \
    X(CBRT_##T, T, T, cbrt##f(a))                                                                  \
    X(SIN_##T, T, T, sin##f(a))                                                                    \
    X(COS_##T, T, T, cos##f(a))                                                                    \
    X(TAN_##T, T, T, tan##f(a))                                                                    \
    X(ASIN_##T, T, T, asin##f(a))                                                                  \
    X(ACOS_##T, T, T, acos##f(a))                                                                  \
    X(ATAN_##T, T, T, atan##f(a))                                                                  \
    X(SINH_##T, T, T, sinh##f(a))                                                                  \
    X(COSH_##T, T, T, cosh##f(a))                                                                  \
    X(TANH_##T, T, T, tanh##f(a))                                                                  \
    X(ASINH_##T, T, T, asinh##f(a))                                                                \
    X(ACOSH_##T, T, T, acosh##f(a))                                                                \
    X(ATANH_##T, T, T, atanh##f(a))                                                                \
    X(ATAN2_##T, T, T, atan2##f(a, b))                                                             \
    X(HYPOT_##T, T, T, hypot##f(a, b))                                                             \
    X(NEXTAFTER_##T, T, T, nextafter##f(a, b))                                                     \
    X(LOGADDEXP_##T, T, T, bk_logaddexp##f(a, b))

#define BK_COMPLEX_OPS(X, T, R)                                                                    \
    X(ADD_##T, T, T, bk_make_##T(a.re + b.re, a.im + b.im))                                        \
    X(SUB_##T, T, T, bk_make_##T(a.re - b.re, a.im - b.im))                                        \
    X(MUL_##T, T, T, bk_make_##T(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re))            \
    X(NEG_##T, T, T, bk_make_##T(-a.re, -a.im))                                                    \
    X(CONJ_##T, T, T, bk_make_##T(a.re, -a.im))                                                    \
    X(IMAG_##T, R, T, a.im)                                                                        \
    X(EQ_##T, I, T, a.re == b.re && a.im == b.im)                                                  \
    X(NE_##T, I, T, a.re != b.re || a.im != b.im)                                                  \
    X(ISNAN_##T, I, T, a.re != a.re || a.im != a.im)                                               \
    X(ISINF_##T, I, T, bk_op_ISINF_##R(a.re, 0) || bk_op_ISINF_##R(a.im, 0))                       \
    X(ISFINITE_##T, I, T, a.re - a.re == a.im - a.im)                                              \
    X(TRUTH_##T, I, T, a.re != 0 || a.im != 0)                                                     \
    X(T##_TO_##R, R, T, a.re)                                                                      \
    X(R##_TO_##T, T, R, bk_make_##T(a, 0))

/* X(NAME, class of the result, class of a and b, expression). U is class I read as unsigned. */
#define BK_OPS(X) BK_PLAIN_OPS(X) BK_LIBRARY_OPS(X)

/* Those that take a few instructions. */
#define BK_PLAIN_OPS(X)                                                                            \
    X(SAME, I, I, a) /* First, so that zero means no op. */                                        \
    BK_ORDER_OPS(X, I)                                                                             \
    X(LT_U, I, I, (uint64_t)a < (uint64_t)b)                                                       \
    X(LE_U, I, I, (uint64_t)a <= (uint64_t)b)                                                      \
    X(ADD_I, I, I, (bk_I)((uint64_t)a + (uint64_t)b))                                              \
    X(SUB_I, I, I, (bk_I)((uint64_t)a - (uint64_t)b))                                              \
    X(MUL_I, I, I, (bk_I)((uint64_t)a * (uint64_t)b))                                              \
    X(FLOORDIV_I, I, I, bk_floordiv_int(a, b))                                                     \
    X(FLOORDIV_U, I, I, b == 0 ? 0 : (bk_I)((uint64_t)a / (uint64_t)b))                            \
    X(MOD_I, I, I, bk_mod_int(a, b))                                                               \
    X(MOD_U, I, I, b == 0 ? 0 : (bk_I)((uint64_t)a % (uint64_t)b))                                 \
    X(FMOD_I, I, I, b == 0 || b == -1 ? 0 : a % b)                                                 \
    X(RECIPROCAL_I, I, I, a == 1 || a == -1 ? a : 0)                                               \
    X(RECIPROCAL_U, I, I, a == 1)                                                                  \
    X(SIGN_I, I, I, (a > 0) - (a < 0))                                                             \
    X(BITCOUNT_U, I, I, bk_count_bits((uint64_t)a))                                                \
    X(BITCOUNT_I, I, I, bk_count_bits(a < 0 ? 0 - (uint64_t)a : (uint64_t)a))                      \
    X(POW_I, I, I, bk_pow_int(a, b))                                                               \
    X(MIN_I, I, I, a < b ? a : b)                                                                  \
    X(MAX_I, I, I, a > b ? a : b)                                                                  \
    X(MIN_U, I, I, (uint64_t)a < (uint64_t)b ? a : b)                                              \
    X(MAX_U, I, I, (uint64_t)a > (uint64_t)b ? a : b)                                              \
    X(AND_I, I, I, a & b)                                                                          \
    X(OR_I, I, I, a | b)                                                                           \
    X(XOR_I, I, I, a ^ b)                                                                          \
    X(SHL_I, I, I, (uint64_t)b < 64 ? (bk_I)((uint64_t)a << b) : 0)                                \
    X(SHR_I, I, I, a >> ((uint64_t)b < 64 ? b : 63))                                               \
    X(SHR_U, I, I, (uint64_t)b < 64 ? (bk_I)((uint64_t)a >> b) : 0)                                \
    /* Of such words, the least has the largest a, and then the least b. Each has 32 bits. */      \
    X(PLACED_I, I, I, (bk_I)((uint64_t)~a << 32 | (uint32_t)b))                                    \
    X(NEG_I, I, I, (bk_I)(0 - (uint64_t)a))                                                        \
    X(ABS_I, I, I, a < 0 ? (bk_I)(0 - (uint64_t)a) : a)                                            \
    X(INVERT_I, I, I, ~a)                                                                          \
    X(NOT_I, I, I, a == 0)                                                                         \
    X(TRUTH_I, I, I, a != 0)                                                                       \
    X(WRAP_INT8, I, I, (int8_t)a)                                                                  \
    X(WRAP_INT16, I, I, (int16_t)a)                                                                \
    X(WRAP_INT32, I, I, (int32_t)a)                                                                \
    X(WRAP_UINT8, I, I, (uint8_t)a)                                                                \
    X(WRAP_UINT16, I, I, (uint16_t)a)                                                              \
    X(WRAP_UINT32, I, I, (uint32_t)a)                                                              \
    BK_FLOAT_OPS(X, F, f)                                                                          \
    BK_FLOAT_OPS(X, D, )                                                                           \
    /* The order of sorted keys, where NaN is last. */                                             \
    X(BEFORE_D, I, D, a < b || (b != b && a == a))                                                 \
    X(NOTAFTER_D, I, D, a <= b || b != b)                                                          \
    X(RANK_F, I, F, bk_rank_float(a))                                                              \
    X(RANK_D, I, D, bk_rank_double(a))                                                             \
    X(F_TO_D, D, F, (double)a)                                                                     \
    X(D_TO_F, F, D, (float)a)                                                                      \
    X(F_TO_FLOAT16, F, F, bk_from_float16(bk_to_float16(a)))                                       \
    X(D_TO_FLOAT16, F, D, bk_from_float16(bk_to_float16(bk_round_to_odd(a))))                      \
    X(F_TO_BFLOAT16, F, F, bk_from_bfloat16(bk_to_bfloat16(a)))                                    \
    X(F_TO_FLOAT8_E4M3FN, F, F, bk_from_e4m3fn(bk_to_e4m3fn(a)))                                   \
    X(F_TO_FLOAT8_E5M2, F, F, bk_from_e5m2(bk_to_e5m2(a)))                                         \
    X(D_TO_ODD_F, F, D, bk_round_to_odd(a))                                                        \
    X(NEXTAFTER_FLOAT16, F, F,                                                                     \
      bk_from_float16(bk_next_half(a, b, bk_to_float16(a), bk_to_float16(b))))                     \
    X(NEXTAFTER_BFLOAT16, F, F,                                                                    \
      bk_from_bfloat16(bk_next_half(a, b, bk_to_bfloat16(a), bk_to_bfloat16(b))))                  \
    X(D_TO_INT8, I, D, bk_saturate(a, -128, 127))                                                  \
    X(D_TO_INT16, I, D, bk_saturate(a, -32768, 32767))                                             \
    X(D_TO_INT32, I, D, bk_saturate(a, -2147483648LL, 2147483647))                                 \
    X(D_TO_INT64, I, D, bk_saturate(a, -0x7fffffffffffffffLL - 1, 0x7fffffffffffffffLL))           \
    X(D_TO_UINT8, I, D, bk_saturate(a, 0, 255))                                                    \
    X(D_TO_UINT16, I, D, bk_saturate(a, 0, 65535))                                                 \
    X(D_TO_UINT32, I, D, bk_saturate(a, 0, 4294967295LL))                                          \
    X(D_TO_UINT64, I, D, a >= 18446744073709551616.0 ? -1 : a > 0 ? (bk_I)(uint64_t)a : 0)         \
    BK_COMPLEX_OPS(X, C, F)                                                                        \
    BK_COMPLEX_OPS(X, Z, D)                                                                        \
    X(PAIR_D, Z, D, bk_make_Z(a, b))                                                               \
    X(C_TO_Z, Z, C, bk_make_Z(a.re, a.im))                                                         \
    X(Z_TO_C, C, Z, bk_make_C((float)a.re, (float)a.im))

/* Those that call the mathematical library. They are long, and no loop of them vectorises. */
#define BK_LIBRARY_OPS(X)                                                                          \
    BK_FLOAT_LIBRARY_OPS(X, F, f)                                                                  \
    BK_FLOAT_LIBRARY_OPS(X, D, )                                                                   \
    X(ABS_C, F, C, hypotf(a.re, a.im))                                                             \
    X(ABS_Z, D, Z, hypot(a.re, a.im))
/* clang-format on */

typedef enum { BK_OPS(BK_ENUMERATE) BK_OP_COUNT } bk_op; /* Steps keep one in 8 bits. */

enum { BK_MAX_CHAIN = 6 };

/* x = ops[0](x, y), then x = ops[1](x, y), and so on. */
typedef struct {
    int count;
    uint8_t ops[BK_MAX_CHAIN];
} bk_chain;

#endif
