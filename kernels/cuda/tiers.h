/* Which kernel runs a program: the interpreter at first, and generated code once it has earned it.
 */
#ifndef BULKHEAD_KERNELS_CUDA_TIERS_H
#define BULKHEAD_KERNELS_CUDA_TIERS_H

#include "kernels/cuda/compiler.h"
#include "kernels/cuda/gpu.h"

bk_status gpu_open_tiers(bk_device *device, const bk_options *options, int architecture);
void gpu_close_tiers(bk_device *device); /* Waits for the program being compiled, if any. */

/* Notes a run over so many points. *kernel is the generated one, or NULL if there is none yet. */
bk_status gpu_find_kernel(bk_device *device, const gpu_signature *signature, int64_t points,
                          const void **kernel);

/* Call these only while bk_tracer is set. The first waits for earlier launches. */
bk_status gpu_trace_launch(bk_device *device, const void *kernel, bk_shape shape);
void gpu_trace_code(const gpu_signature *signature);

typedef struct {
    int64_t launch_cost, threshold; /* In points. A signature is compiled when it has cost this. */
    bool waits;                     /* A run waits for its code, and fails if there is none. */
} gpu_policy;

extern const gpu_policy gpu_tier_policy;

#endif
