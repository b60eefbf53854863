#include "kernels/cuda/common.cuh"
#include "kernels/cuda/gpu.h"

static GPU_KERNEL(store_through, uintptr_t address) {
    *reinterpret_cast<volatile uint32_t *>(address) = 1;
}

bk_status bk_drill(bk_device *device) {
    const uintptr_t nowhere = 16; /* The first page is never mapped. */
    bk_status status =
        gpu_launch(device, reinterpret_cast<const void *>(store_through), 1, &nowhere);
    if (status == BK_OK)
        status = gpu_drain(device);
    return status != BK_OK ? status : bk_fail(BK_FAILED, "a store to address 16 did not fault");
}
