/* Frames on a Unix stream socket: two little-endian uint32 sizes, a protobuf message, a payload.
 *
 * Bytes are buffered in both directions, so that many pipelined frames cost one system call. No
 * call blocks, whatever the socket's mode, and none prints, exits or raises a signal. Failures are
 * negative errno values. Every struct here starts as all zeros, and is so again once freed. */
#ifndef BULKHEAD_PROTO_FRAME_H
#define BULKHEAD_PROTO_FRAME_H

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "proto/mailbox.h"

enum {
    FRAME_VERSION = 1, /* Of bulkhead.proto. */
    FRAME_HEADER_SIZE = 8,
    FRAME_MAX_MESSAGE = 1 << 20,
    FRAME_MAX_PAYLOAD = 4 << 20,
    FRAME_MAX_UNPACKED = 8 << 20, /* Memory for one unpacked message. */
    FRAME_MAX_FDS = 8,            /* Received and not yet taken. */
};

/* Neither part is aligned. */
typedef struct {
    const uint8_t *message, *payload;
    uint32_t message_size, payload_size;
} frame;

/* Private. The bytes in [head, tail) are waiting, and data[head] is at position in the stream. */
typedef struct {
    uint8_t *data;
    size_t head, tail, capacity;
    uint64_t position;
} frame_queue;

/* Reading. */

typedef struct {
    void (*discard)(int fd); /* The caller may set this, to close unwanted fds in its own way. */
    bool polls; /* And this, so that a read that brings bytes leaves the mailbox open. */
    mailbox mailbox;
    frame_queue queue;
    uint64_t current; /* Where the latest frame began. */
    int fd_count;
    struct {
        int fd;
        uint64_t begin, end; /* It came with one of these bytes. */
    } fds[FRAME_MAX_FDS];
} frame_reader;

/* Reads once, which ends the life of earlier frames. Returns the number of bytes, 0 at the end of
 * the stream, -EAGAIN if there are none yet, or -EMFILE if an fd was lost or too many came. */
ssize_t frame_receive(frame_reader *reader, int socket);
/* The writer must have had it from the start. */
void frame_use_mailbox(frame_reader *reader, mailbox box);
/* Opens or shuts the mailbox, and returns whether bytes wait in it. The caller may sleep only while
 * it is shut and empty, as it is after -EAGAIN. */
bool frame_has_mail(frame_reader *reader, bool open);
/* Opens the mailbox, and returns whether a read might bring bytes. It misses the end of the stream.
 */
bool frame_is_due(frame_reader *reader);
/* Returns 1 and the next frame, 0 if more bytes are needed, -EMSGSIZE if it is too large, or -EBADF
 * if an fd came that no frame took. The stream is useless after a failure. */
int frame_next(frame_reader *reader, frame *out);
/* The fd sent with the latest frame, which the caller then owns, or -1. It is close-on-exec. */
int frame_take_fd(frame_reader *reader);
/* Bytes received and not yet returned. Any at the end of the stream are a truncated frame. */
size_t frame_unread(const frame_reader *reader);
/* Gives back a large buffer if it is empty, which ends the life of earlier frames. */
void frame_reader_trim(frame_reader *reader);
void frame_reader_free(frame_reader *reader);

/* Writing. */

typedef struct {
    mailbox mailbox; /* The caller may set this, before anything is sent. */
    frame_queue queue;
    struct frame_fd *first_fd, *last_fd;
} frame_writer;

/* Queues a copy of a frame, and a duplicate of fd unless that is -1. Returns 0, or -EMSGSIZE,
 * -ENOMEM or -EMFILE with nothing queued. */
int frame_put(frame_writer *writer, const ProtobufCMessage *message, const void *payload,
              size_t payload_size, int fd);
/* The same, but the caller fills *payload before its next call on this writer. */
int frame_reserve(frame_writer *writer, const ProtobufCMessage *message, size_t payload_size,
                  int fd, uint8_t **payload);
/* The same for a message that is not protobuf. The caller fills it, and the payload after it. */
int frame_reserve_bytes(frame_writer *writer, size_t message_size, size_t payload_size, int fd,
                        uint8_t **message);
/* Sends what the socket will take. Returns 0 once nothing is left, or -EAGAIN if some is. */
int frame_send(frame_writer *writer, int socket);
size_t frame_unsent(const frame_writer *writer);
/* Gives back a large buffer if it is empty. */
void frame_writer_trim(frame_writer *writer);
void frame_writer_free(frame_writer *writer);

/* Unpacking. An arena holds one message, and a small one costs no allocation after the first. */

typedef struct {
    struct frame_block *blocks;
    size_t used, total;
} frame_arena;

/* Returns a message of that type, or NULL if it is malformed or needs more than FRAME_MAX_UNPACKED.
 * It does not point into the frame, and lives until the arena is used again or freed. */
void *frame_unpack(frame_arena *arena, const ProtobufCMessageDescriptor *type, const frame *from);
void *frame_copy(frame_arena *arena, const frame *from); /* The same, as aligned bytes. */
void frame_arena_free(frame_arena *arena);

#endif
