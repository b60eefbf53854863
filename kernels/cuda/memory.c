/* Arrays, pinned memory, scratch and copies.
 *
 * Only the driver can make memory that outlives a process. Its functions are looked up through the
 * runtime rather than linked, so that the program starts where there is no driver. */
#include <cuda.h>
#include <fcntl.h>

#include "kernels/cuda/gpu.h"

enum {
    HOST_PIECE = 128 << 20, /* Bytes copied over the bus between ticks. */
    INLINE_COPY = 64 << 10, /* The driver takes this much of ordinary memory without waiting. */
};

/* clang-format off */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease)                                \
    X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle)                              \
    X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)
/* clang-format on */

#define DECLARE(name) __typeof__(name) *name;
static struct { DRIVER_FUNCTIONS(DECLARE) } driver;

static CUmemAllocationProp array_properties(const bk_device *device) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->ordinal}};
}

/* cudaFree waits for every stream, so an urgent device uses the calls that do not. They take memory
 * in larger steps than the pool would know of, which only its small temporaries can afford. */
static bk_status allocate(void *context, int64_t size, void **out) {
    bk_device *device = context;
    return gpu_check(
        device, device->urgent ? cudaMallocAsync(out, size, device->stream) : cudaMalloc(out, size),
        "allocate a temporary");
}

static void release(void *context, void *data) {
    bk_device *device = context;
    gpu_drain(device);
    gpu_check(device, device->urgent ? cudaFreeAsync(data, device->stream) : cudaFree(data),
              "free a temporary");
}

bk_status gpu_open_memory(bk_device *device) {
#define DESCRIBE(name) {#name, (void **)&driver.name},
    const struct {
        const char *name;
        void **function;
    } wanted[] = {DRIVER_FUNCTIONS(DESCRIBE)};
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if (cudaGetDriverEntryPointByVersion(wanted[i].name, wanted[i].function, 12000,
                                             cudaEnableDefault, NULL) != cudaSuccess ||
            *wanted[i].function == NULL)
            return bk_fail(BK_FAILED, "the CUDA driver has no %s", wanted[i].name);
    const CUmemAllocationProp properties = array_properties(device);
    size_t granularity = 0;
    const CUresult result = driver.cuMemGetAllocationGranularity(&granularity, &properties,
                                                                 CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    device->granularity = (int64_t)granularity;
    device->pool =
        (bk_pool){.context = device, .allocate = allocate, .release = release, .limit = INT64_MAX};
    return gpu_check(device, result, "share memory between processes");
}

static size_t rounded(const bk_device *device, int64_t size) {
    return (size_t)bk_divide_up(size, device->granularity) * device->granularity;
}

bk_status bk_array_create(bk_device *device, int64_t size, int *fd) {
    const CUmemAllocationProp properties = array_properties(device);
    size_t available, total = 0;
    CUmemGenericAllocationHandle handle;
    CUresult result = driver.cuMemCreate(&handle, rounded(device, size), &properties, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY && device->pool.idle != NULL) {
        bk_pool_trim(&device->pool, 0);
        result = driver.cuMemCreate(&handle, rounded(device, size), &properties, 0);
    }
    if (result == CUDA_ERROR_INVALID_VALUE && cudaMemGetInfo(&available, &total) == cudaSuccess &&
        (size_t)size > total)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS) {
        result = driver.cuMemExportToShareableHandle(fd, handle,
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
        driver.cuMemRelease(handle);
    }
    if (result == CUDA_SUCCESS)
        fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return gpu_check(device, result, "create an array");
}

/* One reservation holds a gap, the readable mapping, a gap, the writable one and a last gap. */
static size_t reserved(const bk_device *device, size_t size) {
    return 2 * size + 3 * device->granularity;
}

static CUresult map_one(const bk_device *device, CUdeviceptr at, size_t size,
                        CUmemGenericAllocationHandle handle, CUmemAccess_flags flags) {
    const CUmemAccessDesc access = {array_properties(device).location, flags};
    CUresult result = driver.cuMemMap(at, size, 0, handle, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver.cuMemSetAccess(at, size, &access, 1);
    if (result != CUDA_SUCCESS)
        driver.cuMemUnmap(at, size);
    return result;
}

static void *as_pointer(uintptr_t number) {
    return (void *)number; /* NOLINT(performance-no-int-to-ptr): the driver's types need it. */
}

bk_status bk_array_map(bk_device *device, int fd, int64_t size, bk_mapping *out) {
    const size_t length = rounded(device, size), gap = device->granularity;
    CUmemGenericAllocationHandle handle;
    CUresult result = driver.cuMemImportFromShareableHandle(
        &handle, as_pointer(fd), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result != CUDA_SUCCESS)
        return gpu_check(device, result, "import an array");
    CUdeviceptr start = 0;
    result = driver.cuMemAddressReserve(&start, reserved(device, length), gap, 0, 0);
    const CUdeviceptr readable = start + gap, writable = readable + length + gap;
    if (result == CUDA_SUCCESS)
        result = map_one(device, readable, length, handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
    if (result == CUDA_SUCCESS) {
        result = map_one(device, writable, length, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        if (result != CUDA_SUCCESS)
            driver.cuMemUnmap(readable, length);
    }
    driver.cuMemRelease(handle); /* The mappings keep the memory. */
    if (result == CUDA_SUCCESS)
        *out = (bk_mapping){as_pointer(readable), as_pointer(writable), size};
    else if (start != 0)
        driver.cuMemAddressFree(start, reserved(device, length));
    return gpu_check(device, result, "map an array");
}

void bk_array_unmap(bk_device *device, bk_mapping *mapping) {
    if (mapping->readable == NULL)
        return;
    const size_t length = rounded(device, mapping->size);
    gpu_drain(device);
    driver.cuMemUnmap((CUdeviceptr)mapping->readable, length);
    if (mapping->writable != NULL)
        driver.cuMemUnmap((CUdeviceptr)mapping->writable, length);
    driver.cuMemAddressFree((CUdeviceptr)mapping->readable - device->granularity,
                            reserved(device, length));
    *mapping = (bk_mapping){0};
}

bk_status bk_array_protect(bk_device *device, bk_mapping *mapping) {
    const bk_status status = gpu_drain(device);
    if (status != BK_OK || mapping->writable == NULL)
        return status;
    const CUresult result =
        driver.cuMemUnmap((CUdeviceptr)mapping->writable, rounded(device, mapping->size));
    if (result == CUDA_SUCCESS)
        mapping->writable = NULL;
    return gpu_check(device, result, "make an array read-only");
}

bk_status bk_pin(bk_device *device, void *host, int64_t size, void **address) {
    cudaError_t error = cudaHostRegister(host, size, cudaHostRegisterMapped);
    if (error == cudaSuccess) {
        error = cudaHostGetDevicePointer(address, host, 0);
        if (error != cudaSuccess)
            cudaHostUnregister(host);
    }
    return gpu_check(device, error, "pin host memory");
}

void bk_unpin(bk_device *device, void *host) {
    gpu_drain(device);
    gpu_check(device, cudaHostUnregister(host), "unpin host memory");
}

static enum cudaMemoryType memory_type(const void *pointer) {
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess
               ? attributes.type
               : cudaMemoryTypeUnregistered;
}

bk_status gpu_copy(bk_device *device, const bk_copy *copy) {
    const enum cudaMemoryType to = memory_type(copy->to), from = memory_type(copy->from);
    const bool to_host = to != cudaMemoryTypeDevice, from_host = from != cudaMemoryTypeDevice;
    /* The driver would wait for the stream itself, and progress would stand still meanwhile. */
    const bool blocks = (to_host && from_host) || to == cudaMemoryTypeUnregistered ||
                        (from == cudaMemoryTypeUnregistered && copy->size > INLINE_COPY);
    const int64_t piece = to_host || from_host ? HOST_PIECE : copy->size;
    bk_status status = BK_OK;
    for (int64_t at = 0; status == BK_OK && at < copy->size; at += piece) {
        if (blocks || at > 0)
            status = gpu_drain(device);
        if (status == BK_OK)
            status = gpu_check(device,
                               cudaMemcpyAsync((char *)copy->to + at, (const char *)copy->from + at,
                                               bk_min(piece, copy->size - at), cudaMemcpyDefault,
                                               device->stream),
                               "copy");
    }
    return status;
}
