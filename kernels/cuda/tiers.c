/* The table of signatures, and the thread that compiles them.
 *
 * The table belongs to the thread of the device, which shares it with its urgent twin. The compiler
 * sees only the queue, and an entry is never evicted while it is there. The lock is not held while
 * compiling. */
#include "kernels/cuda/tiers.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum { MOST_ENTRIES = 1024, MOST_QUEUED = 64 };

typedef enum { INTERPRETED, QUEUED, COMPILED, REJECTED } tier;

typedef struct {
    UT_hash_handle hh;
    _Atomic tier tier; /* Stored last, by whoever changes the two that follow. */
    cudaLibrary_t library;
    cudaKernel_t kernel;
    int64_t cost;
    uint64_t last_use;
    gpu_signature signature;
} entry;

struct gpu_tiers {
    int devices, ordinal, architecture;
    char *cache_dir;
    bk_counters *counters;
    entry *table;
    uint64_t uses;

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    entry *queue[MOST_QUEUED];
    unsigned added, done;
    bool closing;
};

static _Thread_local gpu_tiers *latest; /* For an urgent device to find. */

static bk_status build(const gpu_tiers *tiers, entry *e) {
    void *cubin;
    const bk_status status =
        gpu_compile(&e->signature, tiers->architecture, tiers->cache_dir, tiers->counters, &cubin);
    if (status != BK_OK)
        return status;
    struct cudaFuncAttributes attributes;
    cudaError_t error = cudaSetDevice(tiers->ordinal);
    if (error == cudaSuccess)
        error = cudaLibraryLoadData(&e->library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    if (error == cudaSuccess)
        error = cudaLibraryGetKernel(&e->kernel, e->library, "generated");
    if (error == cudaSuccess) /* Loads it now, and not at its first launch. */
        error = cudaFuncGetAttributes(&attributes, e->kernel);
    free(cubin);
    return error == cudaSuccess
               ? BK_OK
               : bk_fail(BK_FAILED, "%s: %s", cudaGetErrorName(error), cudaGetErrorString(error));
}

static void *serve(void *context) {
    gpu_tiers *tiers = context;
    bool warned = false;
    pthread_mutex_lock(&tiers->lock);
    while (!tiers->closing) {
        if (tiers->done == tiers->added) {
            pthread_cond_wait(&tiers->changed, &tiers->lock);
            continue;
        }
        entry *e = tiers->queue[tiers->done % MOST_QUEUED];
        pthread_mutex_unlock(&tiers->lock);
        const bool built = build(tiers, e) == BK_OK;
        if (!built && !warned)
            fprintf(stderr, "cannot compile a program, so it stays interpreted: %s\n", bk_error());
        warned |= !built;
        pthread_mutex_lock(&tiers->lock);
        e->tier = built ? COMPILED : REJECTED;
        tiers->done++;
        pthread_cond_broadcast(&tiers->changed);
    }
    pthread_mutex_unlock(&tiers->lock);
    return NULL;
}

bk_status gpu_open_tiers(bk_device *device, const bk_options *options, int architecture) {
    if (options->urgent && latest != NULL) {
        latest->devices++;
        device->tiers = latest;
        return BK_OK;
    }
    gpu_tiers *tiers = malloc(sizeof *tiers);
    char *cache_dir = options->cache_dir != NULL ? strdup(options->cache_dir) : NULL;
    if (tiers != NULL && (cache_dir != NULL || options->cache_dir == NULL)) {
        *tiers = (gpu_tiers){.devices = 1,
                             .ordinal = options->ordinal,
                             .architecture = architecture,
                             .cache_dir = cache_dir,
                             .counters = options->counters,
                             .lock = PTHREAD_MUTEX_INITIALIZER,
                             .changed = PTHREAD_COND_INITIALIZER};
        if (pthread_create(&tiers->thread, NULL, serve, tiers) == 0) {
            device->tiers = latest = tiers;
            return BK_OK;
        }
    }
    free(tiers);
    free(cache_dir);
    return bk_fail(BK_NO_MEMORY, "cannot start the compiler's thread");
}

static void forget(bk_device *device, entry *e) {
    if (e->library != NULL) {
        gpu_drain(device);
        cudaDeviceSynchronize(); /* The twin may be running it. */
        cudaLibraryUnload(e->library);
    }
    HASH_DEL(device->tiers->table, e); /* NOLINT(clang-analyzer-unix.Malloc): uthash confuses it. */
    free(e);
}

void gpu_close_tiers(bk_device *device) {
    gpu_tiers *tiers = device->tiers;
    if (tiers == NULL || --tiers->devices > 0)
        return;
    if (latest == tiers)
        latest = NULL;
    pthread_mutex_lock(&tiers->lock);
    tiers->closing = true;
    pthread_cond_broadcast(&tiers->changed);
    pthread_mutex_unlock(&tiers->lock);
    pthread_join(tiers->thread, NULL);
    while (tiers->table != NULL)
        forget(device, tiers->table); /* NOLINT(clang-analyzer-unix.Malloc): the head moves. */
    free(tiers->cache_dir);
    free(tiers);
}

/* Unloading code waits for every stream, so an urgent device leaves that to the other. */
static bool make_room(bk_device *device) {
    entry *oldest = NULL;
    for (entry *e = device->tiers->table; e != NULL; e = e->hh.next)
        if (e->tier != QUEUED && !(device->urgent && e->library != NULL) &&
            (oldest == NULL || e->last_use < oldest->last_use))
            oldest = e;
    if (oldest != NULL)
        forget(device, oldest);
    return oldest != NULL;
}

/* NULL if there is no room. */
static entry *find_or_add(bk_device *device, const gpu_signature *signature) {
    gpu_tiers *tiers = device->tiers;
    const size_t size = offsetof(gpu_signature, steps) + signature->step_count * sizeof(gpu_step);
    entry *e;
    HASH_FIND(hh, tiers->table, signature, size, e);
    if (e != NULL)
        return e;
    if (HASH_COUNT(tiers->table) >= MOST_ENTRIES && !make_room(device))
        return NULL;
    e = calloc(1, sizeof *e);
    if (e == NULL)
        return NULL;
    e->signature = *signature;
    HASH_ADD(hh, tiers->table, signature, size, e); /* NOLINT(clang-analyzer-unix.Malloc) */
    if (e->hh.tbl != NULL)
        return e;
    free(e);
    return NULL;
}

/* If the queue is full, a later run asks again. */
static void enqueue(gpu_tiers *tiers, entry *e) {
    pthread_mutex_lock(&tiers->lock);
    if (tiers->added - tiers->done < MOST_QUEUED) {
        e->tier = QUEUED;
        tiers->queue[tiers->added++ % MOST_QUEUED] = e;
        pthread_cond_broadcast(&tiers->changed);
    }
    while (gpu_tier_policy.waits && e->tier == QUEUED)
        pthread_cond_wait(&tiers->changed, &tiers->lock);
    pthread_mutex_unlock(&tiers->lock);
}

bk_status gpu_find_kernel(bk_device *device, const gpu_signature *signature, int64_t points,
                          const void **kernel) {
    const gpu_policy *policy = &gpu_tier_policy;
    if (bk_tracer != NULL)
        gpu_trace_code(signature);
    entry *e = find_or_add(device, signature);
    *kernel = NULL;
    if (e == NULL)
        return BK_OK;
    e->last_use = ++device->tiers->uses;
    if (e->tier == INTERPRETED) {
        e->cost += bk_min(points, policy->threshold) + policy->launch_cost;
        if (e->cost >= policy->threshold)
            enqueue(device->tiers, e);
    }
    *kernel = e->tier == COMPILED ? e->kernel : NULL;
    return *kernel == NULL && policy->waits ? bk_fail(BK_FAILED, "a program did not compile")
                                            : BK_OK;
}
