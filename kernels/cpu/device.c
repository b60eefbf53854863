/* The CPU as a device: its threads, its scratch and the way into each kind of task. */
#include <inttypes.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/ordering.h"

enum { HUGE_PAGE = 2 << 20, COPIED_PER_JOB = 4 << 20, PAUSE_EVERY_NS = 1000000 };

static bk_status allocate(void *context, int64_t size, void **out) {
    (void)context;
    const bool huge = size >= 2 * HUGE_PAGE;
    if (size / sysconf(_SC_PAGESIZE) > sysconf(_SC_PHYS_PAGES) ||
        posix_memalign(out, huge ? HUGE_PAGE : 256, size) != 0)
        return bk_fail(BK_NO_MEMORY, "no memory for a temporary of %" PRId64 " bytes", size);
    if (huge)
        madvise(*out, size, MADV_HUGEPAGE);
    return BK_OK;
}

static void release(void *context, void *data) {
    (void)context;
    free(data);
}

static int count_cores(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                               : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

bk_status bk_open(const bk_options *options, bk_device **out) {
    const int count = options->urgent ? 1 : options->threads > 0 ? options->threads : count_cores();
    bk_device *device = malloc(sizeof *device);
    cpu_thread *threads = aligned_alloc(_Alignof(cpu_thread), count * sizeof *threads);
    if (device == NULL || threads == NULL) {
        free(device);
        free(threads);
        return bk_fail(BK_NO_MEMORY, "no memory for %d threads", count);
    }
    for (int i = 0; i < count; i++) {
        threads[i].progress = &options->counters->progress;
        threads[i].pause = i == 0 ? options->pause : NULL;
        threads[i].tiles = 0;
        threads[i].bad_index = false;
    }
    bk_counters uncounted = {0}; /* Starting is not work that anyone asked for. */
    *device = (bk_device){.counters = &uncounted,
                          .pool = {.allocate = allocate, .release = release, .limit = INT64_MAX},
                          .thread_count = count,
                          .threads = threads};
    const bk_status status = bk_probe(device);
    device->counters = options->counters;
    if (status == BK_OK)
        *out = device;
    else
        bk_close(device);
    return status;
}

void bk_close(bk_device *device) {
    if (device == NULL)
        return;
    bk_pool_clear(&device->pool);
    free(device->threads);
    free(device);
}

/* Finds the first "name: value" line of a file in /proc. value is untouched if there is none. */
static void read_field(const char *path, const char *name, char *value, size_t size) {
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return;
    char line[256];
    while (fgets(line, sizeof line, file) != NULL) {
        const char *text = strchr(line, ':');
        if (text != NULL && strncmp(line, name, strlen(name)) == 0) {
            text += strspn(text, ": ");
            snprintf(value, size, "%.*s", (int)strcspn(text, "\n"), text);
            break;
        }
    }
    fclose(file);
}

bk_status bk_describe(bk_device *device, bk_info *out) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    *out = (bk_info){.device = "cpu",
                     .model = "CPU",
                     .total = sysconf(_SC_PHYS_PAGES) * page,
                     .available = sysconf(_SC_AVPHYS_PAGES) * page,
                     .granularity = page};
    (void)device;
    read_field("/proc/cpuinfo", "model name", out->model, sizeof out->model);
    char kilobytes[32] = "";
    read_field("/proc/meminfo", "MemAvailable", kilobytes, sizeof kilobytes);
    out->available = bk_max(out->available, strtoll(kilobytes, NULL, 10) * 1024);
    struct utsname system;
    if (uname(&system) == 0)
        snprintf(out->driver, sizeof out->driver, "Linux %.56s", system.release);
    return BK_OK;
}

bk_status bk_probe(bk_device *device) {
    int64_t answer[BK_PROBE_POINTS];
    return bk_probe_with(device, answer, answer);
}

bk_pool *bk_pool_of(const bk_device *device) {
    return (bk_pool *)&device->pool;
}

typedef struct {
    const bk_program *program;
    cpu_job *job;
    const void *context;
    int64_t count, taken, finished;
    sem_t all_finished;
} job_list;

/* Returns how many it did. */
static int64_t take_jobs(cpu_thread *thread, job_list *list) {
    int64_t done = 0;
    if (list->program != NULL)
        cpu_prepare(thread, list->program);
    for (int64_t number;
         (number = __atomic_fetch_add(&list->taken, 1, __ATOMIC_RELAXED)) < list->count; done++) {
        list->job(thread, list->context, number);
        cpu_tick(thread);
    }
    return done;
}

/* The calling thread must go on pausing even when only the others have jobs left. */
static void pause_until_finished(const cpu_thread *thread, job_list *list) {
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += (until.tv_nsec + PAUSE_EVERY_NS) / 1000000000;
        until.tv_nsec = (until.tv_nsec + PAUSE_EVERY_NS) % 1000000000;
        if (sem_clockwait(&list->all_finished, CLOCK_MONOTONIC, &until) == 0)
            return;
        thread->pause();
    }
}

static void take_jobs_in_team(cpu_thread *thread, job_list *list) {
    const int64_t done = take_jobs(thread, list);
    if (done > 0 && __atomic_add_fetch(&list->finished, done, __ATOMIC_RELAXED) == list->count)
        sem_post(&list->all_finished);
    if (thread->pause != NULL)
        pause_until_finished(thread, list);
}

void cpu_parallel(bk_device *device, const bk_program *program, int64_t count, cpu_job *job,
                  const void *context) {
    job_list list = {program, job, context, .count = count};
    if (count <= 1 || device->thread_count == 1) {
        take_jobs(device->threads, &list);
        return;
    }
    sem_init(&list.all_finished, 0, 0);
    /* Always the whole team: libgomp ends the threads that a smaller one leaves out. */
#pragma omp parallel for num_threads(device->thread_count) schedule(static, 1)
    for (int i = 0; i < device->thread_count; i++)
        take_jobs_in_team(&device->threads[i], &list);
    sem_destroy(&list.all_finished);
}

static void copy_piece(cpu_thread *thread, const void *context, int64_t job) {
    const bk_copy *copy = context;
    const int64_t at = job * COPIED_PER_JOB;
    (void)thread;
    memcpy((char *)copy->to + at, (const char *)copy->from + at,
           bk_min(COPIED_PER_JOB, copy->size - at));
}

bk_status bk_run(bk_device *device, const bk_task *task) {
    if (task->kind != BK_COPY)
        bk_count(&device->counters->launches);
    switch (task->kind) {
    case BK_COPY:
        if (task->copy.size > 0)
            cpu_parallel(device, NULL, bk_divide_up(task->copy.size, COPIED_PER_JOB), copy_piece,
                         &task->copy);
        break;
    case BK_MAP:
        cpu_map(device, &task->map);
        break;
    case BK_REDUCE:
        return cpu_reduce(device, &task->reduce);
    case BK_PRODUCT:
        return cpu_product(device, task->product);
    case BK_BEST_ROWS:
        return cpu_search(device, task->search);
    case BK_SCATTER: {
        const bk_status status = bk_save_tiles(device, &task->scatter);
        return status != BK_OK ? status : cpu_scatter(device, &task->scatter);
    }
    case BK_PACK:
        cpu_pack(device, &task->pack);
        break;
    case BK_UNPACK:
        cpu_unpack(device, &task->unpack);
        break;
    case BK_SORT:
        return cpu_sort(device, &task->sort, NULL);
    case BK_TOP_K:
        return cpu_top_k(device, &task->sort);
    case BK_SCAN:
        return cpu_scan(device, &task->scan);
    case BK_HASH:
        return cpu_hash(device, &task->hash);
    case BK_REINDEX:
        cpu_reindex(device, &task->reindex);
        return BK_OK;
    }
    return BK_OK;
}

bool bk_is_busy(bk_device *device) {
    (void)device;
    return false;
}

bk_status bk_wait(bk_device *device, bool *bad_index) {
    *bad_index = false;
    for (int i = 0; i < device->thread_count; i++) {
        *bad_index |= device->threads[i].bad_index;
        device->threads[i].bad_index = false;
    }
    return BK_OK;
}
