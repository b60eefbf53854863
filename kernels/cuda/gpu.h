/* What the files of the CUDA back end share. All work goes to one stream. */
#ifndef BULKHEAD_KERNELS_CUDA_GPU_H
#define BULKHEAD_KERNELS_CUDA_GPU_H

#include <cuda_runtime_api.h>

#include "kernels/cuda/launch.h"
#include "kernels/rows.h"
#include "kernels/support.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Threads that fill a large card. It is a constant so that every card folds in one order. */
enum { GPU_FULL = 1 << 18 };

typedef struct gpu_tiers gpu_tiers;

/* Of lookups that go by copies: their rows, their keys, and the slots that are fetched for a key.
 */
enum { GPU_MOST_COPIES = 8192, GPU_MOST_PROBES = 2048, GPU_WINDOW = 16 };

/* Pinned, and at the same address for kernels. */
typedef struct {
    gpu_signals signals;
    volatile uint32_t finished; /* The ticket of the latest gathers that had one. */
    uint32_t disordered;        /* What a scatter found of its keys. */
    int64_t probe[BK_PROBE_POINTS];
    bk_slot windows[GPU_MOST_PROBES][GPU_WINDOW];
} gpu_page;

typedef struct {
    bk_rows rows;
    gpu_divisor vectors;           /* In a row. */
    int rows_per_block, size_bits; /* A vector is 2^size_bits bytes. */
} gpu_gather;

/* Has a kernel say that it is over, which the host learns sooner than from the stream. */
typedef struct {
    gpu_page *page;
    uint32_t *blocks_over; /* On the device, and 0 between kernels. */
    uint32_t number;       /* 0 if nobody is waiting. */
} gpu_ticket;

/* Small gathers that have not been launched. None stores to memory that another uses. */
enum { GPU_MOST_HELD = 32 };
typedef struct {
    gpu_ticket ticket;
    int count;
    uint32_t ends[GPU_MOST_HELD]; /* The block after each one's last. */
    gpu_gather gathers[GPU_MOST_HELD];
} gpu_batch;

typedef struct gpu_copies gpu_copies;

/* What lookups have shown of other processes' work on the card, in nanoseconds. */
typedef struct {
    int64_t waits[2]; /* Of the last two kernels, the latest first. */
    int64_t lost;     /* By copying rows since then, if the card has been free. */
} gpu_contention;

struct bk_device {
    bk_counters *counters;
    int ordinal, multiprocessors;
    int architecture, shared_size; /* 90 for sm_90, and a multiprocessor's shared memory. */
    int64_t granularity;
    cudaStream_t stream;
    gpu_page *page;
    bk_pool pool;
    gpu_tiers *tiers;
    bool urgent;
    uint32_t last_pulse, last_ticket;
    bk_status unreported; /* A failure to launch what was held, kept for bk_wait. */
    bool has_started;     /* Work other than what is held, since the last wait. */
    gpu_contention contention;
    gpu_copies *copies;
    gpu_batch held;
};

/* The status that a CUDA call's result amounts to. A driver's CUresult has the same numbers. */
bk_status gpu_check(bk_device *device, int result, const char *action);
/* Launches what is held and waits for the stream, keeping progress moving. */
bk_status gpu_drain(bk_device *device);
/* Starts a kernel of one parameter, in blocks of GPU_BLOCK threads. No blocks is no launch. */
bk_status gpu_launch(bk_device *device, const void *kernel, int64_t blocks, const void *parameter);
bk_status gpu_launch_blocks(bk_device *device, const void *kernel, int64_t blocks, int threads,
                            const void *parameter);
bk_status gpu_launch_shaped(bk_device *device, const void *kernel, bk_shape shape,
                            const void *parameter);

/* Finds the driver's functions, and sets the granularity and the pool. */
bk_status gpu_open_memory(bk_device *device);
bool gpu_match_small_copy(const bk_copy *copy, bk_rows *rows); /* As a gather with no ids. */
bk_status gpu_copy(bk_device *device, const bk_copy *copy);

bk_status gpu_map(bk_device *device, const bk_map *map);
bk_status gpu_reduce(bk_device *device, const bk_reduce *reduce);
bk_status gpu_product(bk_device *device, const struct bk_product *task);
bk_status gpu_search(bk_device *device, const struct bk_search *task);
bk_status gpu_pack(bk_device *device, const bk_pack *pack);
bk_status gpu_unpack(bk_device *device, const bk_unpack *unpack);
bk_status gpu_scatter(bk_device *device, const bk_scatter *scatter);
bk_status gpu_gather_rows(bk_device *device, const bk_rows *rows); /* May hold it back. */
bk_status gpu_flush_gathers(bk_device *device, uint32_t ticket);

/* Does the held gathers by copies and waits, or returns false and leaves them. The stream is idle.
 */
bool gpu_copy_held_rows(bk_device *device, bk_status *status);
bool gpu_may_copy_rows(const bk_device *device, const bk_rows *lookup); /* If that is faster. */
bool gpu_chooses_copies(bk_device *device);              /* For the held gathers, this time. */
int64_t gpu_held_transfer_time(const bk_device *device); /* What their bytes take, either way. */
void gpu_note_kernel_wait(bk_device *device, int64_t ns);

/* The interpreter's kernel for BK_MAP, BK_REDUCE or BK_PACK. Its LANES and UNROLL are 1. */
const void *gpu_interpreter(int kind);
/* Fills fold->owners. */
bk_status gpu_claim_chunks(bk_device *device, const gpu_fold *fold);
gpu_selection gpu_selection_at(const void *selection, int64_t points);
/* Completes a selection whose bits are written. */
bk_status gpu_count_selection(bk_device *device, const gpu_selection *selection);

/* Sorts pairs stably by the bits [low, high) of their keys. Both are uint64_t if wide, or else
 * uint32_t. keys[0] and values[0] are the input and then the result; the pointers may be swapped.
 * With no workspace it only sets *size to what is needed. */
bk_status gpu_sort(bk_device *device, void *workspace, size_t *size, void *keys[2], void *values[2],
                   int64_t count, int low, int high, bool wide);

/* How many bits it takes to write n. */
static inline int gpu_bit_length(uint64_t n) {
    return n == 0 ? 0 : 64 - __builtin_clzll(n);
}

static inline gpu_divisor gpu_divisor_of(int64_t value) {
    const uint32_t shift = gpu_bit_length(value - 1);
    const uint64_t excess = ((uint64_t)1 << shift) - value;
    const uint64_t fraction = (uint64_t)(((unsigned __int128)excess << 64) / (uint64_t)value);
    const gpu_divisor divisor = {(uint64_t)value, fraction + 1, (uint32_t)(fraction >> 32) + 1,
                                 shift};
    return divisor;
}

#ifdef __cplusplus
}
#endif

#endif
