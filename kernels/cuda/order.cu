/* Finds whether a scatter's rows are in order already, which spares listing and sorting them. */
#include "kernels/cuda/scatter.cuh"
#include "kernels/cuda/sizes.cuh"

namespace {

constexpr int IN_FLIGHT = 4, TILE = IN_FLIGHT * GPU_BLOCK, SAMPLED_TILES = 128;

struct Walk {
    Keys keys;
    int64_t apart; /* From one block's first row to the next's. */
    uint32_t *disordered;
    void *target; /* NULL if nothing is to be stored. */
    const void *values;
    int64_t value_stride;
};

template <class T>
GPU_KERNEL(walk_rows, Walk walk) {
    const Keys &rows = walk.keys;
    const int64_t first = blockIdx.x * walk.apart + threadIdx.x;
    pulse_for_block(rows.signals);
    int64_t at[2 * IN_FLIGHT]; /* Rows, and then the row after each. */
    uint64_t keys[2 * IN_FLIGHT];
    T values[IN_FLIGHT] = {};
    GPU_EACH(u, IN_FLIGHT) {
        at[u] = lesser(first + u * GPU_BLOCK, rows.rows - 1);
        at[IN_FLIGHT + u] = lesser(at[u] + 1, rows.rows - 1);
        if (walk.target != nullptr)
            values[u] = static_cast<const T *>(walk.values)[at[u] * walk.value_stride];
    }
    rows.read(at, keys);
    bool descends = false;
    GPU_EACH(u, IN_FLIGHT) {
        const uint64_t key = keys[u], next = keys[IN_FLIGHT + u];
        descends |= next < key;
        if (walk.target != nullptr && key != rows.missing &&
            (next != key || at[u] == rows.rows - 1))
            static_cast<T *>(walk.target)[rows.offset(key)] = values[u];
    }
    if (__syncthreads_or(descends) && threadIdx.x == 0)
        *walk.disordered = 1;
}

} // namespace

bk_status gpu_survey_order(bk_device *device, const Scatter &s, Survey survey, bool *ordered) {
    const Walk walk = {s.rows,
                       survey == SAMPLE ? bk_max(TILE, s.rows.rows / SAMPLED_TILES) : TILE,
                       &device->page->disordered,
                       survey == STORING ? s.task.target.base.data : nullptr,
                       s.task.values,
                       s.task.row_stride};
    *walk.disordered = 0;
    const void *kernel = kernel_for_size(s.size, [](auto t) { return walk_rows<decltype(t)>; });
    bk_status status = gpu_launch(device, kernel, bk_divide_up(s.rows.rows, walk.apart), &walk);
    if (status == BK_OK)
        status = gpu_drain(device);
    *ordered = *walk.disordered == 0;
    return status;
}
