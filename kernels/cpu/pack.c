/* Selections. After the total come a bit for each point, and then for each job the number of bits
 * that are set before it, so that jobs can list their points independently. */
#include "kernels/cpu/cpu.h"

typedef struct {
    int64_t points, jobs;
    uint64_t *bits;
    int64_t *before;
    int64_t *positions;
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

static void list_points(cpu_thread *thread, const void *context, int64_t job) {
    const selection *s = context;
    const int64_t end = bk_min(s->points, (job + 1) * CPU_JOB);
    int64_t *out = s->positions + s->before[job];
    (void)thread;
    for (int64_t at = job * CPU_JOB; at < end; at += 64)
        for (uint64_t word = s->bits[at / 64]; word != 0; word &= word - 1)
            *out++ = at + __builtin_ctzll(word);
}

void cpu_unpack(bk_device *device, const bk_unpack *unpack) {
    selection s = selection_at(unpack->selection, unpack->points);
    s.positions = unpack->positions;
    cpu_parallel(device, NULL, s.jobs, list_points, &s);
}
