/* Products. A team of lanes sums a few rows with a few queries. The teams of a warp take different
 * rows, and the warps of a block different queries while there are any, so that each load is
 * shared through the first cache. */
#include <utility>

#include "kernels/cuda/row_sums.cuh"
#include "kernels/cuda/search.h"

namespace {

constexpr int ROWS = 4, WARP_ROWS = 32 / TEAM * ROWS;

struct Multiplication {
    gpu_signals *signals;
    bk_product task;
    gpu_divisor query_tiles, row_tiles;
    bool table_aligned, queries_aligned;
};

template <int N>
GPU_INLINE Rows<N> rows_from(const bk_matrix &matrix, bool aligned, int64_t first, int64_t moved) {
    Rows<N> rows = {{}, matrix.dtype, aligned};
    GPU_EACH(i, N) {
        if (first + i < matrix.rows && matrix.data != nullptr)
            rows.starts[i] = bk_row_at(&matrix, matrix.dtype, first + i, moved);
    }
    return rows;
}

GPU_INLINE void store(const bk_operand &output, int64_t at, float sum) {
    if (output.dtype == BK_FLOAT32)
        static_cast<float *>(output.data)[at] = sum;
    else
        static_cast<uint16_t *>(output.data)[at] =
            output.dtype == BK_FLOAT16 ? bk_to_float16(sum) : bk_to_bfloat16(sum);
}

GPU_INLINE void store(const bk_operand &output, int64_t at, double sum) {
    static_cast<double *>(output.data)[at] = sum;
}

template <class Real, int QUERIES>
GPU_KERNEL(multiply, Multiplication work) {
    const bk_product &task = work.task;
    pulse_for_block(work.signals);
    const uint64_t warp = thread_number() / 32, tile = warp / work.query_tiles;
    const int64_t pair = tile / work.row_tiles, query = warp % work.query_tiles * QUERIES;
    const int64_t row = tile % work.row_tiles * WARP_ROWS + threadIdx.x % 32 / TEAM * ROWS;
    if (pair >= task.pairs)
        return;
    RowSums<Real, ROWS, QUERIES> sums;
    sums.template add<1>(
        task.sum.term, int(task.sum.width),
        rows_from<ROWS>(task.table, work.table_aligned, row, pair * task.table_step),
        rows_from<QUERIES>(task.queries, work.queries_aligned, query, pair * task.queries_step));
    const int64_t *stride = task.output.stride;
    const int member = threadIdx.x % TEAM;
    GPU_EACH(q, QUERIES) {
        Real sum = 0;
        GPU_EACH(r, ROWS) sum = member == r ? sums.sums[q][r] : sum;
        if (member < ROWS && row + member < task.table.rows && query + q < task.queries.rows)
            store(task.output,
                  pair * stride[0] + (query + q) * stride[1] + (row + member) * stride[2], sum);
    }
}

/* A block takes a square of products. Each of its threads loads one row of a side, and sums a patch
 * of EACH_ROW rows, ACROSS apart, by EACH_QUERY queries, DOWN apart. */
constexpr int SIDE = 64, SQUARE_BLOCK = 2 * SIDE, EACH_ROW = 8, EACH_QUERY = 4;
constexpr int ACROSS = SIDE / EACH_ROW, DOWN = SIDE / EACH_QUERY;
constexpr int DEPTH = 2 * RUN; /* Columns that a block holds at a time. */
using Four = Vector<float, 4>;

struct alignas(16) Patch {
    float sums[EACH_QUERY][EACH_ROW];

    GPU_INLINE void add(const Patch &other) {
        GPU_EACH(q, EACH_QUERY) GPU_EACH(r, EACH_ROW) sums[q][r] += other.sums[q][r];
    }
};

/* Which of a side's rows is held at a place, so that a patch's rows lie in fours. */
GPU_INLINE int row_held_at(int place, int apart) {
    return (place / (4 * apart) * 4 + place % 4) * apart + place / 4 % apart;
}

/* What one lane of a team would add up. Two buffers take turns, which spares a barrier. */
GPU_INLINE Patch sum_as_lane(const Rows<1> &loaded, int width, int lane, int &buffer) {
    __shared__ Four held[2][DEPTH][SQUARE_BLOCK / 4];
    Patch patch = {};
#pragma unroll 1
    for (int at = lane * RUN; at - lane * RUN < width; at += 2 * GPU_STRETCH, buffer ^= 1) {
        float runs[2][RUN];
        load_runs(Rows<2>{{loaded.starts[0], loaded.starts[0]}, loaded.dtype, loaded.aligned}, at,
                  width, runs, GPU_STRETCH);
        GPU_EACH(i, DEPTH)
        reinterpret_cast<float *>(held[buffer][i])[threadIdx.x] = runs[i / RUN][i % RUN];
        __syncthreads();
        GPU_EACH(i, DEPTH) {
            const Four *column = held[buffer][i];
            const Four e[2] = {column[threadIdx.x % ACROSS], column[ACROSS + threadIdx.x % ACROSS]};
            const Four v = column[SIDE / 4 + threadIdx.x / ACROSS];
            GPU_EACH(q, EACH_QUERY) GPU_EACH(r, EACH_ROW) {
                patch.sums[q][r] =
                    add_term<BK_TIMES>(patch.sums[q][r], e[r / 4].lanes[r % 4], v.lanes[q]);
            }
        }
    }
    return patch;
}

/* A thread does the work of a whole team's lanes in turn. It takes them in the order 0, 4, 2, 6, 1,
 * 5, 3, 7, and so can add their totals by halves as it goes. The totals that wait longest have no
 * constant index, which keeps them out of registers and leaves room for more blocks. */
GPU_INLINE Patch sum_as_team(const Rows<1> &loaded, int width) {
    Patch total, previous, waiting[2];
#pragma unroll 1
    for (int turn = 0, buffer = 0; turn < TEAM; turn++) {
        total = sum_as_lane(loaded, width, __brev(turn) >> 29, buffer);
        if (turn % 2 == 0) {
            previous = total;
            continue;
        }
        total.add(previous);
        int level = 0;
#pragma unroll 1
        for (; turn >> (level + 1) & 1; level++)
            total.add(waiting[level]);
        if (level < 2)
            waiting[level] = total;
    }
    return total;
}

/* For many rows on both sides. */
__global__ void __launch_bounds__(SQUARE_BLOCK, 4)
    multiply_squares(const __grid_constant__ Multiplication work) {
    const bk_product &task = work.task;
    pulse_for_block(work.signals);
    const uint64_t block = blockIdx.x, tile = block / work.query_tiles;
    const int64_t pair = tile / work.row_tiles, query = block % work.query_tiles * SIDE;
    const int64_t row = tile % work.row_tiles * SIDE;
    const Rows<1> loaded =
        threadIdx.x < SIDE
            ? rows_from<1>(task.table, work.table_aligned, row + row_held_at(threadIdx.x, ACROSS),
                           pair * task.table_step)
            : rows_from<1>(task.queries, work.queries_aligned,
                           query + row_held_at(threadIdx.x - SIDE, DOWN), pair * task.queries_step);
    const Patch total = sum_as_team(loaded, int(task.sum.width));

    const int64_t *stride = task.output.stride;
    const int64_t across = row + threadIdx.x % ACROSS, down = query + threadIdx.x / ACROSS;
    const int64_t corner = pair * stride[0] + down * stride[1] + across * stride[2];
    const int rows = int(lesser<int64_t>(SIDE, task.table.rows - across));
    const int queries = int(lesser<int64_t>(SIDE, task.queries.rows - down));
    const auto store_as = [&](bk_dtype dtype) {
        GPU_EACH(q, EACH_QUERY) GPU_EACH(r, EACH_ROW) {
            if (r * ACROSS < rows && q * DOWN < queries)
                store({task.output.data, dtype},
                      corner + q * DOWN * stride[1] + r * ACROSS * stride[2],
                      total.sums[q][r] + 0.0f);
        }
    };
    if (task.output.dtype == BK_FLOAT32) /* Asked once, and not for each element. */
        store_as(BK_FLOAT32);
    else
        store_as(task.output.dtype);
}

Multiplication describe(bk_device *device, const bk_product &task, int queries, int rows) {
    return {&device->page->signals,
            task,
            gpu_divisor_of(bk_divide_up(task.queries.rows, queries)),
            gpu_divisor_of(bk_divide_up(task.table.rows, rows)),
            gpu_rows_are_aligned(&task.table, task.sum.width, task.table_step),
            gpu_rows_are_aligned(&task.queries, task.sum.width, task.queries_step)};
}

int64_t count_tiles(const Multiplication &work) {
    return work.task.pairs * int64_t(work.row_tiles.value * work.query_tiles.value);
}

bk_status launch_squares(bk_device *device, bk_product task) {
    /* Neighbouring threads take neighbouring rows, so those should be neighbours in the output. */
    if (task.output.stride[1] < task.output.stride[2]) {
        std::swap(task.table, task.queries);
        std::swap(task.table_step, task.queries_step);
        std::swap(task.output.stride[1], task.output.stride[2]);
    }
    const Multiplication work = describe(device, task, SIDE, SIDE);
    return gpu_launch_blocks(device, reinterpret_cast<const void *>(multiply_squares),
                             count_tiles(work), SQUARE_BLOCK, &work);
}

} // namespace

bool gpu_rows_are_aligned(const bk_matrix *matrix, int64_t width, int64_t step) {
    const int64_t size = bk_dtype_size(matrix->dtype);
    return width % RUN == 0 &&
           (uintptr_t(matrix->data) | (width | matrix->stride | step) * size) % 16 == 0;
}

bk_status gpu_product(bk_device *device, const bk_product *task) {
    const bool single = task->sum.carried == BK_FLOAT32;
    if (single && task->sum.term == BK_TIMES && task->queries.rows >= SIDE / 4)
        return launch_squares(device, *task);
    const int queries = task->queries.rows == 1 ? 1 : 4;
    const Multiplication work = describe(device, *task, queries, WARP_ROWS);
    const auto kernel = queries == 1 ? (single ? multiply<float, 1> : multiply<double, 1>)
                                     : (single ? multiply<float, 4> : multiply<double, 4>);
    return gpu_launch(device, reinterpret_cast<const void *>(kernel),
                      bk_divide_up(count_tiles(work), GPU_BLOCK / 32), &work);
}
