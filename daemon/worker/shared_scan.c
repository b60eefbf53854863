/* Searches that are waiting together, and so share their scans.
 *
 * When a job that may share reaches its search task, that task is held, and the next job is
 * evaluated inside the engine's call, as far as its own search. The last one starts the searches,
 * merged where they can be. The evaluations then finish in reverse, and all share one wait. Nobody
 * waits for company: the crowd is whoever had arrived.
 *
 * Each member is an ordinary job that writes nothing. Like a quick job it never fails: in any
 * trouble it is handed back, and returns to run alone. */
#include "daemon/worker/worker.h"
#include "kernels/search.h"

enum {
    MOST_SCANS = 4, /* That one crowd waits for, where its searches cannot all be merged. */
    MOST_STACK = 2 << 20,
};

typedef struct {
    job work;
    lane lane;                  /* The main one, with a part of its staging. */
    postponed_command *command; /* NULL for the first, which the loop owns. */
    const bk_search *search;    /* While it is held. */
    int scan;
    worker_report report;
    size_t payload_size;
} member;

static struct {
    member members[MOST_SHARING];
    int count, scans;
    int64_t query_count; /* Of all the held searches. */
    size_t in_used, out_used;
    const char *stack_base;
    bool started, spoiled;
} crowd;

static void evaluate_member(const job_order *order, const frame *from, postponed_command *command) {
    member *m = &crowd.members[crowd.count++];
    *m = (member){.work = {order, &m->lane, from, clock_now(), .slot = crowd.count + 1},
                  .lane = self.main,
                  .command = command};
    m->lane.in.host += crowd.in_used;
    m->lane.in.address += crowd.in_used;
    m->lane.out.host += crowd.out_used;
    m->lane.out.address += crowd.out_used;
    m->lane.out.size = order->shared_room;
    m->lane.lists.size = 0;
    crowd.in_used += round_up((int64_t)from->payload_size, RESULT_ALIGNMENT);
    crowd.out_used += order->shared_room;
    self.page->position = order->sequence << JOURNAL_COUNT_BITS;
    if (job_wanted(&m->work))
        evaluate(&m->work);
    else
        job_finish(&m->work, NULL, 0);
}

static bool has_room(void) {
    const size_t stack = crowd.stack_base - (const char *)__builtin_frame_address(0);
    return crowd.count < MOST_SHARING && crowd.scans < MOST_SCANS && stack < MOST_STACK;
}

static bool admit_next(void) {
    postponed_command *next = has_room() ? loop_take_sharer(FRAME_MAX_PAYLOAD - crowd.in_used,
                                                            FRAME_MAX_PAYLOAD - crowd.out_used)
                                         : NULL;
    if (next != NULL)
        evaluate_member(&next->received.command->job, &next->received.frame, next);
    return next != NULL;
}

static int choose_scan(const bk_search *search) {
    for (const member *m = crowd.members; m < crowd.members + crowd.count; m++)
        if (m->search != NULL && bk_can_share_scan(m->search, search))
            return m->scan;
    return crowd.scans++;
}

static bool start_scan(job *work, int scan) {
    bk_search merged = {0};
    bk_query *queries = must_allocate(crowd.query_count * sizeof *queries);
    int64_t count = 0;
    for (const member *m = crowd.members; m < crowd.members + crowd.count; m++) {
        if (m->search == NULL || m->scan != scan)
            continue;
        merged = *m->search;
        memcpy(queries + count, merged.queries, merged.query_count * sizeof *queries);
        count += merged.query_count;
    }
    merged.queries = queries;
    merged.query_count = count;
    const bool ok = job_start(work, &(bk_task){BK_BEST_ROWS, .search = &merged});
    free(queries);
    return ok;
}

bool shared_scan_join(job *work, const bk_task *task) {
    if (crowd.started)
        return job_start(work, task);
    member *m = (member *)work;
    m->scan = choose_scan(task->search);
    m->search = task->search;
    crowd.query_count += task->search->query_count;
    while (!crowd.started && admit_next())
        continue;
    for (int scan = 0; !crowd.started && !crowd.spoiled && scan < crowd.scans; scan++)
        crowd.spoiled = !start_scan(work, scan);
    crowd.started = true;
    return !crowd.spoiled || job_fail(work, CODE(UNAVAILABLE), "the shared scan failed");
}

void shared_scan_spoil(void) {
    crowd.spoiled = true;
}

void shared_scan_report(job *work, const worker_report *report, size_t payload_size) {
    member *m = (member *)work;
    m->report = *report;
    m->payload_size = payload_size;
}

void shared_scan_run(const job_order *order, const frame *from) {
    static frame_writer dones;
    job *first = &crowd.members[0].work;
    crowd.count = crowd.scans = 0;
    crowd.query_count = 0;
    crowd.in_used = crowd.out_used = 0;
    crowd.started = crowd.spoiled = false;
    crowd.stack_base = __builtin_frame_address(0);
    atomic_store_explicit(&self.page->began_ns, clock_now(), memory_order_relaxed);
    self.passable = first;
    evaluate_member(order, from, NULL);
    job_wait(first);
    self.passable = NULL;

    const uint64_t share = (clock_now() - first->began) / (uint64_t)crowd.count;
    for (member *m = crowd.members; m < crowd.members + crowd.count; m++) {
        const uint64_t sequence = m->work.order->sequence;
        const bool stands = m->work.code == 0 && !crowd.spoiled;
        if (!stands)
            m->report = (worker_report){REPORT_DONE, .done = {sequence, .handed_back = true}};
        m->report.done.busy_ns = share;
        queue_report(&dones, &m->report, m->lane.out.host, stands ? m->payload_size : 0, -1);
        loop_free_command(m->command);
    }
    send_reports(&dones);
}
