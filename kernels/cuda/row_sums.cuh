/* The one order in which a GPU adds a row sum. Eight neighbouring lanes share a row. Of each
 * stretch of 64 columns a lane takes eight, and adds their terms in order to its own total. The
 * lanes' totals are then added by halves. */
#ifndef BULKHEAD_KERNELS_CUDA_ROW_SUMS_CUH
#define BULKHEAD_KERNELS_CUDA_ROW_SUMS_CUH

#ifndef __CUDACC_RTC__
#include "kernels/cuda/search_job.h"
#include "kernels/cuda/skeletons.cuh"
#endif

constexpr int TEAM = 8, RUN = GPU_STRETCH / TEAM; /* Lanes to a row, and columns to a lane. */

/* Rows of one matrix. Where its members are constants, the branches on them fold away. */
template <int N>
struct Rows {
    const void *starts[N]; /* NULL stands for zeros. */
    bk_dtype dtype;
    bool aligned;
};

template <class T>
GPU_INLINE Vector<T, RUN> load_run(const void *row, int column, int width, bool aligned) {
    union {
        Vector<T, RUN> run;
        uint4 wide[(sizeof(T) + 1) / 2];
        uint2 narrow;
    } loaded;
    GPU_EACH(i, int(sizeof(T) + 1) / 2) loaded.wide[i] = make_uint4(0, 0, 0, 0);
    const T *from = static_cast<const T *>(row) + column;
    if (!aligned) {
        GPU_EACH(i, RUN) if (row != nullptr && column + i < width) loaded.run.lanes[i] = from[i];
    } else if (row != nullptr && column < width) {
        if (sizeof(T) == 1)
            loaded.narrow = __ldg(reinterpret_cast<const uint2 *>(from));
        GPU_EACH(i, int(sizeof(T)) / 2)
        loaded.wide[i] = __ldg(reinterpret_cast<const uint4 *>(from) + i);
    }
    return loaded.run;
}

/* Bytes are decoded to 64 bits, from which a conversion is slow. */
GPU_INLINE float as_real(int64_t byte) {
    return float(int(byte));
}

template <class Real>
GPU_INLINE Real as_real(Real value) {
    return value;
}

/* Every load is started before any is converted. Each row's column is `step` past the last's. */
template <class Real, int N>
GPU_INLINE void load_runs(const Rows<N> &rows, int column, int width, Real (&out)[N][RUN],
                          int step = 0) {
    switch (rows.dtype) {
#define GPU_LOAD_RUNS(name, type)                                                                  \
    case BK_##name: {                                                                              \
        Vector<type, RUN> runs[N];                                                                 \
        GPU_EACH(r, N)                                                                             \
        runs[r] = load_run<type>(rows.starts[r], column + r * step, width, rows.aligned);          \
        GPU_EACH(r, N) GPU_EACH(i, RUN) out[r][i] = as_real(bk_decode_##name(runs[r].lanes[i]));   \
        break;                                                                                     \
    }
        BK_ROW_DTYPES(GPU_LOAD_RUNS)
#undef GPU_LOAD_RUNS
    default:
        __builtin_unreachable();
    }
}

template <bk_term TERM, class Real>
GPU_INLINE Real add_term(Real total, Real e, Real q) {
    if (TERM == BK_TIMES)
        return fma(e, q, total);
    if (TERM == BK_SQUARE)
        return fma(e, e, total);
    return TERM == BK_SQUARED_DIFFERENCE ? fma(e - q, e - q, total) : total + fabs(e - q);
}

template <class Real, int R, int Q>
struct RowSums {
    Real sums[Q][R] = {}, squares[R] = {};

    template <bk_term TERM>
    GPU_INLINE void add_runs(const Real (&e)[R][RUN], const Real (&q)[Q][RUN]) {
        GPU_EACH(i, RUN) GPU_EACH(j, Q) GPU_EACH(r, R) {
            sums[j][r] = add_term<TERM>(sums[j][r], e[r][i], q[j][i]);
        }
    }

    GPU_INLINE void add_stretch(bk_term term, int width, int column, const Rows<R> &rows,
                                const Rows<Q> &queries) {
        Real e[R][RUN], q[Q][RUN];
        load_runs(rows, column, width, e);
        load_runs(queries, column, width, q);
        GPU_EACH(i, RUN) GPU_EACH(r, R) {
            squares[r] = add_term<BK_SQUARE>(squares[r], e[r][i], e[r][i]);
        }
        if (term == BK_TIMES)
            add_runs<BK_TIMES>(e, q);
        else if (term == BK_SQUARED_DIFFERENCE)
            add_runs<BK_SQUARED_DIFFERENCE>(e, q);
        else if (term == BK_ABSOLUTE_DIFFERENCE)
            add_runs<BK_ABSOLUTE_DIFFERENCE>(e, q);
        else
            add_runs<BK_SQUARE>(e, q);
    }

    /* The whole warp calls this, and each lane ends with its team's sums. */
    template <int STRETCHES>
    GPU_INLINE void add(bk_term term, int width, const Rows<R> &rows, const Rows<Q> &queries) {
#pragma unroll 1
        for (int at = 0; at < width; at += STRETCHES * GPU_STRETCH)
            GPU_EACH(i, STRETCHES) {
                add_stretch(term, width, at + i * GPU_STRETCH + threadIdx.x % TEAM * RUN, rows,
                            queries);
            }
        GPU_EACH(r, R) {
            GPU_EACH(j, Q) sums[j][r] = add_lanes(sums[j][r]);
            squares[r] = add_lanes(squares[r]);
        }
    }

    /* Adding zero makes a total that underflowed to -0 the same however much padding followed. */
    static GPU_INLINE Real add_lanes(Real total) {
        GPU_EACH(i, 3) total += __shfl_xor_sync(WHOLE_WARP, total, TEAM / 2 >> i);
        return total + Real(0);
    }
};

#endif
