/* Device code that every kernel may use, whether nvcc or NVRTC compiles it. */
#ifndef BULKHEAD_KERNELS_CUDA_COMMON_CUH
#define BULKHEAD_KERNELS_CUDA_COMMON_CUH

#ifndef __CUDACC_RTC__
#include "kernels/cuda/launch.h"
#include "kernels/scalar.h"
#endif

#define GPU_INLINE __device__ __forceinline__
#define GPU_KERNEL(name, parameter)                                                                \
    __global__ void __launch_bounds__(GPU_BLOCK) name(const __grid_constant__ parameter)
#define GPU_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

constexpr unsigned WHOLE_WARP = 0xffffffff;

GPU_INLINE uint32_t operator/(uint32_t n, const gpu_divisor &d) {
    return (__umulhi(n, d.magic32) + n) >> d.shift;
}

GPU_INLINE uint64_t operator/(uint64_t n, const gpu_divisor &d) {
    return (__umul64hi(n, d.magic64) + n) >> d.shift;
}

template <class Index>
GPU_INLINE Index operator%(Index n, const gpu_divisor &d) {
    return n - n / d * Index(d.value);
}

template <class T>
GPU_INLINE T lesser(T a, T b) {
    return a < b ? a : b;
}

GPU_INLINE uint64_t thread_number() {
    return uint64_t(blockIdx.x) * GPU_BLOCK + threadIdx.x;
}

/* A pulse crosses the bus, so few blocks send one. A loop with no small bound sends its own. */
GPU_INLINE void pulse(gpu_signals *signals) {
    signals->pulse = uint32_t(clock64());
}

GPU_INLINE void pulse_for_block(gpu_signals *signals) {
    if (threadIdx.x == 0 && blockIdx.x % 256 == 0)
        pulse(signals);
}

GPU_INLINE void pulse_for_turn(gpu_signals *signals, uint32_t &turns) {
    if (++turns % 4096 == 0)
        pulse(signals);
}

#endif
