/* The socket to the supervisor, and the order in which commands are obeyed.
 *
 * That is the order sent, except that while an ordinary job waits for the device, quick jobs go
 * past it on the urgent lane and other commands are put aside. The supervisor's locks make any two
 * jobs that a worker holds independent.
 *
 * An ordinary job's Done is wholly in the socket before the next begins. So a worker that dies has
 * either told the supervisor of that job's end, or still has its journal on the page. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include "daemon/common/text.h"
#include "daemon/worker/worker.h"

enum {
    REST_AFTER_NS = 999999999,
    LOOK_EVERY_NS = 1000000, /* At the socket, which alone shows the end of the stream. */
    PASS_AFTER_NS = 30000,   /* A job shorter than this is not worth passing. */
    NAP_AFTER_NS = 5000000,
    NAP_NS = 50000,
};

typedef struct aside {
    frame_arena arena;
    const worker_command *command;
    frame frame;
    int fd;
    struct aside *prev, *next;
    uint8_t payload[];
} aside;

static frame_reader reader;
static mailbox outbox;
static aside *put_aside;
static bool ended; /* The supervisor has closed the socket. */

static bool await(short events, long timeout_ns) {
    struct pollfd socket = {.fd = WORKER_SOCKET_FD, .events = events};
    const struct timespec timeout = {.tv_nsec = timeout_ns};
    return ppoll(&socket, 1, timeout_ns < 0 ? NULL : &timeout, NULL) != 0;
}

static _Noreturn void cannot_report(int rc) {
    if (rc != -EPIPE && rc != -ECONNRESET)
        log_line("cannot report to the supervisor: %s", strerror(-rc));
    _exit(EXIT_FAILURE);
}

void queue_report(frame_writer *queue, const worker_report *report, const void *payload,
                  size_t size, int fd) {
    if (self.listener != NULL) {
        self.listener(report);
        return;
    }
    const int rc = report_put(queue, report, payload, size, fd);
    if (rc != 0)
        cannot_report(rc);
}

void commands_open_mailboxes(void) {
    frame_use_mailbox(&reader, page_mailbox(self.page, MAILBOX_REQUESTS));
    reader.polls = self.poll_ns > 0;
    outbox = page_mailbox(self.page, MAILBOX_REPLIES);
}

void send_reports(frame_writer *queue) {
    int rc;
    queue->mailbox = outbox;
    while ((rc = frame_send(queue, WORKER_SOCKET_FD)) == -EAGAIN)
        await(POLLOUT, -1);
    if (rc != 0)
        cannot_report(rc);
}

void send_report(const worker_report *report, const void *payload, size_t size, int fd) {
    static frame_writer writer;
    queue_report(&writer, report, payload, size, fd);
    send_reports(&writer);
}

void send_trace(const bk_trace *trace) {
    const trace_report said = {page_job(self.page), trace->kernel, trace->shape, trace->form};
    send_report(&(worker_report){REPORT_TRACE, .trace = said}, trace->code, trace->size, -1);
}

void give_up(const char *why) {
    send_report(&(worker_report){REPORT_FAULT, .fault = why}, NULL, 0, -1);
    _exit(EXIT_FAILURE);
}

/* Never blocks on the socket. Returns NULL if no whole command has come. */
static const worker_command *try_command(frame_arena *arena, frame *from) {
    int rc;
    while ((rc = frame_next(&reader, from)) == 0) {
        quick_flush();
        const ssize_t size = frame_receive(&reader, WORKER_SOCKET_FD);
        ended = size == 0 || size == -ECONNRESET;
        if (ended || size == -EAGAIN)
            return NULL;
        if (size < 0)
            give_up(strerror((int)-size));
    }
    const worker_command *command = rc > 0 ? command_unpack(arena, from) : NULL;
    if (command == NULL)
        give_up("the supervisor sent a bad command");
    return command;
}

/* Only these have one. For another command this could take the fd of a later frame. */
static int take_fd(const worker_command *command) {
    return command != NULL && (command->kind == COMMAND_SETUP || command->kind == COMMAND_ATTACH)
               ? frame_take_fd(&reader)
               : -1;
}

static void poll_mailbox(uint64_t idle_since, uint64_t now) {
    const uint64_t look_at = now + LOOK_EVERY_NS;
    for (; now < look_at && now - idle_since < self.poll_ns && !frame_is_due(&reader);
         now = clock_now())
        if (now - idle_since > YIELD_AFTER_NS)
            sched_yield();
}

const worker_command *next_command(frame *from, int *fd) {
    static frame_arena arena;
    const worker_command *command;
    for (uint64_t idle_since = 0; (command = try_command(&arena, from)) == NULL && !ended;) {
        const uint64_t now = clock_now();
        idle_since = idle_since != 0 ? idle_since : now;
        if (now - idle_since < self.poll_ns) {
            poll_mailbox(idle_since, now);
        } else if (!await(POLLIN, REST_AFTER_NS)) {
            if (self.main.device != NULL) {
                journal_shrink();
                mappings_rest();
            }
            await(POLLIN, -1);
        }
    }
    *fd = take_fd(command);
    return command;
}

static bool is_quick(const worker_command *command) {
    return command->kind == COMMAND_JOB && command->job.quick;
}

static void obey(const worker_command *command, const frame *from, int fd) {
    atomic_fetch_add_explicit(&self.page->commands, 1, memory_order_relaxed);
    if (is_quick(command)) {
        quick_run(&command->job, from, &self.main);
        return;
    }
    quick_flush();
    if (command->kind == COMMAND_JOB)
        job_run(&command->job, from);
    else if (command->kind == COMMAND_ATTACH)
        mapping_attach(&command->attach, fd);
    else if (command->kind == COMMAND_DETACH)
        mapping_detach(command->detach);
    else
        give_up("the supervisor sent an unknown command");
}

void obey_commands(void) {
    frame from;
    int fd;
    for (const worker_command *command; (command = next_command(&from, &fd)) != NULL;) {
        obey(command, &from, fd);
        while (put_aside != NULL) {
            aside *later = put_aside;
            DL_DELETE(put_aside, later);
            obey(later->command, &later->frame, later->fd);
            frame_arena_free(&later->arena);
            free(later);
        }
    }
}

/* Runs the next command if it is a quick job, or puts it aside. Returns false if none has come. */
static bool pass_or_put_aside(void) {
    static frame_arena arena;
    frame from;
    const worker_command *command = try_command(&arena, &from);
    if (command != NULL && is_quick(command)) {
        quick_run(&command->job, &from, &self.urgent);
    } else if (command != NULL) {
        aside *later = must_allocate(sizeof *later + from.payload_size);
        *later = (aside){.arena = arena, .command = command, .fd = take_fd(command)};
        later->frame.payload = memcpy(later->payload, from.payload, from.payload_size);
        later->frame.payload_size = from.payload_size;
        arena = (frame_arena){0};
        DL_APPEND(put_aside, later);
    }
    return command != NULL;
}

void let_quick_jobs_pass(const job *work) {
    while (!work->order->alone && !ended && bk_is_busy(self.main.device)) {
        const uint64_t age = clock_now() - work->began;
        if (age > PASS_AFTER_NS && !pass_or_put_aside() && age > NAP_AFTER_NS)
            await(POLLIN, NAP_NS);
    }
    quick_flush();
}

void await_supervisor(const job *work) {
    atomic_fetch_add_explicit(&self.page->commands, 1, memory_order_relaxed); /* It is not hung. */
    while (!work->order->alone && pass_or_put_aside())
        continue;
    if (ended) /* The page must stay as it is, for the next supervisor. */
        _exit(EXIT_FAILURE);
    await(work->order->alone ? 0 : POLLIN, NAP_NS);
}
