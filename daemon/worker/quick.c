/* Quick jobs: small queries that write nothing and need no wait before their end, and checks.
 *
 * Those that have arrived together are started together, and share one wait and one write to the
 * socket. Their Dones are written out ahead, and thrown away if the wait finds a bad index. A quick
 * job never fails: in any trouble it is handed back, and returns as an ordinary job, which runs
 * alone and can say what was wrong. */
#include "daemon/worker/worker.h"

/* The first of a batch waits for the last, so a batch is cut short by count and by age. */
enum { MAX_BATCH = 32, MAX_AGE_NS = 100000 };

static struct {
    frame_writer dones;
    uint64_t sequences[MAX_BATCH], began;
    int count;
    lane *lane;
} batch;

static void hand_back(uint64_t sequence) {
    const worker_report report = {REPORT_DONE, .done = {sequence, .handed_back = true}};
    queue_report(&batch.dones, &report, NULL, 0, -1);
}

/* Empties the batch, and returns whether its Dones stand. */
static bool await_batch(void) {
    bool bad_index = false;
    const bk_status status = bk_wait(batch.lane->device, &bad_index);
    if (status == BK_LOST)
        exit_fenced(bk_error());
    const bool sound = status == BK_OK && !bad_index;
    if (!sound)
        frame_writer_free(&batch.dones);
    for (int i = 0; i < batch.count && !sound; i++)
        hand_back(batch.sequences[i]);
    batch.count = 0;
    return sound;
}

void quick_flush(void) {
    if (batch.count > 0)
        await_batch();
    if (frame_unsent(&batch.dones) > 0)
        send_reports(&batch.dones);
}

void quick_report(const job *work, const worker_report *report, size_t payload_size) {
    if (work->code != 0) {
        hand_back(work->order->sequence);
        return;
    }
    /* A payload must be there before it can be copied, so it ends the batch. */
    if (payload_size == 0 || await_batch())
        queue_report(&batch.dones, report, work->lane->out.host, payload_size, -1);
    if (payload_size > 0)
        quick_flush();
}

void quick_run(const job_order *order, const frame *from, lane *on) {
    job work = {.order = order, .frame = from, .lane = on, .began = clock_now(), .slot = 1};
    self.page->latest_quick = order->sequence;
    if (batch.count == 0) {
        batch.began = work.began;
        on->lists_used = 0;
    }
    batch.lane = on;
    batch.sequences[batch.count++] = order->sequence;
    if (job_wanted(&work) && order->kind == JOB_EVALUATE) {
        evaluate(&work);
    } else {
        if (order->kind == JOB_CHECK)
            mapping_find(&work, order->check);
        job_finish(&work, NULL, 0);
    }
    /* The next job with a payload would overwrite this one's. */
    if (batch.count == MAX_BATCH || from->payload_size > 0 || work.began - batch.began > MAX_AGE_NS)
        quick_flush();
}
