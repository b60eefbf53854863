/* CUB's radix sort. It is slow to compile, so it has a file to itself and only two forms. */
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/gpu.h"

template <class Word>
static cudaError_t sort(cudaStream_t stream, void *workspace, size_t *size, void *keys[2],
                        void *values[2], Word count, int low, int high) {
    cub::DoubleBuffer<Word> k(static_cast<Word *>(keys[0]), static_cast<Word *>(keys[1]));
    cub::DoubleBuffer<Word> v(static_cast<Word *>(values[0]), static_cast<Word *>(values[1]));
    const cudaError_t error =
        cub::DeviceRadixSort::SortPairs(workspace, *size, k, v, count, low, high, stream);
    keys[0] = k.Current();
    keys[1] = k.Alternate();
    values[0] = v.Current();
    values[1] = v.Alternate();
    return error;
}

bk_status gpu_sort(bk_device *device, void *workspace, size_t *size, void *keys[2], void *values[2],
                   int64_t count, int low, int high, bool wide) {
    if (workspace != nullptr)
        bk_count(&device->counters->launches);
    return gpu_check(
        device,
        wide ? sort<uint64_t>(device->stream, workspace, size, keys, values, count, low, high)
             : sort<uint32_t>(device->stream, workspace, size, keys, values, count, low, high),
        "sort");
}
