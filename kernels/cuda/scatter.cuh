/* What the ways of scattering share: the keys that stand for the target's rows. */
#ifndef BULKHEAD_KERNELS_CUDA_SCATTER_CUH
#define BULKHEAD_KERNELS_CUDA_SCATTER_CUH

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/ids.cuh"

/* A key is the row's bounded id, or else (offset - lowest) >> shift. Without a shift, the row is at
 * offset(key). A missing row's key is `missing`, which is above all others. */
struct Keys {
    bk_ids ids;
    const int64_t *offsets;
    int64_t rows, lowest, stride;
    uint64_t missing;
    int shift;
    gpu_signals *signals;

    GPU_INLINE int64_t offset(uint64_t key) const {
        return lowest + int64_t(key) * stride;
    }

    template <int N>
    GPU_INLINE void read(const int64_t (&at)[N], uint64_t (&out)[N]) const {
        int64_t raw[N];
        bool bad_index = false;
        read_ids(offsets ? offsets : ids.data, offsets ? BK_INT64 : ids.dtype, at, raw);
        GPU_EACH(u, N) {
            if (offsets != nullptr) {
                out[u] = raw[u] == BK_MISSING ? missing : (raw[u] - lowest) >> shift;
            } else {
                const int64_t id = bk_bound(ids.bounds, ids.dtype == BK_UINT64, raw[u], ids.length);
                bad_index |= id < 0;
                out[u] = id < 0 ? missing : stride != 0 ? id : 0;
            }
        }
        if (bad_index && bk_bounds_fail(ids.bounds))
            signals->bad_index = 1;
    }
};

constexpr int MOST_LEVELS = 8;

struct Scatter {
    bk_scatter task;
    gpu_divisor width;
    int size; /* Of a value. */
    Keys rows;
    /* Words of 64 bits if wide, or else 32. A payload is the row's number, or, to spare a random
     * read, its only value. */
    void *keys, *payloads;
    bool wide, inline_values;
    /* merged[l] has a row for each FAN^l rows, valid if they share a key. Level 0 is the values. */
    int levels, level;
    bk_cell *merged[MOST_LEVELS + 1];
    int stretch; /* Elements for each block of fold_runs. */

    GPU_INLINE uint64_t word(const void *words, int64_t i) const {
        return wide ? static_cast<const uint64_t *>(words)[i]
                    : static_cast<const uint32_t *>(words)[i];
    }

    GPU_INLINE void set_word(void *words, int64_t i, uint64_t value) const {
        if (wide)
            static_cast<uint64_t *>(words)[i] = value;
        else
            static_cast<uint32_t *>(words)[i] = uint32_t(value);
    }

    GPU_INLINE bool has_key(int64_t i, uint64_t key) const {
        return i < task.target.rows && word(keys, i) == key;
    }

    /* Element w of the values of the ith sorted row. */
    GPU_INLINE const void *value(int64_t i, int64_t w) const {
        if (inline_values)
            return static_cast<const char *>(payloads) + i * (wide ? 8 : 4);
        return static_cast<const char *>(task.values) +
               (int64_t(word(payloads, i)) * task.row_stride + w * task.column_stride) * size;
    }

    GPU_INLINE bk_cell load(int from_level, int64_t i, int64_t w) const {
        return from_level == 0 ? read(value(i, w)) : merged[from_level][i * width.value + w];
    }

    /* One of the values, in the class of the update. */
    GPU_INLINE bk_cell read(const void *from) const {
        bk_cell cell = bk_load(task.dtype, from, 0);
        if (bk_widens(&task))
            cell.D = cell.F;
        return cell;
    }

    GPU_INLINE int64_t place(int64_t i, uint64_t key, int64_t w) const {
        const bk_region &target = task.target;
        const int64_t offset =
            rows.shift == 0 ? rows.offset(key) : target.offsets[word(payloads, i)];
        return offset + bk_locate(target.rank, target.shape, target.base.stride, w);
    }
};

/* Waits to learn whether no key is less than the one before. STORING also does a plain store of
 * single elements on the way, and may leave the wrong duplicate if the answer is no. */
enum Survey { SAMPLE, EVERY_ROW, STORING };
bk_status gpu_survey_order(bk_device *device, const Scatter &s, Survey survey, bool *ordered);

/* A plain store of single elements, from narrow keys that are sorted but for their low BUCKET_BITS.
 * spare is as large as the keys, of which there is at least one for every 32 in the target. */
constexpr int BUCKET_BITS = 13;
bk_status gpu_store_buckets(bk_device *device, const Scatter &s, void *spare);

/* Whether gpu_accumulate can do the scatter, and would be the faster. */
bool gpu_accumulates(const bk_scatter &scatter);

/* What earlier passes have left for a sum. Any may be NULL. */
struct Prepared {
    const void *sorted_keys, *sorted_values; /* Of 32 bits. They replace the scatter's own. */
    const uint32_t *tile_starts;             /* Only the strays of these ranges are still to add. */
};
bk_status gpu_accumulate(bk_device *device, const bk_scatter &scatter, const Keys &keys,
                         Prepared prepared = {});

/* For a scatter that accumulates, has narrow keys and seems to be in order. */
constexpr uint32_t MOST_TILE_ROWS = 2 * BK_UNDO_TILE;
bool gpu_sums_in_tiles(const bk_scatter &scatter);
bk_status gpu_sum_in_tiles(bk_device *device, const bk_scatter &scatter, const Keys &keys);

/* choose(total, value) is the kernel for a sum whose target and values have those types. */
template <class Choose>
const void *kernel_for_sum(const bk_scatter &scatter, Choose choose) {
    const auto kernel = bk_widens(&scatter)                 ? choose(0.0, 0.0f)
                        : scatter.dtype == BK_FLOAT32       ? choose(0.0f, 0.0f)
                        : scatter.dtype == BK_FLOAT64       ? choose(0.0, 0.0)
                        : bk_dtype_size(scatter.dtype) == 4 ? choose(0u, 0u)
                                                            : choose(0ULL, 0ULL);
    return reinterpret_cast<const void *>(kernel);
}

#endif
