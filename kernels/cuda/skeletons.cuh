/* Map, reduce and pack, around a program P that is either interpreted or generated. Both tiers give
 * the same bits because they share these and the ops. P has:
 *
 *   Index, Value   An unsigned type with room for twice the points, and the type of a result.
 *   LANES          Consecutive points that a thread evaluates together. It divides the last axis,
 *                  unless that is the only one: then the points left over are evaluated singly.
 *   UNROLL         How many such groups a thread loads before it uses any.
 *   ONE_AXIS       Whether points can be left over.
 *   evaluate       Results for U groups of N points: UNROLL of LANES, or 1 of 1.
 *   store          For a map.
 *   OUTPUTS, across, run, fold, finish
 *                  For a reduction. OUTPUTS is LANES if it works across outputs, and otherwise 1.
 *
 * A branch would keep one group's loads from overlapping the next's. So a thread that has run out
 * of points evaluates a valid one again, and ignores all that comes of it. */
#ifndef BULKHEAD_KERNELS_CUDA_SKELETONS_CUH
#define BULKHEAD_KERNELS_CUDA_SKELETONS_CUH

#ifndef __CUDACC_RTC__
#include "kernels/cuda/common.cuh"
#endif

#define GPU_EACH_LANE(lanes) GPU_EACH(u, U) GPU_EACH(i, lanes) /* In generated code. */

template <class Value, int N>
struct Result {
    Value values[N];
    int64_t at; /* Where a map stores them, or BK_MISSING. */
    bool bad_index;
};

/* A point's number in C order. In a reduction it is also so many steps along the fold from the
 * point numbered `origin`, which spares the divisions if the fold is one axis. The thread will soon
 * be `ahead` steps along, which is still within the fold. */
template <class Index>
struct Place {
    Index number, origin, steps, ahead;
};

/* Coordinates. Only the interpreter has a rank below RANK. */
template <class Index, int RANK>
struct Point {
    Index along[RANK];
    int rank;

    GPU_INLINE void move_to(const gpu_job &job, Index point, int axes = RANK) {
        rank = axes;
        for (int axis = rank - 1; axis > 0; axis--) {
            along[axis] = point % job.axes[axis - 1];
            point = point / job.axes[axis - 1];
        }
        along[0] = point;
    }

    /* The operand's strides are zero but for the axes that have a bit in `axes`. */
    GPU_INLINE int64_t in(const bk_operand &operand, unsigned axes = ~0u, int lane = 0) const {
        int64_t at = lane * operand.stride[rank - 1];
        for (int axis = 0; axis < rank; axis++)
            if (axes >> axis & 1)
                at += int64_t(along[axis]) * operand.stride[axis];
        return at;
    }
};

/* Elements that move in one instruction. */
template <class T, int N>
struct alignas(N == 1 ? alignof(T) : N * sizeof(T)) Vector {
    T lanes[N];
};

/* The same, as loaded. Bytes stay in words, or the compiler spends several instructions on each. */
template <class T, int N, bool IN_WORDS = sizeof(T) == 1 && N >= 4>
struct Loaded : Vector<T, N> {
    GPU_INLINE T operator[](int lane) const {
        return this->lanes[lane];
    }
};

template <class T, int N>
struct Loaded<T, N, true> : Vector<uint32_t, N / 4> {
    GPU_INLINE T operator[](int lane) const {
        return T(this->lanes[lane / 4] >> lane % 4 * 8);
    }
};

template <class A, class B>
GPU_INLINE A first_of(A a, B) {
    return a;
}

GPU_INLINE int64_t moved(int64_t at, int64_t offset) {
    return offset == BK_MISSING ? BK_MISSING : at + offset;
}

template <class T, int N>
GPU_INLINE Loaded<T, N> fetch(const bk_operand &operand, int64_t at, int64_t offset = 0) {
    Loaded<T, N> vector = {};
    if (offset != BK_MISSING)
        vector = *reinterpret_cast<const Loaded<T, N> *>(static_cast<const T *>(operand.data) +
                                                         (at + offset));
    return vector;
}

template <class T>
GPU_INLINE void prefetch(const bk_operand &operand, int64_t at) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T *>(operand.data) + at));
}

template <class T, int N>
GPU_INLINE void put(void *data, int64_t at, const Vector<T, N> &vector) {
    *reinterpret_cast<Vector<T, N> *>(static_cast<T *>(data) + at) = vector;
}

template <class T, int N>
GPU_INLINE void put_anywhere(void *data, int64_t at, const Vector<T, N> &vector) {
    if (uint64_t(data) % alignof(Vector<T, N>) == 0) {
        put(data, at, vector);
        return;
    }
    GPU_EACH(lane, N) {
        static_cast<T *>(data)[at + lane] = vector.lanes[lane];
    }
}

GPU_INLINE int64_t index_step(const bk_step &step, int bounds, bool is_unsigned, int64_t index,
                              int64_t base, bool &bad_index) {
    const int64_t position = bk_bound(bounds, is_unsigned, index, step.length);
    bad_index |= position < 0 && bk_bounds_fail(bounds);
    return bk_offset(base, position, step.stride);
}

template <class Before>
GPU_INLINE int64_t search_step(const bk_step &step, Before before) {
    int64_t low = 0, high = step.length;
    while (low < high) {
        const int64_t middle = (low + high) >> 1;
        if (before(middle * step.stride))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

GPU_INLINE int64_t probe_step(const bk_step &step, const bk_operand &table, int64_t key) {
    return bk_look_up(static_cast<const bk_slot *>(table.data), step.length, key, step.stride);
}

GPU_INLINE void report(const gpu_job &job, bool bad_index) {
    if (bad_index)
        job.signals->bad_index = 1;
}

/* The number of a thread's uth group of points. */
template <class P>
GPU_INLINE typename P::Index group_number(int u) {
    return (typename P::Index(blockIdx.x) * P::UNROLL + u) * GPU_BLOCK + threadIdx.x;
}

template <class P>
using Batch = Result<typename P::Value, P::LANES>[P::UNROLL];

template <class P>
GPU_INLINE void evaluate_groups(const gpu_job &job, typename P::Index groups, Batch<P> &results) {
    Place<typename P::Index> places[P::UNROLL];
    GPU_EACH(u, P::UNROLL) {
        places[u].number = lesser(group_number<P>(u), groups - 1) * P::LANES;
    }
    P::evaluate(job, places, results);
}

template <class P>
GPU_INLINE auto evaluate_one(const gpu_job &job, typename P::Index point) {
    const Place<typename P::Index> place = {point, 0, point}; /* Only where there is one axis. */
    Result<typename P::Value, 1> results[1];
    P::evaluate(job, &place, results);
    return results[0];
}

template <class P>
GPU_INLINE void run_map(const gpu_job &job) {
    using Index = typename P::Index;
    const Index groups = Index(job.points) / P::LANES;
    pulse_for_block(job.signals);
    Batch<P> results;
    evaluate_groups<P>(job, groups, results);
    bool bad_index = false;
    GPU_EACH(u, P::UNROLL) {
        const bool wanted = group_number<P>(u) < groups;
        bad_index |= wanted && results[u].bad_index;
        if (wanted && results[u].at != BK_MISSING)
            P::store(job, results[u]);
    }
    if constexpr (P::ONE_AXIS && P::LANES > 1) {
        if (group_number<P>(0) < Index(job.points) % P::LANES) {
            const auto last = evaluate_one<P>(job, groups * P::LANES + threadIdx.x);
            bad_index |= last.bad_index;
            if (last.at != BK_MISSING)
                P::store(job, last);
        }
    }
    report(job, bad_index);
}

GPU_INLINE bool is_set(bk_I value) {
    return value != 0;
}

GPU_INLINE bool is_set(bk_cell value) {
    return value.I != 0;
}

/* Writes every word of a selection's bits, including those past the last point. With no selection,
 * all that comes of it is the checks. */
template <class P>
GPU_INLINE void run_pack(const gpu_job &job) {
    using Index = typename P::Index;
    constexpr int SHARERS = 32 / P::LANES; /* Threads that make one word. */
    const Index groups = Index(job.points) / P::LANES;
    pulse_for_block(job.signals);
    if (group_number<P>(0) == 0 && job.selection.groups > 0)
        *job.selection.spans_counted = 0;
    Batch<P> results;
    evaluate_groups<P>(job, groups, results);
    uint32_t bits[P::UNROLL] = {};
    bool bad_index = false;
    GPU_EACH(u, P::UNROLL) {
        const bool wanted = group_number<P>(u) < groups;
        const auto &result = results[u];
        GPU_EACH(lane, P::LANES) {
            bits[u] |= uint32_t(is_set(result.values[lane])) << lane;
        }
        bits[u] = wanted ? bits[u] : 0;
        bad_index |= wanted && result.bad_index;
    }
    if constexpr (P::ONE_AXIS && P::LANES > 1) {
        uint32_t rest = 0;
        if (groups / (P::UNROLL * GPU_BLOCK) == blockIdx.x && groups % GPU_BLOCK == threadIdx.x) {
#pragma unroll 1
            for (Index point = groups * P::LANES; point < Index(job.points); point++) {
                const auto last = evaluate_one<P>(job, point);
                rest |= uint32_t(is_set(last.values[0])) << point % P::LANES;
                bad_index |= last.bad_index;
            }
        }
        GPU_EACH(u, P::UNROLL) {
            bits[u] |= group_number<P>(u) == groups ? rest : 0;
        }
    }
    report(job, bad_index);
    if (job.selection.groups == 0)
        return;
    GPU_EACH(u, P::UNROLL) {
        uint32_t word = bits[u] << threadIdx.x % SHARERS * P::LANES;
        if constexpr (P::LANES == 1)
            word = __ballot_sync(WHOLE_WARP, word != 0);
        else
            for (int apart = 1; apart < SHARERS; apart *= 2)
                word |= __shfl_xor_sync(WHOLE_WARP, word, apart);
        const Index place = group_number<P>(u) / SHARERS;
        if (threadIdx.x % SHARERS == 0 && place < Index(job.selection.groups) * 32)
            job.selection.bits[place] = word;
    }
}

/* The chunks that lie wholly in a range. The axis's last chunk may be short. */
template <class Index>
struct Chunks {
    Index first = 0, last = 0;

    Chunks() = default;

    GPU_INLINE Chunks(const gpu_fold &fold, Index begin, Index end) {
        const Index up = fold.chunk.value - 1;
        first = (begin + up) / fold.chunk;
        last = (end == Index(fold.length) ? end + up : end) / fold.chunk;
    }
};

/* One thread's share of a reduction: OUTPUTS neighbouring results, which its team shares. */
template <class P>
struct Folder {
    using Index = typename P::Index;
    using Value = typename P::Value;
    static constexpr int OUTPUTS = P::OUTPUTS;

    const gpu_job &job;
    const gpu_fold &fold;
    Value totals[OUTPUTS];
    Index member, team;
    uint32_t turns = 0;
    bool bad_index = false;

    static GPU_INLINE Value from_cell(const bk_cell &cell) {
        return *reinterpret_cast<const Value *>(&cell);
    }

    GPU_INLINE void add(int lane, Value value) {
        Value &total = totals[OUTPUTS > 1 ? lane : 0];
        total = P::fold(job, total, value);
    }

    GPU_INLINE void add_group(const Value (&values)[P::LANES], bool wanted) {
        Value before[OUTPUTS];
        GPU_EACH(lane, OUTPUTS) before[lane] = totals[lane];
        GPU_EACH(lane, P::LANES) add(lane, values[lane]);
        GPU_EACH(lane, OUTPUTS) totals[lane] = wanted ? totals[lane] : before[lane];
    }

    /* Folds every `every`th run of [begin, end), starting with the `first`th. */
    GPU_INLINE void fold_points(Index origin, Index begin, Index end, Index first, Index every) {
        const Index run = P::run(job), width = P::across(job) ? Index(fold.width.value) : 1;
        const Index step = every * run, whole = end - (end - begin) % run;
        for (Index i = begin + first * run; i < whole; i += P::UNROLL * step) {
            pulse_for_turn(job.signals, turns);
            for (Index within = 0; within < run; within += P::LANES) {
                Place<Index> places[P::UNROLL];
                GPU_EACH(u, P::UNROLL) {
                    const Index steps = (i + u * step < whole ? i + u * step : i) + within;
                    places[u] = {origin + steps * width, origin, steps,
                                 lesser(i + (2 * P::UNROLL - 1) * step, whole - 1)};
                }
                Batch<P> results;
                P::evaluate(job, places, results);
                GPU_EACH(u, P::UNROLL) {
                    bad_index |= results[u].bad_index;
                    add_group(results[u].values, i + u * step < whole);
                }
            }
        }
        if constexpr (P::ONE_AXIS) {
#pragma unroll 1
            for (Index i = whole; first == 0 && i < end; i++) {
                const auto last = evaluate_one<P>(job, origin + i);
                bad_index |= last.bad_index;
                add(0, last.values[0]);
            }
        }
    }

    GPU_INLINE void fold_result(Index result) {
        const Index length = fold.length, chunk = fold.chunk.value;
        const Index stride = fold.segment_stride.value, segments = fold.segments.value;
        Index output = result, segment = 0, place = 0, begin = 0, end = length;
        if (fold.first_pass) {
            const Index number = result / fold.per_segment;
            place = result % fold.per_segment;
            if (fold.owners != nullptr) {
                if (fold.owners[number] == 0)
                    return;
                segment = fold.owners[number] - 1;
            }
            output = (place / fold.segment_stride * segments + segment) * stride +
                     place % fold.segment_stride;
            begin = number * chunk;
            end = lesser(length, begin + chunk);
        } else if (fold.task.begin != nullptr) {
            const Index outer = output / fold.segment_stride;
            segment = outer % fold.segments;
            place = outer / fold.segments * stride + output % fold.segment_stride;
            begin = fold.task.begin[segment];
            end = fold.task.end[segment];
        } else {
            place = output;
        }
        const Index origin =
            P::across(job) ? output / fold.width * length * fold.width.value + output % fold.width
                           : output * length;

        /* The range is a head, whole chunks and a tail. One loop takes them all in turn, so that
         * the program's code is there only once. */
        const auto covered = fold.totals != nullptr && !fold.first_pass
                                 ? Chunks<Index>(fold, begin, end)
                                 : Chunks<Index>();
        const Index last = covered.last;
        Index next = covered.first, from = begin, to = end, first = member, every = team;
        bool tail = next < last;
        if (tail)
            to = next * chunk;
        for (next += member;;) {
            fold_points(origin, from, to, first, every);
            if (tail) {
                from = lesser(end, last * chunk);
                to = end;
                tail = false;
                continue;
            }
            for (; next < last && (!fold.owners || fold.owners[next] == segment + 1);
                 next += team) {
                GPU_EACH(lane, OUTPUTS) {
                    add(lane, from_cell(fold.totals[next * fold.per_segment.value + place + lane]));
                }
            }
            if (next >= last)
                return;
            from = next * chunk; /* An overlapping segment owns this one. */
            to = lesser(length, from + chunk);
            first = 0;
            every = 1;
            next += team;
        }
    }

    /* Leaves the team's totals with its first member. Members are `apart` threads apart. */
    GPU_INLINE void merge(Index apart) {
        __shared__ Value shared[OUTPUTS][GPU_BLOCK];
        for (Index half = team / 2; half > 0; half /= 2) {
            if (member >= half && member < 2 * half) {
                GPU_EACH(lane, OUTPUTS) {
                    shared[lane][threadIdx.x] = totals[lane];
                }
            }
            __syncthreads();
            if (member < half) {
                GPU_EACH(lane, OUTPUTS) {
                    add(lane, shared[lane][threadIdx.x + half * apart]);
                }
            }
        }
    }

    GPU_INLINE void run() {
        const int slot_bits = 8 - fold.team_bits;
        static_assert(GPU_BLOCK == 1 << 8);
        const Index slots = 1 << slot_bits;
        team = 1 << fold.team_bits;
        member = P::across(job) ? threadIdx.x >> slot_bits : threadIdx.x & (team - 1);
        const Index slot =
            P::across(job) ? threadIdx.x & (slots - 1) : threadIdx.x >> fold.team_bits;
        const Index result = (blockIdx.x * slots + slot) * OUTPUTS;
        const bool wanted = result < Index(fold.results);
        GPU_EACH(lane, OUTPUTS) {
            totals[lane] = from_cell(fold.task.identity);
        }
        if (wanted)
            fold_result(result);
        merge(P::across(job) ? slots : 1);
        if (wanted && member == 0 && fold.first_pass) {
            GPU_EACH(lane, OUTPUTS) {
                *reinterpret_cast<Value *>(&fold.totals[result + lane]) = totals[lane];
            }
        } else if (wanted && member == 0) {
            P::finish(job, result, totals);
        }
        report(job, bad_index);
    }
};

template <class P>
GPU_INLINE void run_reduce(const gpu_job &job) {
    pulse_for_block(job.signals);
    Folder<P>{job, job.fold}.run();
}

#endif
