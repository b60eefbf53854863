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

/* The program's values, if they are a dense array of bytes, as a mask is. Or NULL. */
static const uint8_t *bytes_of(const bk_program *program) {
    const bk_step *step = &program->steps[0];
    if (program->rank > 1 || program->step_count > 1 || step->kind != BK_LOAD)
        return NULL;
    const bk_operand *operand = &program->operands[step->operand];
    return bk_dtype_size(operand->dtype) == 1 && operand->stride[0] == 1 ? operand->data : NULL;
}

static void pack_points(cpu_thread *thread, const void *context, int64_t job) {
    const selection *s = context;
    const int64_t first = job * CPU_JOB, end = bk_min(s->points, first + CPU_JOB);
    const uint8_t *mask = bytes_of(thread->program);
    uint8_t flags[CPU_JOB];
    for (int64_t at = first, count; mask == NULL && at < end; at += count) {
        count = cpu_evaluate_next(thread, at, end);
        cpu_nonzero(flags + (at - first), cpu_result(thread), (int)count);
    }
    s->before[job] = cpu_pack_bits(s->bits + first / 64, mask != NULL ? mask + first : flags,
                                   (int)(end - first));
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
