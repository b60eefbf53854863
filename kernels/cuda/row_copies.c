/* Lookups with no kernel. The host bounds the ids, and a batch of copies fetches the rows.
 *
 * Keys take two batches before that. The first fetches their index's seed, and the second a window
 * of slots for each key, which the host searches. Nothing of an index is kept, so none is stale. */
#include <stdlib.h>

#include "kernels/cuda/gpu.h"

typedef struct {
    const bk_rows *lookup;
    int64_t *id;       /* The key, until its value takes its place. */
    int64_t at, count; /* The slots in its window. */
} probe;

struct gpu_copies {
    void *to[GPU_MOST_COPIES];
    const void *from[GPU_MOST_COPIES];
    size_t sizes[GPU_MOST_COPIES], count;
    int64_t ids[GPU_MOST_COPIES]; /* Of each lookup in turn. */
    probe probes[GPU_MOST_PROBES];
    int probe_count;
};

static void add_copy(gpu_copies *list, void *to, const void *from, int64_t size) {
    list->to[list->count] = to;
    list->from[list->count] = from;
    list->sizes[list->count++] = size;
}

/* Waits for them, and leaves the list empty. */
static bk_status run_copies(bk_device *device, gpu_copies *list) {
    struct cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream};
    size_t first = 0;
    if (list->count == 0)
        return BK_OK;
#if CUDART_VERSION >= 13000
    const cudaError_t error = cudaMemcpyBatchAsync(list->to, list->from, list->sizes, list->count,
                                                   &attributes, &first, 1, device->stream);
#else
    size_t failed;
    const cudaError_t error =
        cudaMemcpyBatchAsync(list->to, (void **)list->from, list->sizes, list->count, &attributes,
                             &first, 1, &failed, device->stream);
#endif
    list->count = 0;
    return error == cudaSuccess ? gpu_drain(device) : gpu_check(device, error, "copy rows");
}

static void start_probes(gpu_copies *list, const bk_rows *lookup, int64_t seed, int64_t *ids) {
    for (int64_t i = 0; i < lookup->count; i++) {
        const int64_t at = bk_first_slot(ids[i], seed, bk_index_slots(lookup));
        if (lookup->refuses_top_bit && ids[i] < 0)
            ids[i] = BK_VACANT;
        else
            list->probes[list->probe_count++] = (probe){lookup, &ids[i], .at = at};
    }
}

/* Returns whether the probe is over. Otherwise it has moved past this window. */
static bool search_window(probe *p, const bk_slot *window) {
    for (int64_t i = 0; i < p->count; i++) {
        if (window[i].key == *p->id || window[i].key == BK_VACANT) {
            *p->id = window[i].value;
            return true;
        }
    }
    p->at = bk_next_slot(p->at + p->count - 1, bk_index_slots(p->lookup));
    return false;
}

static bk_status advance_probes(bk_device *device, gpu_copies *list) {
    const int count = list->probe_count;
    for (int i = 0; i < count; i++) {
        probe *p = &list->probes[i];
        p->count = bk_min(GPU_WINDOW, BK_EXTRA_SLOTS + bk_index_slots(p->lookup) - p->at);
        add_copy(list, device->page->windows[i], p->lookup->index + p->at,
                 p->count * (int64_t)sizeof(bk_slot));
    }
    const bk_status status = run_copies(device, list);
    list->probe_count = 0;
    for (int i = 0; status == BK_OK && i < count; i++)
        if (!search_window(&list->probes[i], device->page->windows[i]))
            list->probes[list->probe_count++] = list->probes[i];
    return status;
}

/* Replaces each key among the list's ids with what its index says of it. */
static bk_status find_keys(bk_device *device, gpu_copies *list, const bk_rows *lookups, int count) {
    for (int i = 0; i < count; i++)
        if (lookups[i].index != NULL)
            add_copy(list, device->page->windows[i], lookups[i].index, sizeof(bk_slot));
    bk_status status = run_copies(device, list);
    int64_t *ids = list->ids;
    for (int i = 0; status == BK_OK && i < count; ids += lookups[i++].count)
        if (lookups[i].index != NULL)
            start_probes(list, &lookups[i], device->page->windows[i][0].key, ids);
    while (list->probe_count > 0)
        status = advance_probes(device, list);
    return status;
}

static void list_rows(bk_device *device, const bk_rows *lookup, const int64_t *ids) {
    char *output = lookup->output;
    bool bad_index = false;
    for (int64_t i = 0; i < lookup->count; i++, output += lookup->row_size) {
        const int64_t id = bk_check_found(lookup, ids[i], &bad_index);
        const int64_t row = bk_bound_row(lookup, id, &bad_index);
        if (row < 0)
            memset(output, 0, lookup->row_size);
        else
            add_copy(device->copies, output, lookup->table + row * lookup->row_stride,
                     lookup->row_size);
    }
    device->page->signals.bad_index |= bad_index;
}

/* Lookups here have the host's addresses. Each id is read once: a client may be changing it. */
static bk_status copy_rows(bk_device *device, const bk_rows *lookups, int count) {
    gpu_copies *list = device->copies;
    int64_t *ids = list->ids;
    for (int i = 0; i < count; i++)
        for (int64_t j = 0; j < lookups[i].count; j++)
            *ids++ = bk_load(lookups[i].id_dtype, lookups[i].ids, j).I;
    const bk_status status = find_keys(device, list, lookups, count);
    if (status != BK_OK)
        return status;
    ids = list->ids;
    for (int i = 0; i < count; ids += lookups[i++].count)
        list_rows(device, &lookups[i], ids);
    return run_copies(device, list);
}

/* Where the host has this memory, or NULL if it is not the host's. */
static void *on_host(const void *address) {
    struct cudaPointerAttributes found;
    const bool is_host = cudaPointerGetAttributes(&found, address) == cudaSuccess &&
                         found.type == cudaMemoryTypeHost;
    return is_host ? found.hostPointer : NULL;
}

bool gpu_copy_held_rows(bk_device *device, bk_status *status) {
    const int count = device->held.count;
    bk_rows lookups[GPU_MOST_HELD];
    for (int i = 0; i < count; i++) {
        lookups[i] = device->held.gathers[i].rows;
        lookups[i].ids = on_host(lookups[i].ids);
        lookups[i].output = on_host(lookups[i].output);
        if (lookups[i].ids == NULL || lookups[i].output == NULL)
            return false;
    }
    if (device->copies == NULL && (device->copies = calloc(1, sizeof *device->copies)) == NULL)
        return false;
    device->held.count = 0;
    *status = copy_rows(device, lookups, count);
    return true;
}
