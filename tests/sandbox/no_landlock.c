/* Linked into a compiler for the tests alone. Landlock is missing, as on an old kernel, unless
 * $BULKHEAD_UNCONFINED is set: then it seems to work and does nothing. */
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

long __wrap_syscall(long number, ...);

long __wrap_syscall(long number, ...) {
    if (getenv("BULKHEAD_UNCONFINED") != NULL)
        return number == SYS_landlock_create_ruleset ? dup(STDERR_FILENO) : 0;
    errno = ENOSYS;
    return -1;
}
