#include "proto/mailbox.h"

#include <string.h>

/* The low bits of the state. Above them is what the reader has received, or what is waiting. */
enum { SHUT, OPEN, FULL, KIND_BITS = 2 };

static uint64_t state_of(int kind, uint64_t count) {
    return count << KIND_BITS | (uint64_t)kind;
}

static size_t waiting(uint64_t state) {
    const uint64_t size = state >> KIND_BITS;
    return state == state_of(FULL, size) && size <= MAILBOX_SIZE - MAILBOX_HEADER_SIZE ? size : 0;
}

static uint64_t sent_by(const mailbox *box) {
    return atomic_load_explicit(&box->sent, memory_order_relaxed);
}

void mailbox_count(mailbox *box, size_t sent) {
    atomic_store_explicit(&box->sent, sent_by(box) + sent, memory_order_release);
}

bool mailbox_put(mailbox *box, const void *bytes, size_t size) {
    uint64_t open = state_of(OPEN, sent_by(box));
    if (size > sizeof box->bytes || box->state != open)
        return false;
    memcpy(box->bytes, bytes, size);
    if (!atomic_compare_exchange_strong(&box->state, &open, state_of(FULL, size)))
        return false;
    mailbox_count(box, size);
    return true;
}

size_t mailbox_recall(mailbox *box) {
    return waiting(atomic_exchange(&box->state, SHUT));
}

/* If the state changes meanwhile, the writer has filled it. */
static size_t move_to(mailbox *box, uint64_t wanted) {
    uint64_t state = box->state;
    if (state == wanted ||
        (waiting(state) == 0 && atomic_compare_exchange_strong(&box->state, &state, wanted)))
        return 0;
    return waiting(state);
}

size_t mailbox_open(mailbox *box, uint64_t received) {
    return move_to(box, state_of(OPEN, received));
}

size_t mailbox_shut(mailbox *box) {
    return move_to(box, SHUT);
}

bool mailbox_take(mailbox *box, void *to, size_t size) {
    uint64_t full = state_of(FULL, size);
    memcpy(to, box->bytes, size);
    return atomic_compare_exchange_strong(&box->state, &full, SHUT);
}
