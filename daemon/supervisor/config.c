#include "daemon/supervisor/config.h"

#include <getopt.h>
#include <sched.h>
#include <stdio.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/common/base.h"
#include "daemon/common/text.h"

/* Polling pays only if the client, the supervisor and the worker each have a core to spin on. */
enum { CORES_FOR_POLLING = 4, OWN_FDS = 256, EXIT_USAGE = 2 };

settings config;

static const char usage[] =
    "Usage: bulkheadd [OPTION]...\n"
    "Keeps arrays on a GPU, answers indexing requests on them, and survives GPU faults.\n"
    "\n"
    "  --socket PATH        where to listen (default: $XDG_RUNTIME_DIR/bulkhead.sock,\n"
    "                       or /run/bulkhead.sock for root)\n"
    "  --device DEVICE      auto, cpu, cuda or cuda:N (default: auto)\n"
    "  --workers N          serving workers (default: 1)\n"
    "  --spares N           warm spares (default: 1)\n"
    "  --state-dir DIR      for compiled code (default: $STATE_DIRECTORY, or\n"
    "                       $XDG_STATE_HOME/bulkhead)\n"
    "  --memory SIZE        the memory budget, such as 8G (default: from the device)\n"
    "  --timeout DURATION   the deadline of a request that sets none (default: 60s)\n"
    "  --watchdog DURATION  how long a worker may make no progress (default: 10s)\n"
    "  --poll DURATION      how long to poll after activity (default: 200us, or 0 with\n"
    "                       fewer than 4 cores)\n"
    "  --exit-with-stdin    stop when standard input, a pipe or socket, is closed\n"
    "  --help, --version\n";

typedef struct {
    const char *suffix;
    uint64_t scale;
} unit;

static bool parse_quantity(const char *text, const unit *units, uint64_t *out) {
    const size_t digits = strspn(text, "0123456789.");
    char *end;
    const long double number = strtold(text, &end);
    if (digits == 0 || end != text + digits)
        return false;
    end += *end == ' ';
    while (units->suffix != NULL && strcasecmp(end, units->suffix) != 0)
        units++;
    if (number * units->scale > 0x1p60L || (units->suffix == NULL && (number != 0 || *end != '\0')))
        return false;
    *out = (uint64_t)(number * units->scale + 0.5L);
    return true;
}

bool parse_size(const char *text, uint64_t *bytes) {
    static const unit units[] = {{"", 1},
                                 {"B", 1},
                                 {"K", 1 << 10},
                                 {"KB", 1 << 10},
                                 {"KiB", 1 << 10},
                                 {"M", 1 << 20},
                                 {"MB", 1 << 20},
                                 {"MiB", 1 << 20},
                                 {"G", 1 << 30},
                                 {"GB", 1 << 30},
                                 {"GiB", 1 << 30},
                                 {"T", 1ULL << 40},
                                 {"TB", 1ULL << 40},
                                 {"TiB", 1ULL << 40},
                                 {NULL, 0}};
    return parse_quantity(text, units, bytes);
}

bool parse_duration(const char *text, uint64_t *ns) {
    static const unit units[] = {{"us", MICROSECOND},  {"ms", MILLISECOND},  {"s", SECOND},
                                 {"min", 60 * SECOND}, {"h", 3600 * SECOND}, {NULL, 0}};
    return parse_quantity(text, units, ns);
}

static bool parse_count(const char *text, int least, int most, int *out) {
    char *end;
    const long count = strtol(text, &end, 10);
    *out = (int)count;
    return end != text && *end == '\0' && count >= least && count <= most;
}

static bool parse_device(const char *text) {
    config.ordinal = 0;
    config.device = strcmp(text, "auto") == 0  ? DEVICE_AUTO
                    : strcmp(text, "cpu") == 0 ? DEVICE_CPU
                                               : DEVICE_CUDA;
    return config.device != DEVICE_CUDA || strcmp(text, "cuda") == 0 ||
           (strncmp(text, "cuda:", 5) == 0 && parse_count(text + 5, 0, 1023, &config.ordinal));
}

/* Returns NULL, or what the value should have been. */
static const char *set(int option, char *value) {
    switch (option) {
    case 's':
        config.socket = value;
        return value[0] != '\0' ? NULL : "a path";
    case 'S':
        config.state_dir = value;
        return value[0] != '\0' ? NULL : "a path";
    case 'd':
        return parse_device(value) ? NULL : "auto, cpu, cuda or cuda:N";
    case 'w':
        return parse_count(value, 1, MAX_SERVING, &config.workers) ? NULL : "from 1 to 16";
    case 'p':
        return parse_count(value, 0, MAX_SPARES, &config.spares) ? NULL : "from 0 to 8";
    case 'm':
        return parse_size(value, &config.memory) && config.memory >= 1 << 20
                   ? NULL
                   : "a size of at least 1M, such as 8G";
    case 't':
        return parse_duration(value, &config.timeout_ns) && config.timeout_ns > 0
                   ? NULL
                   : "a duration above 0, such as 30s";
    case 'W':
        return parse_duration(value, &config.watchdog_ns) && config.watchdog_ns >= SECOND / 2
                   ? NULL
                   : "a duration of at least 500ms";
    case 'P':
        return parse_duration(value, &config.poll_ns) ? NULL : "a duration, such as 200us";
    case 'e':
        config.exit_with_stdin = true;
        return NULL;
    case 'h':
        fputs(usage, stdout);
        exit(EXIT_SUCCESS);
    case 'v':
        puts("bulkheadd " BULKHEAD_VERSION);
        exit(EXIT_SUCCESS);
    default:
        fputs("Try 'bulkheadd --help'.\n", stderr);
        exit(EXIT_USAGE);
    }
}

static char *under(const char *variable, const char *rest) {
    const char *directory = getenv(variable);
    char *path;
    if (directory == NULL || directory[0] != '/' || asprintf(&path, "%s%s", directory, rest) < 0)
        return NULL;
    return path;
}

static void choose_paths(void) {
    if (config.socket == NULL)
        config.socket =
            geteuid() == 0 ? "/run/bulkhead.sock" : under("XDG_RUNTIME_DIR", "/bulkhead.sock");
    if (config.socket == NULL) {
        log_line("XDG_RUNTIME_DIR is not set, so --socket must say where to listen");
        exit(EXIT_USAGE);
    }
    if (config.state_dir == NULL && (config.state_dir = under("STATE_DIRECTORY", "")) != NULL)
        config.state_dir[strcspn(config.state_dir, ":")] = '\0'; /* systemd may list several. */
    if (config.state_dir == NULL)
        config.state_dir = under("XDG_STATE_HOME", "/bulkhead");
    if (config.state_dir == NULL)
        config.state_dir = under("HOME", "/.local/state/bulkhead");
}

/* Limits are cut to fit the fds that there are, so that running out is always a clear refusal. */
static void share_out_fds(void) {
    const rlim_t wanted = MAX_ARRAYS + MAX_BUFFERS + 2 * MAX_CONNECTIONS;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0)
        getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t have =
        limit.rlim_cur > 2 * (rlim_t)OWN_FDS ? limit.rlim_cur - OWN_FDS : limit.rlim_cur / 2;
    have = have < wanted ? have : wanted;
    config.max_arrays = (int)(MAX_ARRAYS * have / wanted);
    config.max_buffers = (int)(MAX_BUFFERS * have / wanted);
    config.max_connections = (int)(MAX_CONNECTIONS * have / wanted);
    if (have < wanted)
        log_line("only %ld files may be open, which allows %d arrays, %d buffers, %d connections",
                 (long)limit.rlim_cur, config.max_arrays, config.max_buffers,
                 config.max_connections);
}

void config_read(int argc, char **argv) {
    static const struct option options[] = {
        {"socket", required_argument, NULL, 's'},
        {"state-dir", required_argument, NULL, 'S'},
        {"device", required_argument, NULL, 'd'},
        {"workers", required_argument, NULL, 'w'},
        {"spares", required_argument, NULL, 'p'},
        {"memory", required_argument, NULL, 'm'},
        {"timeout", required_argument, NULL, 't'},
        {"watchdog", required_argument, NULL, 'W'},
        {"poll", required_argument, NULL, 'P'},
        {"exit-with-stdin", no_argument, NULL, 'e'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    cpu_set_t cores;
    const bool few =
        sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < CORES_FOR_POLLING;
    config = (settings){.workers = 1,
                        .spares = 1,
                        .timeout_ns = 60 * SECOND,
                        .watchdog_ns = 10 * SECOND,
                        .poll_ns = few ? 0 : 200 * MICROSECOND};

    for (int option, index; (option = getopt_long(argc, argv, "", options, &index)) != -1;) {
        const char *expected = set(option, optarg);
        if (expected != NULL) {
            log_line("--%s must be %s, not '%s'", options[index].name, expected, optarg);
            exit(EXIT_USAGE);
        }
    }
    if (optind < argc) {
        log_line("unexpected argument '%s'; try 'bulkheadd --help'", argv[optind]);
        exit(EXIT_USAGE);
    }
    choose_paths();
    share_out_fds();
}
