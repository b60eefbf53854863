#include "proto/mailbox.h"

#include <string.h>

enum { OPEN = 1 };

mailbox mailbox_in(void *pair, size_t size, mailbox_direction direction) {
    return (mailbox){(mailbox_header *)((char *)pair + direction * size / 2),
                     size / 2 - sizeof(mailbox_header)};
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* Where a position lies in the ring. *before_end is how many of size bytes fit there. */
static uint8_t *locate(mailbox box, uint64_t position, size_t size, size_t *before_end) {
    const size_t at = position % box.capacity;
    *before_end = size < box.capacity - at ? size : box.capacity - at;
    return (uint8_t *)(box.header + 1) + at;
}

bool mailbox_put(mailbox box, const void *bytes, size_t size) {
    if (box.header == NULL || size > box.capacity)
        return false;
    uint64_t state = box.header->state;
    const uint64_t socket_end = box.header->socket_end, received = box.header->received;
    const uint64_t sent = larger(state / 2, socket_end);
    if ((state & OPEN) == 0 || received < socket_end || sent - received > box.capacity - size)
        return false;
    size_t first;
    uint8_t *to = locate(box, sent, size, &first);
    memcpy(to, bytes, first);
    memcpy((uint8_t *)(box.header + 1), (const uint8_t *)bytes + first, size - first);
    return atomic_compare_exchange_strong(&box.header->state, &state, 2 * (sent + size) + OPEN);
}

void mailbox_note_sent(mailbox box, size_t size) {
    if (box.header != NULL)
        box.header->socket_end = larger(box.header->state / 2, box.header->socket_end) + size;
}

static size_t waiting(mailbox box, uint64_t state, uint64_t received) {
    const uint64_t size = state / 2 - received;
    return size <= box.capacity ? size : 0;
}

size_t mailbox_open(mailbox box, uint64_t received) {
    const uint64_t state = box.header != NULL ? box.header->state : OPEN;
    if ((state & OPEN) == 0)
        box.header->state |= OPEN;
    return waiting(box, state, received);
}

size_t mailbox_shut(mailbox box, uint64_t received) {
    uint64_t state = box.header != NULL ? box.header->state : 0;
    if ((state & OPEN) != 0)
        state = atomic_fetch_and(&box.header->state, ~(uint64_t)OPEN);
    return waiting(box, state, received);
}

void mailbox_copy(mailbox box, uint64_t received, void *to, size_t size) {
    size_t first;
    const uint8_t *from = locate(box, received, size, &first);
    memcpy(to, from, first);
    memcpy((uint8_t *)to + first, (const uint8_t *)(box.header + 1), size - first);
}

void mailbox_note_received(mailbox box, uint64_t received) {
    if (box.header != NULL)
        atomic_store_explicit(&box.header->received, received, memory_order_release);
}
