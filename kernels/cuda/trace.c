/* Telling bk_tracer of each launch, and of the code that was generated for it. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/tiers.h"

bk_status gpu_trace_launch(bk_device *device, const void *kernel, bk_shape shape) {
    const char *name;
    const bk_status earlier = gpu_drain(device);
    if (earlier != BK_OK)
        return earlier;
    if (cudaFuncGetName(&name, kernel) != cudaSuccess) {
        cudaGetLastError();
        name = "unknown";
    }
    bk_tracer(&(bk_trace){.kernel = name, .shape = shape});
    return BK_OK;
}

void gpu_trace_code(const gpu_signature *signature) {
    char *source = gpu_generate(signature);
    if (source != NULL)
        bk_tracer(&(bk_trace){.form = BK_GENERATED, .code = source, .size = strlen(source)});
    free(source);
}
