/* The worker's process: its start, its socket, and its end.
 *
 * A report is wholly in the socket before the next command is read. So a worker that dies has
 * either told the supervisor of a job's end, or still has that job's journal on its page. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/common/text.h"
#include "daemon/worker/worker.h"

enum { REST_AFTER_MS = 1000 };

struct worker self;

static frame_reader reader;
static frame_writer writer;
static frame_arena arena;
static uint64_t poll_ns;
static struct sigaction earlier_actions[NSIG];

static bool await(short events, int timeout_ms) {
    struct pollfd socket = {.fd = WORKER_SOCKET_FD, .events = events};
    return poll(&socket, 1, timeout_ms) != 0;
}

void send_report(Worker__Report *report, const void *payload, size_t size, int fd) {
    int rc = frame_put(&writer, &report->base, payload, size, fd);
    while (rc == 0 && (rc = frame_send(&writer, WORKER_SOCKET_FD)) == -EAGAIN) {
        await(POLLOUT, -1);
        rc = 0;
    }
    if (rc != 0) {
        if (rc != -EPIPE && rc != -ECONNRESET)
            log_line("cannot report to the supervisor: %s", strerror(-rc));
        _exit(EXIT_FAILURE);
    }
}

void give_up(const char *why) {
    Worker__Report report = WORKER__REPORT__INIT;
    report.kind_case = WORKER__REPORT__KIND_FAULT;
    report.fault = (char *)why;
    send_report(&report, NULL, 0, -1);
    _exit(EXIT_FAILURE);
}

/* Returns NULL once the supervisor has closed the socket. */
static const Worker__Command *next_command(frame *from) {
    uint64_t idle_since = 0;
    int rc;
    while ((rc = frame_next(&reader, from)) == 0) {
        const ssize_t size = frame_receive(&reader, WORKER_SOCKET_FD);
        if (size == 0 || size == -ECONNRESET)
            return NULL;
        if (size > 0)
            continue;
        if (size != -EAGAIN)
            give_up(strerror((int)-size));
        if (idle_since == 0)
            idle_since = clock_now();
        if (clock_now() - idle_since < poll_ns) {
            sched_yield();
        } else if (!await(POLLIN, REST_AFTER_MS)) {
            if (self.device != NULL)
                mappings_rest();
            await(POLLIN, -1);
        }
    }
    const Worker__Command *command =
        rc > 0 ? frame_unpack(&arena, &worker__command__descriptor, from) : NULL;
    if (command == NULL)
        give_up("the supervisor sent a bad command");
    return command;
}

/* Only the process itself can tell a fault from the same signal sent by kill. */
static void on_fatal_signal(int number, siginfo_t *info, void *context) {
    (void)context;
    const bool sent = info->si_code <= 0;
    if (sent && info->si_pid != getpid()) {
        self.page->signalled = true;
        signal(number, SIG_DFL);
    } else {
        sigaction(number, &earlier_actions[number], NULL);
    }
    if (sent) /* A real fault comes again by itself. */
        raise(number);
}

static void catch_fatal_signals(void) {
    static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    const struct sigaction action = {.sa_sigaction = on_fatal_signal,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < sizeof numbers / sizeof numbers[0]; i++)
        sigaction(numbers[i], &action, &earlier_actions[numbers[i]]);
}

static bool tie_to_supervisor(void) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    /* A terminal signals the whole group, and the supervisor decides what comes of it. */
    signal(SIGINT, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
           getsockopt(WORKER_SOCKET_FD, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           peer.pid == getppid();
}

/* The back end makes the cache's own directory, and does without it if it cannot. */
static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

static void set_up(const Worker__Setup *setup, int page_fd) {
    static char *cache_dir;
    self.page = mmap(NULL, sizeof *self.page, PROT_READ | PROT_WRITE, MAP_SHARED, page_fd, 0);
    if (self.page == MAP_FAILED)
        give_up(strerror(errno));
    close(page_fd);
    if (self.page->version != PAGE_VERSION)
        give_up("the worker and the supervisor are of different versions");
    catch_fatal_signals();
    poll_ns = setup->poll_ns;
    cache_dir = setup->cache_dir[0] != '\0' ? strdup(setup->cache_dir) : NULL;
    if (cache_dir != NULL)
        make_parents(cache_dir);

    const bk_options options = {
        .ordinal = setup->ordinal, .cache_dir = cache_dir, .counters = &self.page->counters};
    if (bk_open(&options, &self.device) != BK_OK || bk_describe(self.device, &self.info) != BK_OK)
        give_up(bk_error());
    mappings_open();
    journal_open();

    Worker__Ready ready = WORKER__READY__INIT;
    ready.version = BULKHEAD_VERSION;
    ready.device = self.info.device;
    ready.model = self.info.model;
    ready.driver = self.info.driver;
    ready.available = self.info.available;
    ready.granularity = self.info.granularity;
    Worker__Report report = WORKER__REPORT__INIT;
    report.kind_case = WORKER__REPORT__KIND_READY;
    report.ready = &ready;
    send_report(&report, NULL, 0, -1);
}

int main(void) {
    if (!tie_to_supervisor()) {
        log_line("only bulkheadd starts this program");
        return EXIT_FAILURE;
    }
    frame from;
    const Worker__Command *command = next_command(&from);
    if (command == NULL || command->kind_case != WORKER__COMMAND__KIND_SETUP)
        return EXIT_FAILURE;
    set_up(command->setup, frame_take_fd(&reader));

    while ((command = next_command(&from)) != NULL) {
        atomic_fetch_add_explicit(&self.page->commands, 1, memory_order_relaxed);
        if (command->kind_case == WORKER__COMMAND__KIND_JOB)
            job_run(command->job, &from);
        else if (command->kind_case == WORKER__COMMAND__KIND_ATTACH)
            mapping_attach(command->attach, frame_take_fd(&reader));
        else if (command->kind_case == WORKER__COMMAND__KIND_DETACH)
            mapping_detach(command->detach);
        else
            give_up("the supervisor sent an unknown command");
    }
    mappings_close();
    bk_close(self.device);
    return EXIT_SUCCESS;
}
