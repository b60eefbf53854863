/* bulkheadd: the supervisor. It holds every array, and never touches the device.
 *
 * It listens only once the pool can serve, and stops by failing what is in flight. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/common/text.h"
#include "daemon/supervisor/connection.h"
#include "daemon/supervisor/crash.h"

static int exit_status = EXIT_SUCCESS;
static uv_signal_t signals[2];
static uv_poll_t owner;
static uv_idle_t stopper;

static void on_stop(uv_idle_t *watcher) {
    uv_close((uv_handle_t *)watcher, NULL);
    sd_notify(0, "STOPPING=1");
    if (config.exit_with_stdin)
        uv_close((uv_handle_t *)&owner, NULL);
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++)
        uv_unref((uv_handle_t *)&signals[i]);
    listener_close();
    pool_stop();
    connections_stop();
    crashes_stop();
}

/* The stop itself waits for the top of the loop, where nothing is half done. */
static void stop(int status) {
    if (stopper.loop != NULL)
        return;
    exit_status = status;
    uv_idle_init(uv_default_loop(), &stopper);
    uv_idle_start(&stopper, on_stop);
}

static void on_signal(uv_signal_t *watcher, int number) {
    (void)watcher;
    log_line("stopping on SIG%s", sigabbrev_np(number));
    stop(EXIT_SUCCESS);
}

static void on_stdin(uv_poll_t *poll, int status, int events) {
    (void)events;
    char ignored[256];
    const ssize_t size = status == 0 ? read(STDIN_FILENO, ignored, sizeof ignored) : 0;
    if (size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR)))
        return;
    uv_poll_stop(poll);
    log_line("stopping, as standard input has been closed");
    stop(EXIT_SUCCESS);
}

static void on_started(bool ok) {
    if (!ok || !listener_open()) {
        stop(EXIT_FAILURE);
        return;
    }
    log_line("serving on %s with %s (%s) and a budget of %lld MiB", config.socket, device.name,
             device.model, (long long)(ledger.budget >> 20));
    sd_notify(0, "READY=1");
}

/* A socket that took the number of a closed stderr would be sent the log. */
static void fill_standard_fds(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    static const int stopping_signals[] = {SIGTERM, SIGINT};
    fill_standard_fds();
    signal(SIGPIPE, SIG_IGN);
    config_read(argc, argv);
    if (!listener_check())
        return EXIT_FAILURE;

    if (config.exit_with_stdin) {
        if (uv_poll_init(uv_default_loop(), &owner, STDIN_FILENO) != 0) {
            log_line("--exit-with-stdin needs a pipe, a socket or a terminal as standard input");
            return EXIT_FAILURE;
        }
        uv_poll_start(&owner, UV_READABLE, on_stdin);
    }
    for (size_t i = 0; i < sizeof signals / sizeof signals[0]; i++) {
        uv_signal_init(uv_default_loop(), &signals[i]);
        uv_signal_start(&signals[i], on_signal, stopping_signals[i]);
    }
    pool_start(on_started);
    loop_run();
    return exit_status;
}
