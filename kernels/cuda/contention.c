/* Chooses between a kernel and copies for lookups, on a card that another process may keep busy.
 *
 * A kernel there waits about 2 ms for a time slice, and the copy engines do not. Copies are used
 * while kernels have lately waited for longer than the copies would take. Only a kernel can show
 * that the card is free again. One is tried once the copies have lost, against kernels on a free
 * card, many times what that try may cost. */
#include "kernels/cuda/gpu.h"

/* In nanoseconds, as on an H100. They need only be near. */
enum { FREE_KERNEL = 10000, BATCH_OF_COPIES = 10000, ONE_COPY = 600 };
enum {
    CONTENDED = 100000,     /* A longer wait for a small kernel is for a time slice. */
    LONGEST_WAIT = 5000000, /* A longer one says no more. */
    BYTES_PER_NS = 20,      /* Across the bus. */
    TRY_FACTOR = 16,
};

/* One long wait may be chance, so it takes two in a row. */
static int64_t expected_wait(const gpu_contention *card) {
    return bk_min(card->waits[0], card->waits[1]);
}

static int64_t count_keys(const bk_rows *lookup) {
    return lookup->index != NULL ? lookup->count : 0;
}

static int64_t copying_time(int64_t rows, int64_t keys) {
    return (keys > 0 ? 3 : 1) * BATCH_OF_COPIES + (rows + keys) * ONE_COPY;
}

static bool copies_win(const gpu_contention *card, int64_t rows, int64_t keys) {
    const int64_t wait = expected_wait(card);
    return wait > CONTENDED && rows <= GPU_MOST_COPIES && keys <= GPU_MOST_PROBES &&
           copying_time(rows, keys) < wait;
}

bool gpu_may_copy_rows(const bk_device *device, const bk_rows *lookup) {
    return copies_win(&device->contention, lookup->count, count_keys(lookup));
}

bool gpu_chooses_copies(bk_device *device) {
    gpu_contention *card = &device->contention;
    int64_t rows = 0, keys = 0;
    for (int i = 0; i < device->held.count; i++) {
        rows += device->held.gathers[i].rows.count;
        keys += count_keys(&device->held.gathers[i].rows);
    }
    if (!copies_win(card, rows, keys) || card->lost > TRY_FACTOR * expected_wait(card))
        return false;
    card->lost += copying_time(rows, keys) - FREE_KERNEL;
    return true;
}

int64_t gpu_held_transfer_time(const bk_device *device) {
    const gpu_batch *held = &device->held;
    int64_t bytes = 0;
    for (int i = 0; i < held->count; i++)
        bytes += held->gathers[i].rows.count * held->gathers[i].rows.row_size;
    return bytes / BYTES_PER_NS;
}

void gpu_note_kernel_wait(bk_device *device, int64_t ns) {
    gpu_contention *card = &device->contention;
    card->waits[1] = card->waits[0];
    card->waits[0] = bk_min(ns, LONGEST_WAIT);
    card->lost = 0;
}
