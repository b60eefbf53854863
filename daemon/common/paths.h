/* Directories under the state directory, which only the daemon's user may enter. */
#ifndef BULKHEAD_COMMON_PATHS_H
#define BULKHEAD_COMMON_PATHS_H

#include <string.h>
#include <sys/stat.h>

/* Makes what is missing of the directories above path. Using the path shows any failure. */
static inline void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

#endif
