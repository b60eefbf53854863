/* A user's source: having bulkhead-compiler compile it, and checking arguments against the result.
 *
 * The compiler's three streams are memfds, so neither side can block the other. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/cuda/compiler.h"

enum { STREAMS = 3, POLL_US = 2000 };

/* Returns the wait status, or a negative errno. */
static int run(const gpu_compiler *compiler, const char *entry, const int streams[STREAMS]) {
    char architecture[16], seconds[16];
    snprintf(architecture, sizeof architecture, "%d", compiler->architecture);
    snprintf(seconds, sizeof seconds, "%d", compiler->seconds);
    char *const words[] = {(char *)compiler->program, architecture, seconds, (char *)entry, NULL};
    posix_spawn_file_actions_t actions;
    pid_t pid, ended;
    int status = posix_spawn_file_actions_init(&actions);
    for (int i = 0; status == 0 && i < STREAMS; i++)
        status = posix_spawn_file_actions_adddup2(&actions, streams[i], i);
    if (status == 0)
        status = posix_spawn(&pid, compiler->program, &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (status != 0)
        return -status;
    while ((ended = waitpid(pid, &status, WNOHANG)) == 0) {
        bk_count(&compiler->counters->progress);
        usleep(POLL_US);
    }
    return ended == pid ? status : -errno;
}

/* At most `most` bytes from an offset, with a NUL added. NULL if there is no memory. */
static char *read_back(int fd, off_t offset, size_t most, size_t *size) {
    *size = bk_min(bk_max(lseek(fd, 0, SEEK_END) - offset, 0), (int64_t)most);
    char *bytes = calloc(*size + 1, 1);
    if (bytes != NULL && pread(fd, bytes, *size, offset) != (ssize_t)*size) {
        free(bytes);
        return NULL;
    }
    return bytes;
}

static bk_status take_code(int fd, bk_code *out) {
    size_t size;
    char *all = read_back(fd, 0, 2 * BK_MAX_CODE + 1, &size);
    if (all == NULL)
        return bk_fail(BK_NO_MEMORY, "out of host memory");
    const size_t assembly = bk_min(strlen(all) + 1, size);
    const size_t binary = bk_min(assembly + strlen(all + assembly) + 1, size);
    *out = (bk_code){.symbol = strdup(all), .assembly = strdup(all + assembly)};
    out->binary = read_back(fd, (off_t)binary, BK_MAX_CODE + 1, &out->binary_size);
    free(all);
    if (out->symbol == NULL || out->assembly == NULL || out->binary == NULL)
        return bk_fail(BK_NO_MEMORY, "out of host memory");
    if (binary > BK_MAX_CODE || out->binary_size > BK_MAX_CODE)
        return bk_fail(BK_TOO_MUCH, "the compiled kernel is larger than the limit of %d bytes",
                       BK_MAX_CODE);
    return BK_OK;
}

static bk_status explain(const gpu_compiler *compiler, int status, int fd, char **log) {
    static const char cut[] = "\n(the rest is cut)";
    if (status < 0)
        return bk_fail(BK_UNSUPPORTED, "cannot run %s: %s", compiler->program, strerror(-status));
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
        return bk_fail(BK_TOO_MUCH, "compiling took longer than the limit of %d s",
                       compiler->seconds);
    if (WIFSIGNALED(status))
        return bk_fail(BK_TOO_MUCH, "the compiler crashed or ran out of memory: %s",
                       strsignal(WTERMSIG(status)));
    size_t size;
    char *said = read_back(fd, 0, BK_MAX_LOG, &size);
    if (said == NULL)
        return bk_fail(BK_NO_MEMORY, "out of host memory");
    if (WEXITSTATUS(status) != GPU_COMPILER_REJECTED) {
        bk_fail(BK_UNSUPPORTED, "%s", said);
        free(said);
        return BK_UNSUPPORTED;
    }
    if (size == BK_MAX_LOG)
        memcpy(said + size - sizeof cut, cut, sizeof cut);
    for (size = strlen(said); size > 0 && said[size - 1] == '\n'; size--)
        said[size - 1] = '\0';
    *log = said;
    return bk_fail(BK_INVALID, "the kernel does not compile");
}

bk_status gpu_compile_source(const gpu_compiler *compiler, const char *source, const char *entry,
                             bk_code *out, char **log) {
    const ssize_t size = (ssize_t)strlen(source);
    int streams[STREAMS], opened = 0;
    bk_status status;
    *out = (bk_code){0};
    *log = NULL;
    while (opened < STREAMS && (streams[opened] = memfd_create("bulkhead-text", MFD_CLOEXEC)) >= 0)
        opened++;
    if (opened < STREAMS || pwrite(streams[STDIN_FILENO], source, size, 0) != size) {
        status = bk_fail(BK_NO_MEMORY, "cannot pass on the source: %s", strerror(errno));
    } else {
        const int ended = run(compiler, entry, streams);
        status = ended == 0 ? take_code(streams[STDOUT_FILENO], out)
                            : explain(compiler, ended, streams[STDERR_FILENO], log);
    }
    while (opened > 0)
        close(streams[--opened]);
    if (status == BK_OK)
        bk_count(&compiler->counters->compiles);
    else
        bk_code_free(out);
    return status;
}

/* The driver would read as many parameters as the kernel has, of the sizes that it has. The PTX
 * declares each as `.param .u64 name`, or as `.param .align 8 .b8 name[16]` for a struct. */

typedef struct {
    char kind; /* 'f', 'u' or 's', or 'b' for bits of no stated type. */
    long size;
} declared;

static declared read_parameter(const char *at, const char *end) {
    declared found = {'b', 0};
    for (; at < end; at++) {
        if (at[0] == '.' && strchr("fusb", at[1]) != NULL && at[2] >= '1' && at[2] <= '9')
            found = (declared){at[1], strtol(at + 2, NULL, 10) / 8};
        else if (at[0] == '[')
            found.size *= strtol(at + 1, NULL, 10);
    }
    return found;
}

static bk_status check_parameter(declared wanted, const bk_parameter *given, int number) {
#define DTYPE_NAME(name, text, ...) text,
    static const char *const dtypes[] = {BK_DTYPES(DTYPE_NAME)};
    const long size = given->is_array ? (long)sizeof(void *) : bk_dtype_size(given->dtype);
    const bool real =
        !given->is_array && (given->dtype == BK_FLOAT32 || given->dtype == BK_FLOAT64);
    if (size == wanted.size && (wanted.kind == 'b' || real == (wanted.kind == 'f')))
        return BK_OK;
    return bk_fail(
        BK_INVALID, "parameter %d of the kernel is %s of %ld bytes, but was given %s%s", number,
        wanted.kind == 'b'   ? "a value"
        : wanted.kind == 'f' ? "a float"
        : wanted.size == 8   ? "a pointer or an integer"
                             : "an integer",
        wanted.size, given->is_array ? "an array of " : "a scalar of ", dtypes[given->dtype]);
}

bk_status gpu_check_parameters(const bk_code *code, const bk_parameter *parameters, int count) {
    static const char keyword[] = ".entry ";
    const size_t length = strlen(code->symbol);
    const char *at = code->assembly;
    do {
        if ((at = strstr(at, keyword)) == NULL)
            return bk_fail(BK_INVALID, "the entry is not a __global__ function");
        at += strlen(keyword);
    } while (strncmp(at, code->symbol, length) != 0 || at[length] != '(');

    const char *last = strchrnul(at, ')');
    bk_status status = BK_OK;
    int found = 0;
    for (; (at = strstr(at, ".param")) != NULL && at < last; found++) {
        const char *end = at + strcspn(at, ",)");
        if (found < count && status == BK_OK)
            status = check_parameter(read_parameter(at, end), &parameters[found], found + 1);
        at = end;
    }
    return found == count ? status
                          : bk_fail(BK_INVALID, "the kernel has %d parameter%s, but was given %d",
                                    found, found == 1 ? "" : "s", count);
}
