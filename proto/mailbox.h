/* A short cut past a socket, for one direction of its stream, in memory that both ends share.
 *
 * A reader that is polling opens the mailbox, saying how many bytes it has received. A writer that
 * has sent just that many may leave the next ones there, with no system call on either side. In any
 * other case it uses the socket. The reader shuts the mailbox before it reads the socket or sleeps,
 * so the stream keeps its order and nobody needs waking.
 *
 * Either end may store anything here, and garbles no more than its own stream. The layout is part
 * of the protocol: see docs/protocol.md. */
#ifndef BULKHEAD_PROTO_MAILBOX_H
#define BULKHEAD_PROTO_MAILBOX_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAILBOX_SIZE = 32 << 10, MAILBOX_HEADER_SIZE = 64 };

typedef struct {
    _Atomic uint64_t state;
    _Atomic uint64_t sent; /* By either way. Only the writer stores it. */
    _Alignas(MAILBOX_HEADER_SIZE) uint8_t bytes[MAILBOX_SIZE - MAILBOX_HEADER_SIZE];
} mailbox;

typedef struct {
    mailbox requests, replies;
} mailbox_pair;

/* The writer's side. */

bool mailbox_put(mailbox *box, const void *bytes, size_t size); /* False if the socket must do. */
void mailbox_count(mailbox *box, size_t sent);                  /* What went by the socket. */
/* Takes back bytes that the reader has not taken, and now never will. Returns how many. */
size_t mailbox_recall(mailbox *box);

/* The reader's side. These two return how many bytes are waiting in it, which they leave there. */

size_t mailbox_open(mailbox *box, uint64_t received);
size_t mailbox_shut(mailbox *box);
/* Takes the bytes that were waiting, unless they have been recalled. It is then shut. */
bool mailbox_take(mailbox *box, void *to, size_t size);

#endif
