/* The page that a worker shares with the supervisor, and that outlives the worker.
 *
 * It says how far the worker had got at any instant, which messages cannot: the job it is in,
 * whether it is advancing, and what undoes that job's writes. The supervisor checks what it reads
 * here, since a worker that faults may have stored anything. */
#ifndef BULKHEAD_COMMON_PAGE_H
#define BULKHEAD_COMMON_PAGE_H

#include <stdatomic.h>
#include <stddef.h>

#include "kernels/kernels.h"

enum {
    PAGE_VERSION = 1, /* Of this layout, the journal's records and worker.proto. */
    PAGE_WITHDRAWALS = 1024,
    JOURNAL_MAX_RECORDS = 1024,
    JOURNAL_COUNT_BITS = 16,
    JOURNAL_COMMITTED = 1 << 15, /* In place of a count: the write must be finished, not undone. */
    WORKER_SOCKET_FD = 3,
};

/* The old values of some elements of an array, kept densely in a piece of journal memory. Element q
 * of row r belongs at origin + offsets[r] + sum of q[d] * stride[d], in elements. A record with no
 * rows is one row with no offsets. Storing them again is harmless, so an undo can be repeated. */
typedef struct {
    uint64_t array, piece;         /* Memory ids. */
    int64_t offsets_at, values_at; /* In bytes, within the piece. */
    int64_t origin, rows;
    int32_t element_size, rank;
    int64_t shape[BK_MAX_RANK], stride[BK_MAX_RANK];
} journal_record;

typedef struct {
    /* Written by the supervisor. */
    uint32_t version;
    uint64_t first_memory; /* The worker numbers the memory that it creates from here. */
    /* A job must stop if its sequence is in its slot. The supervisor stores here and then loads
     * position, and the worker does the reverse. So a job not yet seen to have begun never will. */
    _Atomic uint64_t withdrawn[2][PAGE_WITHDRAWALS]; /* Of ordinary jobs, and of quick ones. */

    /* Written by the worker. */
    bk_counters counters;
    _Atomic uint64_t commands;     /* How many it has taken up. */
    _Atomic uint64_t began_ns;     /* When the latest ordinary job began. */
    _Atomic uint64_t launched_ns;  /* When the user's kernel that is running began, or 0. */
    _Atomic uint64_t latest_quick; /* The sequence of the latest quick job begun. */
    _Atomic bool signalled;        /* It dies of a fault's signal, but another process sent it. */
    /* The latest ordinary job's sequence, above the count of its records: one word, so that they
     * agree. A record is counted once its values are in place, and before any of its elements
     * changes. */
    _Atomic uint64_t position;
    journal_record records[JOURNAL_MAX_RECORDS];
} worker_page;

static inline uint64_t page_job(const worker_page *page) {
    return page->position >> JOURNAL_COUNT_BITS;
}

static inline size_t page_record_count(const worker_page *page) {
    return page->position & (JOURNAL_COMMITTED - 1);
}

static inline bool page_committed(const worker_page *page) {
    return (page->position & JOURNAL_COMMITTED) != 0;
}

static inline _Atomic uint64_t *page_withdrawal(worker_page *page, bool quick, uint64_t sequence) {
    return &page->withdrawn[quick][sequence % PAGE_WITHDRAWALS];
}

#endif
