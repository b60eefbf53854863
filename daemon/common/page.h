/* The page that a worker shares with the supervisor, and that outlives the worker.
 *
 * It says how far the worker had got at any instant, which messages cannot: the job it is in,
 * whether it is advancing, and what undoes that job's writes. The supervisor checks what it reads
 * here, since a worker that faults may have stored anything.
 *
 * Its first part can outlive the supervisor too, and be read by a later release. */
#ifndef BULKHEAD_COMMON_PAGE_H
#define BULKHEAD_COMMON_PAGE_H

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#include "kernels/kernels.h"
#include "proto/frame.h"

enum {
    JOURNAL_FORMAT = 1, /* Of the page's first part, and the pieces that its records describe. */
    PAGE_WITHDRAWALS = 1024,
    PAGE_MAILBOXES_SIZE = 512 << 10, /* Room for a few hundred jobs. */
    JOURNAL_MAX_RECORDS = 1024,
    JOURNAL_COUNT_BITS = 16,
    JOURNAL_COMMITTED = 1 << 15, /* In place of a count: the write must be finished, not undone. */
    WORKER_SOCKET_FD = 3,
};
#define PAGE_SETTLED UINT64_MAX

/* The signals that a job can bring on its worker, so that running it again may kill the next. */
static const int fault_signals[] = {SIGSEGV, SIGBUS,  SIGILL, SIGFPE,
                                    SIGABRT, SIGTRAP, SIGSYS, SIGXCPU};

/* The old values of some elements of an array, kept densely in a piece of journal memory. Element q
 * of row r belongs at origin + offsets[r] + sum of q[d] * stride[d], in elements. A record with no
 * rows is one row with no offsets, and a row at BK_MISSING is left out. Storing them again is
 * harmless, so an undo can be repeated. */
typedef struct {
    uint64_t array, piece; /* Memory ids. */
    int64_t piece_size;
    int64_t offsets_at, values_at; /* In bytes, within the piece. */
    int64_t origin, rows;
    int32_t element_size, rank;
    int64_t shape[BK_MAX_RANK], stride[BK_MAX_RANK];
} journal_record;

typedef struct {
    /* The first part. These are written by the supervisor. */
    uint32_t format;
    int32_t pid;
    uint64_t birth;        /* Of the process, which tells it from a later one with its pid. */
    _Atomic uint64_t kept; /* The page, and pieces up to this id, would outlive the supervisor. */
    _Atomic uint64_t accepted; /* The writes of jobs up to this sequence must never be undone. */

    /* And these by the worker. The position is the latest ordinary job's sequence, above the count
     * of its records: one word, so that they agree. A record is counted once its values are in
     * place, and before any of its elements changes. */
    _Atomic uint64_t position;
    uint64_t target;                     /* The memory that a committed write stores to. */
    uint32_t payload_size, message_size; /* Of its Request, which redo holds in this order. */
    journal_record records[JOURNAL_MAX_RECORDS];
    uint8_t redo[FRAME_MAX_PAYLOAD + 2 * FRAME_MAX_MESSAGE];

    /* The rest. These are written by the supervisor. */
    uint64_t first_memory; /* The worker numbers the memory that it creates from here. */
    /* A job must stop if its sequence is in its slot. The supervisor stores here and then loads
     * position, and the worker does the reverse. So a job not yet seen to have begun never will. */
    _Atomic uint64_t withdrawn[2][PAGE_WITHDRAWALS]; /* Of ordinary jobs, and of quick ones. */
    /* The latest job whose request for disk space has been answered, and 0 or why it was refused.
     */
    _Atomic uint64_t space_answered;
    _Atomic int space_error;
    _Atomic uint64_t parts_logged; /* How many of the worker's parts no longer take memory. */

    /* And these by the worker. */
    bk_counters counters;
    _Atomic uint64_t commands;     /* How many it has taken up. */
    _Atomic uint64_t began_ns;     /* When the latest ordinary job began. */
    _Atomic uint64_t launched_ns;  /* When the user's kernel that is running began, or 0. */
    _Atomic uint64_t latest_quick; /* The sequence of the latest quick job begun. */
    _Atomic uint64_t mapped;       /* Bytes of device memory that it has mapped, */
    uint64_t scratch_held;         /* and that its scratch pool holds. */
    _Atomic uint64_t mapping_size; /* Of the memory that it is mapping or unmapping, or 0. */
    _Atomic bool signalled;        /* It dies of a fault's signal, but another process sent it. */

    _Alignas(mailbox_header) uint8_t mailboxes[PAGE_MAILBOXES_SIZE];
} worker_page;

_Static_assert(sizeof(journal_record) == 64 + 16 * 16 && offsetof(worker_page, records) == 56 &&
                   offsetof(worker_page, redo) == 56 + 1024 * sizeof(journal_record),
               "another layout needs another JOURNAL_FORMAT, and a reader for this one");

static inline uint64_t page_job(const worker_page *page) {
    return page->position >> JOURNAL_COUNT_BITS;
}

static inline size_t page_record_count(const worker_page *page) {
    return page->position & (JOURNAL_COMMITTED - 1);
}

static inline bool page_committed(const worker_page *page) {
    return (page->position & JOURNAL_COMMITTED) != 0;
}

static inline mailbox page_mailbox(worker_page *page, mailbox_direction direction) {
    return mailbox_in(page->mailboxes, sizeof page->mailboxes, direction);
}

static inline _Atomic uint64_t *page_withdrawal(worker_page *page, bool quick, uint64_t sequence) {
    return &page->withdrawn[quick][sequence % PAGE_WITHDRAWALS];
}

#endif
