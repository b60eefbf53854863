/* Linux may join earlier bytes to those that carry an fd, so a reader knows only which read brought
 * it. An fd therefore belongs to the first frame that begins in that read and asks for one. */
#include "proto/frame.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SMALL_QUEUE = 64 << 10, LEAST_READ = 16 << 10, SMALL_BLOCK = 4 << 10 };

struct frame_fd {
    struct frame_fd *next;
    uint64_t position;
    int fd;
};

struct frame_block {
    struct frame_block *next;
    size_t size;
    max_align_t data[];
};

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(FRAME_MAX_FDS * sizeof(int))];
} fd_control;

static size_t queue_size(const frame_queue *queue) {
    return queue->tail - queue->head;
}

/* Makes room for size bytes at the tail. Bytes move only when that frees as many as it copies. */
static bool queue_reserve(frame_queue *queue, size_t size) {
    const size_t held = queue_size(queue);
    if (queue->capacity - queue->tail >= size)
        return true;
    if (queue->head >= held && queue->capacity - held >= size) {
        memmove(queue->data, queue->data + queue->head, held);
    } else {
        const size_t capacity = 2 * held + (size < LEAST_READ ? LEAST_READ : size);
        uint8_t *data = malloc(capacity);
        if (data == NULL)
            return false;
        if (held > 0)
            memcpy(data, queue->data + queue->head, held);
        free(queue->data);
        queue->data = data;
        queue->capacity = capacity;
    }
    queue->head = 0;
    queue->tail = held;
    return true;
}

static uint64_t queue_end(const frame_queue *queue) {
    return queue->position + queue_size(queue);
}

static void queue_consume(frame_queue *queue, size_t size) {
    queue->position += size;
    queue->head += size;
    if (queue->head == queue->tail)
        queue->head = queue->tail = 0;
}

static void queue_trim(frame_queue *queue) {
    if (queue->capacity > SMALL_QUEUE && queue_size(queue) == 0) {
        free(queue->data);
        *queue = (frame_queue){.position = queue->position};
    }
}

static bool within_limits(size_t message_size, size_t payload_size) {
    return message_size <= FRAME_MAX_MESSAGE && payload_size <= FRAME_MAX_PAYLOAD;
}

/* The size of the frame at the head: 0 if its header is incomplete, or -EMSGSIZE. */
static ssize_t peek_header(const frame_reader *reader, frame *out) {
    uint32_t sizes[2];
    if (queue_size(&reader->queue) < FRAME_HEADER_SIZE)
        return 0;
    memcpy(sizes, reader->queue.data + reader->queue.head, sizeof sizes);
    out->message_size = le32toh(sizes[0]);
    out->payload_size = le32toh(sizes[1]);
    if (!within_limits(out->message_size, out->payload_size))
        return -EMSGSIZE;
    return (ssize_t)FRAME_HEADER_SIZE + out->message_size + out->payload_size;
}

static void discard(const frame_reader *reader, int fd) {
    if (reader->discard != NULL)
        reader->discard(fd);
    else
        close(fd);
}

static bool keep_fds(frame_reader *reader, struct msghdr *header, size_t size) {
    const uint64_t begin = queue_end(&reader->queue);
    bool kept = (header->msg_flags & MSG_CTRUNC) == 0;
    for (struct cmsghdr *c = CMSG_FIRSTHDR(header); c != NULL; c = CMSG_NXTHDR(header, c)) {
        if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t i = 0; i < (c->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
            int fd;
            memcpy(&fd, CMSG_DATA(c) + i * sizeof fd, sizeof fd);
            if (reader->fd_count == FRAME_MAX_FDS) {
                discard(reader, fd);
                kept = false;
                continue;
            }
            reader->fds[reader->fd_count].fd = fd;
            reader->fds[reader->fd_count].begin = begin;
            reader->fds[reader->fd_count++].end = begin + size;
        }
    }
    return kept;
}

void frame_use_mailbox(frame_reader *reader, mailbox box) {
    mailbox_note_received(reader->mailbox = box, queue_end(&reader->queue));
}

static size_t mail_size(frame_reader *reader, bool open) {
    return (open ? mailbox_open : mailbox_shut)(reader->mailbox, queue_end(&reader->queue));
}

bool frame_has_mail(frame_reader *reader, bool open) {
    return mail_size(reader, open) > 0;
}

bool frame_is_due(frame_reader *reader) {
    const mailbox_header *header = reader->mailbox.header;
    return header == NULL || frame_has_mail(reader, true) ||
           header->socket_end > queue_end(&reader->queue);
}

static ssize_t read_mailbox(frame_reader *reader, size_t size) {
    frame_queue *queue = &reader->queue;
    if (!queue_reserve(queue, size))
        return -ENOMEM;
    mailbox_copy(reader->mailbox, queue_end(queue), queue->data + queue->tail, size);
    return (ssize_t)size;
}

static ssize_t read_socket(frame_reader *reader, int socket) {
    frame_queue *queue = &reader->queue;
    frame next;
    const ssize_t missing = peek_header(reader, &next) - (ssize_t)queue_size(queue);
    if (!queue_reserve(queue, missing > 0 ? (size_t)missing : LEAST_READ / 2))
        return -ENOMEM;

    fd_control control;
    struct iovec room = {queue->data + queue->tail, queue->capacity - queue->tail};
    struct msghdr header = {.msg_iov = &room,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    const ssize_t size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return errno == EINTR ? -EAGAIN : -errno;
    return keep_fds(reader, &header, (size_t)size) ? size : -EMFILE;
}

ssize_t frame_receive(frame_reader *reader, int socket) {
    size_t mail = mail_size(reader, reader->polls);
    if (mail == 0 && reader->polls)
        mail = mail_size(reader, false);
    const ssize_t size = mail > 0 ? read_mailbox(reader, mail) : read_socket(reader, socket);
    if (size > 0) {
        reader->queue.tail += (size_t)size;
        mailbox_note_received(reader->mailbox, queue_end(&reader->queue));
        mail_size(reader, reader->polls);
    }
    return size;
}

int frame_next(frame_reader *reader, frame *out) {
    frame_queue *queue = &reader->queue;
    if (reader->fd_count > 0 && reader->fds[0].end <= queue->position)
        return -EBADF;
    const ssize_t size = peek_header(reader, out);
    if (size <= 0)
        return (int)size;
    if ((size_t)size > queue_size(queue))
        return 0;
    out->message = queue->data + queue->head + FRAME_HEADER_SIZE;
    out->payload = out->message + out->message_size;
    reader->current = queue->position;
    queue_consume(queue, (size_t)size);
    return 1;
}

int frame_take_fd(frame_reader *reader) {
    if (reader->fd_count == 0 || reader->fds[0].begin > reader->current)
        return -1;
    const int fd = reader->fds[0].fd;
    memmove(reader->fds, reader->fds + 1, (size_t)--reader->fd_count * sizeof reader->fds[0]);
    return fd;
}

size_t frame_unread(const frame_reader *reader) {
    return queue_size(&reader->queue);
}

void frame_reader_trim(frame_reader *reader) {
    queue_trim(&reader->queue);
}

void frame_reader_free(frame_reader *reader) {
    for (int i = 0; i < reader->fd_count; i++)
        discard(reader, reader->fds[i].fd);
    free(reader->queue.data);
    *reader = (frame_reader){0};
}

static int queue_fd(frame_writer *writer, int fd) {
    struct frame_fd *entry = malloc(sizeof *entry);
    if (entry == NULL)
        return -ENOMEM;
    *entry = (struct frame_fd){.position = queue_end(&writer->queue),
                               .fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)};
    if (entry->fd < 0) {
        const int rc = -errno;
        free(entry);
        return rc;
    }
    *(writer->first_fd != NULL ? &writer->last_fd->next : &writer->first_fd) = entry;
    writer->last_fd = entry;
    return 0;
}

static void drop_first_fd(frame_writer *writer) {
    struct frame_fd *entry = writer->first_fd;
    writer->first_fd = entry->next;
    close(entry->fd);
    free(entry);
}

int frame_reserve_bytes(frame_writer *writer, size_t message_size, size_t payload_size, int fd,
                        uint8_t **message) {
    if (!within_limits(message_size, payload_size))
        return -EMSGSIZE;
    const size_t size = FRAME_HEADER_SIZE + message_size + payload_size;
    if (!queue_reserve(&writer->queue, size))
        return -ENOMEM;
    const int rc = fd >= 0 ? queue_fd(writer, fd) : 0;
    if (rc != 0)
        return rc;

    uint8_t *at = writer->queue.data + writer->queue.tail;
    const uint32_t sizes[2] = {htole32((uint32_t)message_size), htole32((uint32_t)payload_size)};
    memcpy(at, sizes, sizeof sizes);
    *message = at + FRAME_HEADER_SIZE;
    writer->queue.tail += size;
    return 0;
}

int frame_reserve(frame_writer *writer, const ProtobufCMessage *message, size_t payload_size,
                  int fd, uint8_t **payload) {
    const int rc = frame_reserve_bytes(writer, protobuf_c_message_get_packed_size(message),
                                       payload_size, fd, payload);
    if (rc == 0)
        *payload += protobuf_c_message_pack(message, *payload);
    return rc;
}

int frame_put(frame_writer *writer, const ProtobufCMessage *message, const void *payload,
              size_t payload_size, int fd) {
    uint8_t *room;
    const int rc = frame_reserve(writer, message, payload_size, fd, &room);
    if (rc == 0 && payload_size > 0)
        memcpy(room, payload, payload_size);
    return rc;
}

int frame_send(frame_writer *writer, int socket) {
    frame_queue *queue = &writer->queue;
    if (queue_size(queue) > 0 && writer->first_fd == NULL &&
        mailbox_put(writer->mailbox, queue->data + queue->head, queue_size(queue)))
        queue_consume(queue, queue_size(queue));
    while (queue_size(queue) > 0) {
        struct iovec bytes = {queue->data + queue->head, queue_size(queue)};
        struct msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
        fd_control control;
        const struct frame_fd *next = writer->first_fd;
        if (next != NULL && next->position == queue->position) {
            control = (fd_control){.bytes = {0}};
            control.header.cmsg_len = CMSG_LEN(sizeof(int));
            control.header.cmsg_level = SOL_SOCKET;
            control.header.cmsg_type = SCM_RIGHTS;
            memcpy(CMSG_DATA(&control.header), &next->fd, sizeof(int));
            header.msg_control = &control;
            header.msg_controllen = CMSG_SPACE(sizeof(int));
            next = next->next;
        }
        if (next != NULL) /* The next fd must start a call of its own. */
            bytes.iov_len = next->position - queue->position;

        const ssize_t sent = sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0)
            return errno == EINTR ? -EAGAIN : -errno;
        if (header.msg_control != NULL)
            drop_first_fd(writer);
        mailbox_note_sent(writer->mailbox, (size_t)sent);
        queue_consume(queue, (size_t)sent);
        if ((size_t)sent < bytes.iov_len)
            return -EAGAIN;
    }
    return 0;
}

size_t frame_unsent(const frame_writer *writer) {
    return queue_size(&writer->queue);
}

void frame_writer_trim(frame_writer *writer) {
    queue_trim(&writer->queue);
}

void frame_writer_free(frame_writer *writer) {
    while (writer->first_fd != NULL)
        drop_first_fd(writer);
    free(writer->queue.data);
    *writer = (frame_writer){0};
}

static void *arena_allocate(void *context, size_t size) {
    frame_arena *arena = context;
    if (size > FRAME_MAX_UNPACKED)
        return NULL;
    size = (size + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    if (arena->blocks == NULL || arena->blocks->size - arena->used < size) {
        const size_t room = size < SMALL_BLOCK ? SMALL_BLOCK : size;
        if (arena->total + room > FRAME_MAX_UNPACKED)
            return NULL;
        struct frame_block *block = malloc(sizeof *block + room);
        if (block == NULL)
            return NULL;
        *block = (struct frame_block){.next = arena->blocks, .size = room};
        *arena = (frame_arena){.blocks = block, .total = arena->total + room};
    }
    arena->used += size;
    return (char *)arena->blocks->data + arena->used - size;
}

static void arena_keep(void *context, void *pointer) {
    (void)context;
    (void)pointer;
}

static void arena_reuse(frame_arena *arena) {
    if (arena->total > SMALL_BLOCK)
        frame_arena_free(arena);
    arena->used = 0;
}

void *frame_copy(frame_arena *arena, const frame *from) {
    arena_reuse(arena);
    void *copy = arena_allocate(arena, from->message_size);
    return copy != NULL ? memcpy(copy, from->message, from->message_size) : NULL;
}

void *frame_unpack(frame_arena *arena, const ProtobufCMessageDescriptor *type, const frame *from) {
    arena_reuse(arena);
    ProtobufCAllocator allocator = {arena_allocate, arena_keep, arena};
    return protobuf_c_message_unpack(type, &allocator, from->message_size, from->message);
}

void frame_arena_free(frame_arena *arena) {
    while (arena->blocks != NULL) {
        struct frame_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
    *arena = (frame_arena){0};
}
