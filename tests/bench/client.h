/* What the benchmark's C clients share. */
#ifndef BULKHEAD_TESTS_BENCH_CLIENT_H
#define BULKHEAD_TESTS_BENCH_CLIENT_H

#include <bulkhead.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static inline void require(bool condition, const char *problem) {
    if (!condition) {
        fprintf(stderr, "the benchmark's client failed: %s\n", problem);
        _exit(1);
    }
}

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Waits for a result, which must be size bytes at output, and frees it. */
static inline void finish(bh_result *result, const void *output, size_t size) {
    while (bh_wait(result, -1) == BH_PENDING)
        continue;
    require(bh_result_status(result) == BH_OK, bh_result_error(result));
    const bh_array *array = bh_result_array(result, 0);
    require(size == 0 ||
                (array != NULL && bh_array_data(array) == output && bh_array_bytes(array) == size),
            "the result is not in the shared buffer");
    bh_result_free(result);
}

#endif
