/* A worker: one process, one device context, and one ordinary job at a time.
 *
 * It owns nothing that matters. Arrays and the journal are held by the supervisor, so a worker that
 * is in any doubt exits, and another takes its place. */
#ifndef BULKHEAD_WORKER_WORKER_H
#define BULKHEAD_WORKER_WORKER_H

#include "daemon/common/base.h"
#include "daemon/common/messages.h"
#include "daemon/common/page.h"

/* Device memory, or a client's buffer, as this process has mapped it. */
typedef struct mapping {
    uint64_t id;
    int64_t size;
    bk_mapping device; /* Where tasks address it. For a buffer, both are the same. */
    void *host;        /* A buffer, as this thread addresses it. */
    char *failure;     /* Why it could not be mapped, or NULL. */
    int fd;            /* Held only from its creation until the supervisor has it. */
    memory_use use;
    struct mapping *parent;    /* Of an extension, which is mapped as a piece of that. */
    struct mapping *extension; /* An array's first, or an extension's next. */
    index_state built;         /* The last index that a reader built of it here, */
    uint64_t built_for;        /* and the version that it had. */
    struct mapping *next;
    UT_hash_handle hh;
} mapping;

/* Pinned memory that payloads pass through. */
typedef struct {
    uint8_t *host, *address;
    int64_t size;
} staging;

/* Where a job runs. Tasks on the urgent lane overtake those on the main one. */
typedef struct {
    bk_device *device;
    staging in, out, mailbox;
    staging lists;      /* What the evaluator has worked out for its tasks to read. */
    int64_t lists_used; /* By the running job, or by the whole batch of quick ones. */
} lane;

enum { MOST_SHARING = 128, JOB_SLOTS = MOST_SHARING + 2 };

typedef struct {
    const job_order *order;
    lane *lane;
    const frame *frame; /* Valid until its first wait. */
    uint64_t began;
    int slot;            /* Jobs that are evaluated at once have different ones, below JOB_SLOTS. */
    uint64_t next_pause; /* Until then, it lets no quick job run in its tasks' pauses. */
    error_code code;     /* Its first failure, or 0. */
    char message[640];
    char *long_message; /* If set, it is sent instead. */
    bool committed;     /* Its write must be finished, whatever happens. */
    int64_t log_space;  /* What the supervisor has granted for its patches. */
    bool bad_index;     /* Met by a task, and not yet told to the evaluator. */
    int allocations;    /* The extensions and indexes that it has made. */
    unsigned reused;    /* A bit for each of its query's reusable memories that it has taken. */
} job;

/* Such a job writes nothing, is waited for with others, and is handed back in any trouble. */
static inline bool runs_in_company(const job *work) {
    return work->order->quick || work->order->shared_room > 0;
}

/* main.c */

extern struct worker {
    lane main, urgent;
    bk_info info;
    worker_page *page;
    pace pace;
    bool sandbox;
    job *passable; /* The ordinary job that is running, if quick jobs may run in its tasks' pauses.
                    */
    void (*listener)(const worker_report *report); /* In a replay, in place of the socket. */
} self;

void worker_open(int ordinal, int threads, const char *cache_dir); /* self.page has been set. */
void worker_close(void);

/* link.c */

typedef struct {
    const worker_command *command; /* In an arena. */
    frame frame;                   /* Valid until the next link_receive. */
    int fd;                        /* Or -1. Whoever runs the command owns it. */
} received_command;

void link_open_mailboxes(void); /* self has its page and pace, and has sent no report. */
bool link_receive(void);        /* Reads once, and never blocks. Returns whether any bytes came. */
bool link_take_command(frame_arena *arena, received_command *out); /* If a whole one has come. */
bool link_has_ended(void); /* The supervisor has closed the socket. */
/* Spins until there may be something to read, or its pace's window has passed since idle_since. */
void link_poll(uint64_t idle_since, uint64_t now);
/* As ppoll on the socket, with a timeout under a second, or -1. Returns false if that passed. */
bool link_sleep(short events, long timeout_ns);

void queue_report(frame_writer *queue, const worker_report *report, const void *payload,
                  size_t size, int fd);
/* Each returns once all is in the socket, where it outlives this process. */
void send_reports(frame_writer *queue);
void send_report(const worker_report *report, const void *payload, size_t size, int fd);
void send_trace(const bk_trace *trace); /* Of the latest ordinary job. */

/* Tells the supervisor that no task can store any more, so that it may hand on this worker's locks
 * at once. That is so only before the first job, and once the back end has said BK_LOST. */
_Noreturn void exit_fenced(const char *why);
/* At any other time. The supervisor then waits until the process has gone. */
_Noreturn void exit_unfenced(const char *what, const char *why);

/* loop.c */

typedef struct postponed_command {
    frame_arena arena;
    received_command received;
    struct postponed_command *prev, *next;
    uint8_t payload[];
} postponed_command;

/* The next command, if it has come and is a job that may share a scan in this much staging. */
postponed_command *loop_take_sharer(size_t in_room, size_t out_room);
void loop_free_command(postponed_command *command); /* Accepts NULL. */
bool loop_next_command(received_command *out); /* Waits. Returns false once the link has ended. */
void loop_run(void);                           /* Runs commands until then. */
/* Returns when the main lane's tasks are over, or at once if the job must run alone. */
void let_quick_jobs_pass(const job *work);
void pass_during_pause(void); /* The same for a back end that pauses: see bk_options. */
/* One short pause of a job that is waiting for the supervisor, in which quick jobs may run. */
void await_supervisor(const job *work);

/* jobs.c. Functions that take a job return false once they have noted a failure in it. */

void job_run(const job_order *order, const frame *from);
bool job_fail(job *work, error_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool job_check(job *work, bk_status status); /* Exits on BK_LOST. */
bool job_wanted(job *work);                  /* False if the supervisor has withdrawn it. */
bool job_start(job *work, const bk_task *task);
bool job_copy(job *work, void *to, const void *from, int64_t size);
bool job_wait(job *work);
/* Adds a result to the payload. Returns where tasks must put it, or NULL if it does not fit. */
void *job_place_in_payload(const job *work, placed_array *result, int64_t *payload_size);
/* Sends done, or else the job's failure. The payload is the first bytes of its lane's out. */
void job_finish(job *work, const job_done *done, size_t payload_size);

/* quick.c */

void quick_run(const job_order *order, const frame *from, lane *on);
void quick_report(const job *work, const worker_report *report, size_t payload_size);
void quick_flush(void); /* Finishes the batch, if there is one. */

/* shared_scan.c */

void shared_scan_run(const job_order *order, const frame *from);
bool shared_scan_join(job *work, const bk_task *task); /* In place of job_start, for a search. */
void shared_scan_spoil(void); /* Something went wrong, and it may be any member's doing. */
void shared_scan_report(job *work, const worker_report *report, size_t payload_size);

/* evaluate.c */

void evaluate(job *work);

/* plans.c. The variables are the order's, bound to their addresses, and each has an index or none.
 */

typedef struct plan plan;

typedef struct {
    size_t size;
    uint8_t bytes[512];
} plan_key;

/* Returns NULL if none has been kept. It fills the key in either case. */
plan *plan_find(const query_order *order, const bq_variable *variables, const bq_index *indexes,
                plan_key *key);
/* For an evaluation that has read no data, and has done nothing but run this map. */
void plan_keep(const plan_key *key, const bq_variable *variables, const bq_index *indexes,
               size_t count, const bq_array *result, const bk_map *map);
/* Makes the calls to the engine that it made. */
bq_status plan_run(plan *kept, const bq_variable *variables, const bq_index *indexes,
                   const bq_engine *engine, void *context);

/* kernel.c */

void kernel_run(job *work);
void kernel_hide_output(void);
/* Has this code stand for that source. Takes the source and what the code holds. */
const bk_code *kernel_remember(char *source, const char *entry, const bk_code *code);

/* crash_replay.c. Returns an exit status. */

int replay(const char *path, int ordinal);

/* mappings.c */

void mappings_open(void);
void mappings_close(void);
void mapping_attach(const attach_order *attach, int fd); /* Takes the fd. */
void mapping_detach(uint64_t id);                        /* Accepts one that is gone. */
bool mapping_exists(uint64_t id); /* Whether mapping_find would succeed. It then needs no job. */
mapping *mapping_find(job *work, uint64_t id);
mapping *mapping_find_variable(job *work,
                               const variable_order *variable); /* With its extensions. */
int64_t mapping_room(const job *work); /* What arrays may still take, if all scratch is idle. */
/* Adds new device memory to the end of an array, whose addresses may change. */
bool mapping_extend(job *work, mapping *array, int64_t size);
void mapping_cut(mapping *array, int kept); /* Unmaps all its extensions but the first few. */
/* New device memory within the job's ceiling. Only the journal may use the reserve. */
mapping *mapping_create(job *work, int64_t size, bool journal);
/* Memory that the job was offered and that suits an array of this size, or else as that does. */
mapping *mapping_for_array(job *work, int64_t size);
void mapping_discard(const mapping *memory); /* Of an array that was never announced. */
/* Hands new memory to the supervisor, for a job or else as a piece of the journal. It stays mapped.
 */
void mapping_announce(const job *work, mapping *memory);
/* Gives the scratch pool what the job's ceiling leaves. */
void mappings_budget(const job *work);
void mappings_rest(void);                    /* Gives back idle scratch. */
void mappings_exempt(const mapping *memory); /* Leaves it out of every budget, for good. */

/* growth.c */

bool growth_reserve(job *work, mapping *array, int64_t size); /* Makes it at least this large. */
/* Whether an array that shrinks to this size should move, since that frees much of its memory. */
bool growth_prefers_copy(const job *work, const mapping *array, int64_t size);
/* Hands over the job's extensions that hold any of the first `size` bytes, and frees its others. */
void growth_finish(const job *work, mapping *array, int old_extensions, int64_t size);

/* indexes.c */

/* A stored array that is not empty, and its index, during one job. */
typedef struct {
    const variable_order *order;
    const bq_array *array; /* As it is now. */
    mapping *memory;
    index_state index;
    int64_t length; /* The index has the keys as they were when there were this many, */
    size_t records; /* and the journal had this many records. */
    bool withdrawn; /* An index of it is good only if the job commits. */
} indexed_keys;

void index_open(indexed_keys *keys, const variable_order *order, const bq_array *array,
                mapping *memory);
bq_index index_at_hand(const indexed_keys *keys); /* As it is, if there is one. */
/* Builds it or brings it up to date. It is none if there is no room. */
bool index_get(job *work, indexed_keys *keys, bq_index *out);
/* Brings it up to date or drops it. A job must do that for each array before it succeeds, */
bool index_follow(job *work, indexed_keys *keys);
void index_offer(const job *work, const indexed_keys *keys); /* and then this before its Done. */

/* redo_record.c */

bool redo_record_save(job *work);

/* capture.c */

/* An array that has a name once the job has succeeded. */
typedef struct {
    const mapping *memory;
    int64_t size, old_size;
    uint32_t slot; /* The variable of that name. */
    bool is_new;   /* It had none before, so all of it is captured. */
} changed_array;

/* Before a write that cannot be undone: secures the disk space for its patches. */
bool capture_reserve(job *work, const journal_record *record);
/* Once a job's tasks are over: sends its patches, or adds them to the payload of its Done. */
bool capture_changes(job *work, const changed_array *arrays, size_t count, job_done *done,
                     int64_t *payload_size);

/* journal.c */

void journal_open(void);
/* Keeps the old values of a region that is addressed through the array's writable mapping. */
bool journal_save(job *work, const mapping *array, const bk_region *region, bk_undo *later);
/* In place of that: if this worker dies, the job must be run again. */
bool journal_commit(job *work, const mapping *array, const bk_region *region);
/* Which elements the job has written. Those of a committed job come only if it is logged. */
const journal_record *journal_written(const job *work, size_t *count);
int64_t journal_row_elements(const journal_record *record);
/* Starts copying a record's elements from the array to dense values. The offsets and the values are
 * where tasks address them. */
bool journal_gather(job *work, const journal_record *record, const mapping *array,
                    const void *offsets, void *values);
/* Puts back what the records hold, latest first, and waits. They need not be aligned. */
bool journal_undo(job *work, const void *records, size_t count);
/* Undoes the writes of this worker's own job. */
void journal_roll_back(const job *work);
/* For a job that changes names or is logged, once its Done has been sent. Its records must stay on
 * the page until the supervisor has done its part, or a death between the two would leave half. */
void journal_await_acceptance(const job *work);
/* Frees what the job's records took, but for one piece. Call it once its Done has been sent. */
void journal_release(const job *work);
/* Frees that piece. Returns whether the job would have had more room without it. */
bool journal_shrink(void);

#endif
