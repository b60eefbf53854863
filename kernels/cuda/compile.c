/* NVRTC, behind the disk cache. */
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/compiler.h"

static bk_status explain(nvrtcProgram program, nvrtcResult result) {
    size_t size = 0;
    char *log = nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS ? calloc(size, 1) : NULL;
    if (log != NULL)
        nvrtcGetProgramLog(program, log);
    bk_fail(BK_FAILED, "%s: %s", nvrtcGetErrorString(result), log != NULL ? log : "no log");
    free(log);
    return BK_FAILED;
}

static bk_status run_nvrtc(const char *source, const char *const *options, int option_count,
                           void **cubin, size_t *size) {
    nvrtcProgram program = NULL;
    nvrtcResult result = nvrtcCreateProgram(&program, source, "generated.cu", 0, NULL, NULL);
    if (result == NVRTC_SUCCESS)
        result = nvrtcCompileProgram(program, option_count, options);
    if (result == NVRTC_SUCCESS)
        result = nvrtcGetCUBINSize(program, size);
    if (result == NVRTC_SUCCESS) {
        *cubin = malloc(*size);
        result = *cubin != NULL ? nvrtcGetCUBIN(program, *cubin) : NVRTC_ERROR_OUT_OF_MEMORY;
    }
    const bk_status status = result == NVRTC_SUCCESS ? BK_OK : explain(program, result);
    nvrtcDestroyProgram(&program);
    return status;
}

bk_status gpu_compile(const gpu_signature *signature, int architecture, const char *cache_dir,
                      bk_counters *counters, void **cubin) {
    char target[32];
    snprintf(target, sizeof target, "-arch=sm_%d", architecture);
    /* The driver's own cache is off because using it starts CUDA. */
    const char *const options[] = {target, "--std=c++17", "--fmad=false", "--no-cache", "-w"};
    int major = 0, minor = 0;
    nvrtcVersion(&major, &minor);

    /* The text that is compiled names all else that the code depends on, and is the cache's key. */
    char *body = gpu_generate(signature), *source;
    const bool written =
        body != NULL && asprintf(&source, "/* NVRTC %d.%d %s %s %s */\n%s", major, minor,
                                 options[0], options[1], options[2], body) >= 0;
    free(body);
    if (!written)
        return bk_fail(BK_NO_MEMORY, "out of host memory");

    bk_status status = BK_OK;
    *cubin = cache_dir != NULL ? gpu_cache_find(cache_dir, source) : NULL;
    if (*cubin == NULL) {
        size_t size = 0;
        status = run_nvrtc(source, options, sizeof options / sizeof *options, cubin, &size);
        if (status == BK_OK && cache_dir != NULL)
            gpu_cache_add(cache_dir, source, *cubin, size);
        if (status == BK_OK) {
            bk_count(&counters->compiles);
        } else {
            free(*cubin);
            *cubin = NULL;
        }
    }
    free(source);
    return status;
}
