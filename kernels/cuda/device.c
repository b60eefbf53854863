/* A GPU as a device: its context, its errors, launching and waiting. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/cuda/ordering.h"
#include "kernels/cuda/tiers.h"

enum {
    SPIN_NS = 5000000, /* After this, a nap adds little to the wait. */
    NAP_NS = 50000,
    TICKET_NS = 100000, /* Then the stream is asked, since a kernel that faults shows no ticket. */
};

static bk_status name_error(bk_status status, cudaError_t error, const char *action) {
    if (error == cudaErrorECCUncorrectable) {
        bk_note_corrupt_memory();
        status = BK_LOST;
    }
    return bk_fail(status, "%s: %s (cannot %s)", cudaGetErrorName(error), cudaGetErrorString(error),
                   action);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static cudaError_t query_stream(bk_device *device) {
    const cudaError_t error = cudaStreamQuery(device->stream);
    const uint32_t pulse = device->page->signals.pulse;
    if (pulse != device->last_pulse)
        bk_count(&device->counters->progress);
    device->last_pulse = pulse;
    return error;
}

static cudaError_t poll_stream(bk_device *device) {
    const int64_t start = now();
    cudaError_t error;
    while ((error = query_stream(device)) == cudaErrorNotReady)
        if (now() - start > SPIN_NS)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    bk_count(&device->counters->progress);
    return error;
}

bk_status gpu_check(bk_device *device, int result, const char *action) {
    if (result == cudaSuccess)
        return BK_OK;
    cudaGetLastError(); /* CUB would take it for one of its own. */
    const cudaError_t lasting = poll_stream(device);
    if (lasting != cudaSuccess)
        return name_error(BK_LOST, lasting, action);
    return name_error(result == cudaErrorMemoryAllocation ? BK_NO_MEMORY : BK_FAILED, result,
                      action);
}

/* The caller may have no way to report a failure, so that is left for bk_wait. */
static void start_held(bk_device *device, uint32_t ticket) {
    const bk_status status = gpu_flush_gathers(device, ticket);
    if (status != BK_OK)
        device->unreported = status;
}

bk_status gpu_drain(bk_device *device) {
    start_held(device, 0);
    return gpu_check(device, poll_stream(device), "finish a kernel");
}

bk_status gpu_launch_shaped(bk_device *device, const void *kernel, bk_shape shape,
                            const void *parameter) {
    if (bk_tracer != NULL && gpu_trace_launch(device, kernel, shape) != BK_OK)
        return BK_LOST;
    bk_count(&device->counters->launches);
    device->has_started = true;
    void *parameters[] = {(void *)parameter};
    cudaError_t error = cudaSuccess;
    if (shape.shared_size > 0)
        error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     (int)shape.shared_size);
    if (error == cudaSuccess)
        error = cudaLaunchKernel(kernel, (dim3){shape.grid[0], 1, 1}, (dim3){shape.block[0], 1, 1},
                                 parameters, shape.shared_size, device->stream);
    return gpu_check(device, error, "start a kernel");
}

bk_status gpu_launch_blocks(bk_device *device, const void *kernel, int64_t blocks, int threads,
                            const void *parameter) {
    if (blocks == 0)
        return BK_OK;
    if (blocks > INT32_MAX)
        return bk_fail(BK_FAILED, "%" PRId64 " blocks of threads are too many for a GPU", blocks);
    return gpu_launch_shaped(device, kernel, (bk_shape){{blocks, 1, 1}, {threads, 1, 1}, 0},
                             parameter);
}

bk_status gpu_launch(bk_device *device, const void *kernel, int64_t blocks, const void *parameter) {
    return gpu_launch_blocks(device, kernel, blocks, GPU_BLOCK, parameter);
}

static int attribute(const bk_device *device, enum cudaDeviceAttr which) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, device->ordinal);
    return value;
}

static bk_status start(bk_device *device, const bk_options *options) {
    /* MPS would share this process's faults with others. It is joined through this directory. */
    setenv("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    int version = 0;
    if (cudaDriverGetVersion(&version) == cudaSuccess && version == 0)
        return bk_fail(BK_FAILED, "cudaErrorInsufficientDriver: no NVIDIA driver is installed");
    cudaError_t error = cudaSetDevice(device->ordinal);
    if (error == cudaErrorDevicesUnavailable &&
        attribute(device, cudaDevAttrComputeMode) != cudaComputeModeDefault)
        return bk_fail(BK_FAILED,
                       "GPU %d is in an exclusive or prohibited compute mode, but each worker "
                       "needs a context of its own; run nvidia-smi --compute-mode=DEFAULT",
                       device->ordinal);
    int lowest = 0, highest = 0;
    if (error == cudaSuccess)
        error = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    if (error == cudaSuccess)
        error = cudaStreamCreateWithPriority(&device->stream, cudaStreamNonBlocking,
                                             device->urgent ? highest : lowest);
    if (error == cudaSuccess)
        error = cudaHostAlloc((void **)&device->page, sizeof *device->page, cudaHostAllocMapped);
    gpu_ticket *ticket = &device->held.ticket;
    if (error == cudaSuccess)
        error = cudaMalloc((void **)&ticket->blocks_over, sizeof *ticket->blocks_over);
    if (error == cudaSuccess)
        error =
            cudaMemsetAsync(ticket->blocks_over, 0, sizeof *ticket->blocks_over, device->stream);
    if (error != cudaSuccess)
        return name_error(error == cudaErrorMemoryAllocation ? BK_NO_MEMORY : BK_FAILED, error,
                          "open the GPU");
    memset(device->page, 0, sizeof *device->page);
    ticket->page = device->page;
    device->multiprocessors = attribute(device, cudaDevAttrMultiProcessorCount);
    device->architecture = 10 * attribute(device, cudaDevAttrComputeCapabilityMajor) +
                           attribute(device, cudaDevAttrComputeCapabilityMinor);
    device->shared_size = attribute(device, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    bk_status status = gpu_open_memory(device);
    if (status == BK_OK)
        status = gpu_open_tiers(device, options, device->architecture);
    return status != BK_OK ? status : bk_probe(device);
}

bk_status bk_open(const bk_options *options, bk_device **out) {
    bk_device *device = malloc(sizeof *device);
    if (device == NULL)
        return bk_fail(BK_NO_MEMORY, "out of host memory");
    bk_counters uncounted = {0}; /* Starting is not work that anyone asked for. */
    *device =
        (bk_device){.counters = &uncounted, .ordinal = options->ordinal, .urgent = options->urgent};
    const bk_status status = start(device, options);
    device->counters = options->counters;
    if (status == BK_OK)
        *out = device;
    else
        bk_close(device);
    return status;
}

void bk_close(bk_device *device) {
    if (device == NULL)
        return;
    gpu_close_tiers(device);
    bk_pool_clear(&device->pool);
    if (device->stream != NULL) {
        cudaStreamSynchronize(device->stream);
        cudaStreamDestroy(device->stream);
    }
    if (device->held.ticket.blocks_over != NULL)
        cudaFree(device->held.ticket.blocks_over);
    if (device->page != NULL)
        cudaFreeHost(device->page);
    free(device->copies);
    free(device);
}

bk_status bk_describe(bk_device *device, bk_info *out) {
    struct cudaDeviceProp properties;
    size_t available = 0, total = 0;
    int version = 0;
    cudaError_t error = cudaGetDeviceProperties(&properties, device->ordinal);
    if (error == cudaSuccess)
        error = cudaMemGetInfo(&available, &total);
    if (error == cudaSuccess)
        error = cudaDriverGetVersion(&version);
    if (error != cudaSuccess)
        return gpu_check(device, error, "describe the GPU");
    *out = (bk_info){.total = (int64_t)total,
                     .available = (int64_t)available,
                     .granularity = device->granularity};
    snprintf(out->device, sizeof out->device, "cuda:%d", device->ordinal);
    snprintf(out->model, sizeof out->model, "%.127s", properties.name);
    snprintf(out->driver, sizeof out->driver, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    return BK_OK;
}

bk_status bk_probe(bk_device *device) {
    return bk_probe_with(device, device->page->probe, device->page->probe);
}

bk_pool *bk_pool_of(const bk_device *device) {
    return (bk_pool *)&device->pool;
}

bk_status bk_run(bk_device *device, const bk_task *task) {
    bk_count(&device->counters->progress);
    bk_rows rows;
    if (task->kind == BK_MAP && bk_match_rows(&task->map, &rows))
        return gpu_gather_rows(device, &rows);
    device->has_started = true;
    if (task->kind == BK_COPY && gpu_match_small_copy(&task->copy, &rows))
        return gpu_gather_rows(device, &rows);
    const bk_status status = gpu_flush_gathers(device, 0);
    if (status != BK_OK)
        return status;
    switch (task->kind) {
    case BK_COPY:
        return gpu_copy(device, &task->copy);
    case BK_MAP:
        return gpu_map(device, &task->map);
    case BK_REDUCE:
        return gpu_reduce(device, &task->reduce);
    case BK_SCATTER:
        return gpu_scatter(device, &task->scatter);
    case BK_PACK:
        return gpu_pack(device, &task->pack);
    case BK_UNPACK:
        return gpu_unpack(device, &task->unpack);
    case BK_PRODUCT:
        return gpu_product(device, task->product);
    case BK_BEST_ROWS:
        return gpu_search(device, task->search);
    case BK_SORT:
        return gpu_sort_rows(device, &task->sort, NULL);
    case BK_TOP_K:
        return gpu_top_k(device, &task->sort);
    case BK_SCAN:
        return gpu_scan(device, &task->scan);
    case BK_HASH:
        return gpu_hash(device, &task->hash);
    case BK_REINDEX:
        return gpu_reindex(device, &task->reindex);
    }
    abort();
}

bool bk_is_busy(bk_device *device) {
    start_held(device, 0);
    return query_stream(device) == cudaErrorNotReady;
}

/* Held gathers are the last of the stream's work, so all of it is over when they are. */
static bool finish_held(bk_device *device) {
    if (device->held.count == 0)
        return false;
    const uint32_t ticket = device->last_ticket = device->last_ticket % UINT32_MAX + 1;
    start_held(device, ticket);
    for (const int64_t start = now(); device->page->finished != ticket;)
        if (now() - start > TICKET_NS)
            return false;
    atomic_thread_fence(memory_order_acquire);
    return true;
}

static bk_status finish(bk_device *device) {
    return finish_held(device) ? BK_OK : gpu_drain(device);
}

/* For a stream that has nothing but held gathers, whose wait then shows how busy the card is. */
static bk_status finish_lookups(bk_device *device) {
    bk_status status;
    if (gpu_chooses_copies(device) && gpu_copy_held_rows(device, &status))
        return status;
    const int64_t start = now() + gpu_held_transfer_time(device);
    status = finish(device);
    gpu_note_kernel_wait(device, now() - start);
    return status;
}

bk_status bk_wait(bk_device *device, bool *bad_index) {
    const bool only_lookups = device->held.count > 0 && !device->has_started;
    bk_status status = only_lookups ? finish_lookups(device) : finish(device);
    device->has_started = false;
    if (status == BK_OK)
        status = device->unreported;
    device->unreported = BK_OK;
    *bad_index = device->page->signals.bad_index != 0;
    device->page->signals.bad_index = 0;
    return status;
}
