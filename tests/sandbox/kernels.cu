// Users' kernels for test_gpu.py: a few that work, and one for each way to fault.
#include <assert.h>
#include <stdint.h>

template <class T>
__global__ void axpy(T a, const T *x, const T *y, T *out, int64_t n) {
    const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < n)
        out[i] += a * x[i] + y[i];
}

__device__ int calls;

extern "C" __global__ void through_shared(int *out, int last) {
    extern __shared__ int room[];
    volatile int *cell = room + last;
    *cell = ++calls;
    out[0] = *cell;
    out[1] = out[1000]; // Past the array, but within its allocation.
}

extern "C" __global__ void store(double *to, int64_t index) {
    to[index] = 1; // The wild store.
}

extern "C" __global__ void store_modulo(double *to, int64_t index, int64_t n) {
    to[index % n] = 1;
}

extern "C" __global__ void load_misaligned(double *out, const char *from, int64_t offset) {
    *out = *reinterpret_cast<const double *>(from + offset);
}

extern "C" __global__ void load_address(double *out, const double *address) {
    *out = *address;
}

extern "C" __global__ void insist(double *out, int64_t n) {
    assert(n > 0);
    *out = 1;
}

// It ends by itself, so that no failure of the daemon leaves the card busy.
extern "C" __global__ void spin(double *out, int64_t nanoseconds) {
    int64_t start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
    *out = 1;
}
