/* A short cut past a socket, for one direction of its stream: a ring in memory that both ends
 * share.
 *
 * A reader that is polling keeps the mailbox open. A writer with nothing unread in the socket may
 * then put its next bytes there, with no system call on either side. In any other case it uses the
 * socket. The reader shuts the mailbox before it reads the socket or sleeps, so the stream keeps
 * its order, and nobody needs waking or waits for room.
 *
 * Either end may store anything here, and garbles no more than its own stream. The layout is part
 * of the protocol: see docs/protocol.md. */
#ifndef BULKHEAD_PROTO_MAILBOX_H
#define BULKHEAD_PROTO_MAILBOX_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* All are positions in the stream. The ring follows. */
typedef struct {
    _Atomic uint64_t state; /* Twice the end of the latest mail, plus 1 if it is open. */
    _Atomic uint64_t socket_end;
    _Alignas(64) _Atomic uint64_t received;
} mailbox_header;

/* One end's view of it. All zeros is a mailbox that is always shut. */
typedef struct {
    mailbox_header *header;
    size_t capacity;
} mailbox;

enum { CLIENT_MAILBOXES_SIZE = 64 << 10 };
typedef enum { MAILBOX_REQUESTS, MAILBOX_REPLIES } mailbox_direction;

/* One of the pair that fills this memory, which starts as zeros. */
mailbox mailbox_in(void *pair, size_t size, mailbox_direction direction);

/* The writer's side. */

bool mailbox_put(mailbox box, const void *bytes, size_t size); /* False if the socket must do. */
void mailbox_note_sent(mailbox box, size_t size);              /* By the socket. */

/* The reader's side. These two return how many bytes are waiting in it. */

size_t mailbox_open(mailbox box, uint64_t received);
size_t mailbox_shut(mailbox box, uint64_t received);
void mailbox_copy(mailbox box, uint64_t received, void *to, size_t size);
/* By either way. Call it before acting on the bytes: it tells the writer which may have had effect.
 */
void mailbox_note_received(mailbox box, uint64_t received);

#endif
