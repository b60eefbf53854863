/* A daemon of this process's own, in a temporary directory. */
#ifndef BULKHEAD_CLIENT_CLI_PRIVATE_H
#define BULKHEAD_CLIENT_CLI_PRIVATE_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

typedef struct {
    char directory[80]; /* Short enough for a socket's address. Empty until it is made. */
    char socket[96], log[96];
    pid_t pid;
    int lifeline; /* The daemon stops when this closes, even if we are killed. */
} private_daemon;

/* Returns once it is serving. Call private_stop whether or not it succeeds. */
bool private_start(private_daemon *daemon, const char *device);
/* Waits until it has exited, and removes its directory. */
void private_stop(private_daemon *daemon);

#endif
