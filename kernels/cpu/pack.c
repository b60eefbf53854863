/* Selections. After the total come a bit for each point, and then for each job the number of bits
 * that are set before it, so that jobs can list their points independently. */
#include "kernels/cpu/cpu.h"

typedef struct {
    int64_t points, jobs;
    uint64_t *bits;
    int64_t *before;
    const bk_unpack *unpack;
} selection;

static selection selection_at(const void *data, int64_t points) {
    uint64_t *bits = (uint64_t *)data + 1;
    return (selection){.points = points,
                       .jobs = bk_divide_up(points, CPU_JOB),
                       .bits = bits,
                       .before = (int64_t *)bits + bk_divide_up(points, 64)};
}

static void pack_points(cpu_thread *thread, const void *context, int64_t job) {
    const selection *s = context;
    const int64_t end = bk_min(s->points, (job + 1) * CPU_JOB);
    int64_t found = 0;
    uint64_t word = 0;
    for (int64_t at = job * CPU_JOB; at < end;) {
        int left = cpu_evaluate_next(thread, at, end);
        for (const int64_t *values = cpu_result(thread); left > 0;) {
            const int count = (int)bk_min(left, 64 - at % 64);
            word |= cpu_nonzero(values, count) << at % 64;
            values += count;
            left -= count;
            at += count;
            if (at % 64 == 0 || at == end) {
                s->bits[(at - 1) / 64] = word;
                found += __builtin_popcountll(word);
                word = 0;
            }
        }
    }
    s->before[job] = found;
}

void cpu_pack(bk_device *device, const bk_pack *pack) {
    const bk_program *program = pack->program;
    const selection s = selection_at(pack->selection, bk_points(program->shape, 0, program->rank));
    cpu_parallel(device, program, s.jobs, pack_points, &s);
    int64_t total = 0;
    for (int64_t job = 0; job < s.jobs; job++) {
        const int64_t found = s.before[job];
        s.before[job] = total;
        total += found;
    }
    *(int64_t *)pack->selection = total;
}

/* Inlined with a constant mode and size, each move is one instruction. */
static inline __attribute__((always_inline)) void move_points(const selection *s, int64_t job,
                                                              int mode, int64_t size) {
    const int64_t end = bk_min(s->points, (job + 1) * CPU_JOB), stride = s->unpack->from_stride;
    const char *from = s->unpack->from;
    char *to = s->unpack->to;
    int64_t j = s->before[job];
    for (int64_t at = job * CPU_JOB; at < end; at += 64) {
        for (uint64_t word = s->bits[at / 64]; word != 0; word &= word - 1, j++) {
            const int64_t p = at + __builtin_ctzll(word);
            if (mode == BK_POSITIONS)
                memcpy(to + j * size, &p, sizeof p);
            else if (mode == BK_COMPRESS)
                memcpy(to + j * size, from + p * size, size);
            else
                memcpy(to + p * size, from + j * stride * size, size);
        }
    }
}

static void unpack_points(cpu_thread *thread, const void *context, int64_t job) {
    const selection *s = context;
    (void)thread;
    if (s->unpack->mode == BK_POSITIONS) {
        move_points(s, job, BK_POSITIONS, 8);
        return;
    }
#pragma GCC unroll 5
    for (int bits = 0; bits < 5; bits++) {
        if (s->unpack->size == 1 << bits && s->unpack->mode == BK_COMPRESS)
            move_points(s, job, BK_COMPRESS, 1 << bits);
        else if (s->unpack->size == 1 << bits)
            move_points(s, job, BK_EXPAND, 1 << bits);
    }
}

void cpu_unpack(bk_device *device, const bk_unpack *unpack) {
    selection s = selection_at(unpack->selection, unpack->points);
    s.unpack = unpack;
    cpu_parallel(device, NULL, s.jobs, unpack_points, &s);
}
