/* The daemon is the bulkheadd beside this program, so that a build never runs an installed one. It
 * has a process group of its own, so Ctrl-C reaches only us, and we stop it in good order. */
#include "client/cli/private.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/cli.h"

enum { START_SECONDS = 60, STOP_SECONDS = 10, POLL_US = 2000 };

bool find_program(char path[PATH_MAX], const char *name) {
    const ssize_t size = readlink("/proc/self/exe", path, PATH_MAX - strlen(name) - 1);
    char *slash = size > 0 ? memrchr(path, '/', (size_t)size) : NULL;
    if (slash == NULL)
        return report_errno("/proc/self/exe");
    stpcpy(slash + 1, name);
    return true;
}

static bool make_directory(private_daemon *daemon) {
    static const char name[] = "/bulkhead-XXXXXX";
    const char *parent = getenv("TMPDIR");
    if (parent == NULL || parent[0] == '\0' ||
        strlen(parent) + sizeof name > sizeof daemon->directory)
        parent = "/tmp";
    stpcpy(stpcpy(daemon->directory, parent), name);
    if (mkdtemp(daemon->directory) == NULL) {
        daemon->directory[0] = '\0';
        return report_errno(parent);
    }
    stpcpy(stpcpy(daemon->socket, daemon->directory), "/socket");
    stpcpy(stpcpy(daemon->log, daemon->directory), "/log");
    return true;
}

static bool spawn(private_daemon *daemon, char *program, const char *device) {
    char *const words[] = {program,           "--socket",          daemon->socket,
                           "--device",        (char *)device,      "--state-dir",
                           daemon->directory, "--exit-with-stdin", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return report_errno("pipe");
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, daemon->log, O_WRONLY | O_CREAT,
                                     0600);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const int rc = posix_spawn(&daemon->pid, program, &actions, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[0]);
    daemon->lifeline = ends[1];
    errno = rc;
    return rc == 0 || report_errno(program);
}

static bool running(private_daemon *daemon) {
    if (daemon->pid > 0 && waitpid(daemon->pid, NULL, WNOHANG) != 0)
        daemon->pid = 0;
    return daemon->pid > 0;
}

static void show_log(const private_daemon *daemon) {
    char line[1024];
    FILE *log = fopen(daemon->log, "re");
    if (log == NULL)
        return;
    while (fgets(line, sizeof line, log) != NULL) {
        *strchrnul(line, '\n') = '\0';
        put_text(stderr, line);
        fputc('\n', stderr);
    }
    fclose(log);
}

bool private_start(private_daemon *daemon, const char *device) {
    char program[PATH_MAX];
    *daemon = (private_daemon){.lifeline = -1};
    if (!find_program(program, "bulkheadd") || !make_directory(daemon) ||
        !spawn(daemon, program, device))
        return false;
    const double deadline = seconds_now() + START_SECONDS;
    while (!interrupted) {
        bh_conn *probe;
        if (bh_connect(daemon->socket, &probe) == BH_OK) {
            bh_close(probe);
            return true;
        }
        if (!running(daemon) || seconds_now() > deadline) {
            report("UnavailableError", "bulkheadd did not start");
            show_log(daemon);
            break;
        }
        usleep(POLL_US);
    }
    return false;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about;
    (void)kind;
    (void)place;
    return remove(path);
}

void private_stop(private_daemon *daemon) {
    const double deadline = seconds_now() + STOP_SECONDS;
    if (daemon->lifeline >= 0)
        close(daemon->lifeline);
    while (running(daemon)) {
        if (seconds_now() > deadline)
            kill(daemon->pid, SIGKILL);
        usleep(POLL_US);
    }
    if (daemon->directory[0] != '\0')
        nftw(daemon->directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
