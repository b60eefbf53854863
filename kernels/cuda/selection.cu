/* Counting and listing the bits of a selection. Knowing how many come before each group of 1,024
 * lets one warp list a group with no word from the others. */
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/sizes.cuh"

namespace {

constexpr int GROUP = 1024, CROWDED = GROUP / 8, TOGETHER = 4;
constexpr int WARPS = GPU_BLOCK / 32, HEADER = 512, IN_FLIGHT = 4;

/* A block counts a span. The last to finish adds up the spans. */
GPU_KERNEL(count_bits, gpu_selection selection) {
    using Scan = cub::BlockScan<int64_t, GPU_BLOCK, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    const int64_t group = thread_number();
    int64_t count = 0, before, total;
    /* Eight threads read each of their eight groups together, so that the loads are coalesced. */
    const int member = threadIdx.x % 8;
    uint4 words[8];
    GPU_EACH(i, 8) {
        const int64_t which = lesser(group - member + i, selection.groups - 1);
        words[i] = reinterpret_cast<const uint4 *>(selection.bits + which * 32)[member];
    }
    GPU_EACH(i, 8) {
        int sum = __popc(words[i].x) + __popc(words[i].y) + __popc(words[i].z) + __popc(words[i].w);
        for (int apart = 1; apart < 8; apart *= 2)
            sum += __shfl_xor_sync(WHOLE_WARP, sum, apart);
        if (i == member && group < selection.groups)
            count = sum;
    }
    Scan(storage).ExclusiveSum(count, before, total);
    if (group < selection.groups)
        selection.before_group[group] = before;

    volatile int64_t *spans = selection.before_span;
    bool is_last = false;
    if (threadIdx.x == 0) {
        spans[blockIdx.x] = total;
        __threadfence();
        is_last = atomicAdd(selection.spans_counted, 1) == gridDim.x - 1;
        __threadfence();
    }
    if (!__syncthreads_or(is_last))
        return;
    int64_t sum = 0;
    for (uint32_t first = 0; first < gridDim.x; first += GPU_BLOCK, sum += total) {
        const uint32_t span = first + threadIdx.x;
        Scan(storage).ExclusiveSum(span < gridDim.x ? spans[span] : 0, before, total);
        if (span < gridDim.x)
            spans[span] = sum + before;
        __syncthreads();
    }
    if (threadIdx.x == 0)
        *selection.count = sum;
}

struct Listing {
    gpu_selection selection;
    bk_unpack task;
    gpu_signals *signals;
    int together; /* Groups for each warp: 1 or TOGETHER. */
};

/* A warp's share of a selection: N words for each lane, from the point `first` on. */
template <int N>
struct Share {
    uint32_t words[N];
    int64_t first, before; /* `before` are set in all earlier shares. */
    int place, count;      /* So many are set in earlier lanes, and in all. */

    GPU_INLINE void tally() {
        using Scan = cub::WarpScan<int>;
        __shared__ Scan::TempStorage storage[WARPS];
        int own = 0;
        GPU_EACH(i, N) {
            own += __popc(words[i]);
        }
        Scan(storage[threadIdx.x / 32]).ExclusiveSum(own, place, count);
    }
};

/* A crowded group touches nearly every sector anyway, so all of it is read. An expansion then also
 * stores all of it, since stores to parts of sectors are slower. */
template <int MODE, class T>
GPU_INLINE void move_crowded(const bk_unpack &task, const Share<1> &share) {
    constexpr int WORDS = sizeof(T) > 4 ? IN_FLIGHT : 4 * IN_FLIGHT;
    constexpr bool COMPRESSES = MODE == bk_unpack::BK_COMPRESS;
    const int lane = threadIdx.x % 32, stride = task.from_stride;
    const T *from =
        static_cast<const T *>(task.from) + (COMPRESSES ? share.first : share.before * stride);
    T *to = static_cast<T *>(task.to) + (COMPRESSES ? share.before : share.first);
    /* How many come before this lane's point in word w, or -1 if that is not set. */
    const auto rank = [&](int w) {
        const uint32_t bits = __shfl_sync(WHOLE_WARP, share.words[0], w);
        const int i = __shfl_sync(WHOLE_WARP, share.place, w) + __popc(bits & ((1u << lane) - 1));
        return bits >> lane & 1 ? i : -1;
    };
#pragma unroll 1
    for (int first = 0; first < 32; first += WORDS) {
        T moving[WORDS];
        GPU_EACH(u, WORDS) {
            const int point = (first + u) * 32 + lane, i = COMPRESSES ? point : rank(first + u);
            moving[u] = COMPRESSES ? from[i] : *(i >= 0 ? &from[i * stride] : &to[point]);
        }
        GPU_EACH(u, WORDS) {
            const int i = COMPRESSES ? rank(first + u) : (first + u) * 32 + lane;
            if (i >= 0)
                to[i] = moving[u];
        }
    }
}

/* The set points are listed in shared memory first, so that the moves are coalesced. */
template <int MODE, class T, int N>
GPU_INLINE void move_listed(const bk_unpack &task, const Share<N> &share, uint16_t *list) {
    const int lane = threadIdx.x % 32, count = share.count;
    int place = share.place;
    __syncwarp();
    GPU_EACH(i, N) {
        for (uint32_t word = share.words[i]; word != 0; word &= word - 1)
            list[place++] = (lane * N + i) * 32 + __ffs(word) - 1;
    }
    __syncwarp();

    const T *from = static_cast<const T *>(task.from);
    T *to = static_cast<T *>(task.to);
    /* Starting early aligns the warp's accesses to the packed side. */
    const int early = lesser(int(share.before & 31), count);
    for (int start = lane - early; start < count; start += IN_FLIGHT * 32) {
        T moving[IN_FLIGHT];
        GPU_EACH(u, IN_FLIGHT) {
            const int i = lesser<unsigned>(start + u * 32, count - 1);
            if constexpr (MODE == bk_unpack::BK_POSITIONS)
                moving[u] = share.first + list[i];
            else if constexpr (MODE == bk_unpack::BK_COMPRESS)
                moving[u] = from[share.first + list[i]];
            else
                moving[u] = from[(share.before + i) * task.from_stride];
        }
        GPU_EACH(u, IN_FLIGHT) {
            const int i = start + u * 32;
            if (i >= 0 && i < count)
                to[MODE == bk_unpack::BK_EXPAND ? share.first + list[i] : share.before + i] =
                    moving[u];
        }
    }
}

/* A warp takes its groups at once if they have few bits set, and otherwise in turn. */
template <int MODE, class T>
GPU_KERNEL(unpack_groups, Listing listing) {
    __shared__ uint16_t lists[WARPS][GROUP];
    const gpu_selection &selection = listing.selection;
    const int lane = threadIdx.x % 32, together = listing.together;
    uint16_t *list = lists[threadIdx.x / 32];
    const int64_t group = thread_number() / 32 * together;
    pulse_for_block(listing.signals);
    if (group >= selection.groups)
        return;
    const int groups = lesser<int64_t>(together, selection.groups - group);
    const uint32_t *bits = selection.bits + group * 32;
    const uint4 words =
        lane * TOGETHER < groups * 32 ? reinterpret_cast<const uint4 *>(bits)[lane] : uint4{};
    Share<TOGETHER> all = {{words.x, words.y, words.z, words.w},
                           group * GROUP,
                           selection.before_span[group / GPU_BLOCK] +
                               selection.before_group[group]};
    all.tally();
    if (all.count < together * CROWDED) {
        move_listed<MODE, T>(listing.task, all, list);
        return;
    }
    Share<1> one = {{}, all.first, all.before};
#pragma unroll 1
    for (int i = 0; i < groups; i++, one.first += GROUP, one.before += one.count) {
        one.words[0] = bits[i * 32 + lane];
        one.tally();
        if (MODE != bk_unpack::BK_POSITIONS && one.count >= CROWDED &&
            one.first + GROUP <= listing.task.points)
            move_crowded<MODE, T>(listing.task, one);
        else
            move_listed<MODE, T>(listing.task, one, list);
    }
}

template <int MODE>
const void *mover(int size) {
    return kernel_for_size(size, [](auto t) { return unpack_groups<MODE, decltype(t)>; });
}

} // namespace

gpu_selection gpu_selection_at(const void *selection, int64_t points) {
    char *start = static_cast<char *>(const_cast<void *>(selection));
    gpu_selection parts;
    parts.groups = bk_divide_up(points, GROUP);
    parts.count = reinterpret_cast<int64_t *>(start);
    parts.spans_counted = reinterpret_cast<uint32_t *>(parts.count + 1);
    parts.bits = reinterpret_cast<uint32_t *>(start + HEADER);
    parts.before_span = reinterpret_cast<int64_t *>(parts.bits + parts.groups * 32);
    parts.before_group = reinterpret_cast<uint32_t *>(parts.before_span + parts.groups);
    return parts;
}

bk_status gpu_count_selection(bk_device *device, const gpu_selection *selection) {
    return gpu_launch(device, reinterpret_cast<const void *>(count_bits),
                      bk_divide_up(selection->groups, GPU_BLOCK), selection);
}

bk_status gpu_unpack(bk_device *device, const bk_unpack *unpack) {
    const bool sparse = unpack->count < unpack->points / GROUP * (CROWDED / 2);
    const Listing listing = {gpu_selection_at(unpack->selection, unpack->points), *unpack,
                             &device->page->signals, sparse ? TOGETHER : 1};
    const void *kernel =
        reinterpret_cast<const void *>(unpack_groups<bk_unpack::BK_POSITIONS, int64_t>);
    if (unpack->mode == bk_unpack::BK_COMPRESS)
        kernel = mover<bk_unpack::BK_COMPRESS>(unpack->size);
    else if (unpack->mode == bk_unpack::BK_EXPAND)
        kernel = mover<bk_unpack::BK_EXPAND>(unpack->size);
    return gpu_launch(device, kernel,
                      bk_divide_up(listing.selection.groups, WARPS * listing.together), &listing);
}
