/* table[ids], the request whose latency matters most. The ids and the output may be in host memory,
 * so a block reads its ids in one coalesced load and then moves its rows as one flat run of the
 * widest vectors that alignment allows. Each id is read once: a client may be changing it.
 *
 * A launch costs more than a small lookup does, so those are held back and share one. So do small
 * copies to the device. */
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/ids.cuh"

namespace {

constexpr int IN_FLIGHT = 4; /* Vectors that a thread loads before it stores any. */
constexpr int MOST_ROWS = IN_FLIGHT * GPU_BLOCK;
constexpr int64_t SMALL_BYTES = 256 << 10;

template <class Vector>
GPU_INLINE void gather_block(const gpu_gather &gather, uint32_t block, int64_t *offsets,
                             gpu_signals *signals) {
    const bk_rows &rows = gather.rows;
    const int64_t first = int64_t(block) * gather.rows_per_block;
    const uint32_t count = lesser<int64_t>(gather.rows_per_block, rows.count - first);
    for (uint32_t i = threadIdx.x; i < count; i += GPU_BLOCK) {
        int64_t id[1] = {};
        if (rows.ids != nullptr) /* A copy is a gather of its one row. */
            read_ids<volatile void>(rows.ids, rows.id_dtype, {first + i}, id);
        bool bad_index = false;
        if (rows.index != nullptr)
            id[0] = bk_find_row(&rows, id[0], &bad_index);
        const int64_t row = bk_bound_row(&rows, id[0], &bad_index);
        if (bad_index)
            signals->bad_index = 1;
        offsets[i] = bk_offset(0, row, rows.row_stride);
    }
    if (blockIdx.x > 0) /* A small lookup is over too soon to need one. */
        pulse_for_block(signals);
    __syncthreads();

    Vector *output = reinterpret_cast<Vector *>(rows.output + first * rows.row_size);
    const uint32_t total = count * uint32_t(gather.vectors.value);
    for (uint32_t start = threadIdx.x; start < total; start += IN_FLIGHT * GPU_BLOCK) {
        Vector loaded[IN_FLIGHT] = {};
        GPU_EACH(u, IN_FLIGHT) {
            const uint32_t i = start + u * GPU_BLOCK;
            const int64_t offset = i < total ? offsets[i / gather.vectors] : BK_MISSING;
            if (offset != BK_MISSING)
                loaded[u] =
                    reinterpret_cast<const Vector *>(rows.table + offset)[i % gather.vectors];
        }
        GPU_EACH(u, IN_FLIGHT) {
            if (start + u * GPU_BLOCK < total)
                output[start + u * GPU_BLOCK] = loaded[u];
        }
    }
}

/* The last block to finish shows the ticket, after all that any block has stored. */
GPU_INLINE void finish(const gpu_ticket &ticket) {
    if (ticket.number == 0)
        return;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    if (gridDim.x > 1) {
        __threadfence();
        if (atomicInc(ticket.blocks_over, gridDim.x - 1) != gridDim.x - 1)
            return;
    }
    __threadfence_system();
    ticket.page->finished = ticket.number;
}

struct Lone {
    gpu_gather gather;
    gpu_ticket ticket;
};

template <class Vector>
GPU_KERNEL(gather_rows, Lone lone) {
    __shared__ int64_t offsets[MOST_ROWS];
    gather_block<Vector>(lone.gather, blockIdx.x, offsets, &lone.ticket.page->signals);
    finish(lone.ticket);
}

GPU_KERNEL(gather_batch, gpu_batch batch) {
    __shared__ int64_t offsets[MOST_ROWS];
    int number = 0;
    while (batch.ends[number] <= blockIdx.x)
        number++;
    const gpu_gather &gather = batch.gathers[number];
    const uint32_t block = blockIdx.x - (number > 0 ? batch.ends[number - 1] : 0);
    gpu_signals *signals = &batch.ticket.page->signals;
    if (gather.size_bits == 4)
        gather_block<uint4>(gather, block, offsets, signals);
    else if (gather.size_bits == 3)
        gather_block<uint2>(gather, block, offsets, signals);
    else if (gather.size_bits == 2)
        gather_block<uint32_t>(gather, block, offsets, signals);
    else if (gather.size_bits == 1)
        gather_block<uint16_t>(gather, block, offsets, signals);
    else
        gather_block<uint8_t>(gather, block, offsets, signals);
    finish(batch.ticket);
}

int64_t count_blocks(const gpu_gather &gather) {
    return bk_divide_up(gather.rows.count, gather.rows_per_block);
}

bk_status launch_alone(bk_device *device, const gpu_gather &gather) {
    static void (*const kernels[])(Lone) = {gather_rows<uint8_t>, gather_rows<uint16_t>,
                                            gather_rows<uint32_t>, gather_rows<uint2>,
                                            gather_rows<uint4>};
    const Lone lone = {gather, device->held.ticket};
    return gpu_launch(device, reinterpret_cast<const void *>(kernels[gather.size_bits]),
                      count_blocks(gather), &lone);
}

bool stores_within(const bk_rows &rows, const void *start, int64_t size) {
    return uintptr_t(rows.output) < uintptr_t(start) + size &&
           uintptr_t(start) < uintptr_t(rows.output) + rows.count * rows.row_size;
}

/* Whether a stores to anything that b uses. */
bool disturbs(const bk_rows &a, const bk_rows &b) {
    const int64_t last = bk_max(b.length - 1, 0) * b.row_stride;
    return stores_within(a, b.output, b.count * b.row_size) ||
           (b.ids != nullptr && stores_within(a, b.ids, b.count * bk_dtype_size(b.id_dtype))) ||
           stores_within(a, b.table + bk_min(last, 0), llabs(last) + b.row_size);
}

} // namespace

bk_status gpu_flush_gathers(bk_device *device, uint32_t ticket) {
    gpu_batch &held = device->held;
    if (held.count == 0)
        return BK_OK;
    held.ticket.number = ticket;
    const bk_status status = held.count == 1
                                 ? launch_alone(device, held.gathers[0])
                                 : gpu_launch(device, reinterpret_cast<const void *>(gather_batch),
                                              held.ends[held.count - 1], &held);
    held.count = 0;
    held.ticket.number = 0;
    return status;
}

bk_status gpu_gather_rows(bk_device *device, const bk_rows *rows) {
    const int size_bits = __builtin_ctzll(uintptr_t(rows->output) | uintptr_t(rows->table) |
                                          rows->row_size | rows->row_stride | sizeof(uint4));
    const int64_t vectors = rows->row_size >> size_bits;
    /* Rows that need several blocks are spread out, as long as every thread has a vector. */
    const int64_t spread = rows->count * vectors <= MOST_ROWS
                               ? rows->count
                               : bk_max(GPU_BLOCK / vectors, rows->count / device->multiprocessors);
    const gpu_gather gather = {*rows, gpu_divisor_of(vectors),
                               int(bk_max(1, bk_min(spread, MOST_ROWS / vectors))), size_bits};

    gpu_batch &held = device->held;
    const bool small =
        rows->count * rows->row_size <= SMALL_BYTES || gpu_may_copy_rows(device, rows);
    bool joins = small && held.count < GPU_MOST_HELD;
    for (int i = 0; joins && i < held.count; i++)
        joins = !disturbs(*rows, held.gathers[i].rows) && !disturbs(held.gathers[i].rows, *rows);
    const bk_status status = joins ? BK_OK : gpu_flush_gathers(device, 0);
    if (status != BK_OK || !small)
        return status != BK_OK ? status : launch_alone(device, gather);
    held.ends[held.count] = (held.count > 0 ? held.ends[held.count - 1] : 0) + count_blocks(gather);
    held.gathers[held.count++] = gather;
    return BK_OK;
}
