#include "daemon/query/scope.h"

#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Under ASan the gap after each allocation is poisoned, so that an overrun is seen. */
enum { ALIGNMENT = 16, FIRST_CHUNK = 2048 };

struct bq_chunk {
    struct bq_chunk *previous;
    _Alignas(ALIGNMENT) char bytes[];
};

void bq_arena_free(bq_arena *arena) {
    for (struct bq_chunk *chunk = arena->chunks, *previous; chunk != NULL; chunk = previous) {
        previous = chunk->previous;
        free(chunk);
    }
}

static void *take(bq_scope *scope, size_t size) {
    bq_arena *arena = &scope->arena;
    const size_t taken = (size + ALIGNMENT) & ~(size_t)(ALIGNMENT - 1);
    if (taken > arena->room) {
        const size_t room = taken + FIRST_CHUNK + arena->size / 2;
        if (arena->size + room > BQ_MAX_PLAN)
            bq_raise(scope, BQ_LIMIT_ERROR, "the request is too complex to plan in %d MiB",
                     BQ_MAX_PLAN >> 20);
        struct bq_chunk *chunk = malloc(sizeof *chunk + room);
        if (chunk == NULL)
            bq_raise(scope, BQ_MEMORY_ERROR, "out of host memory");
        chunk->previous = arena->chunks;
        *arena = (bq_arena){chunk, chunk->bytes, room, arena->size + room};
        ASAN_POISON_MEMORY_REGION(chunk->bytes, room);
    }
    void *memory = arena->next;
    arena->next += taken;
    arena->room -= taken;
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    return memory;
}

void *bq_alloc(bq_scope *scope, size_t size) {
    return memset(take(scope, size), 0, size);
}

void *bq_duplicate(bq_scope *scope, const void *bytes, size_t size) {
    return memcpy(take(scope, size), bytes, size);
}

void bq_raise(bq_scope *scope, bq_status status, const char *format, ...) {
    char *message = scope->error->message;
    size_t end = sizeof scope->error->message;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(message, end, format, arguments);
    va_end(arguments);
    if (length >= (int)end) { /* Cut between characters, so that it stays UTF-8. */
        for (end -= sizeof "..."; (message[end] & 0xc0) == 0x80;)
            end--;
        memcpy(message + end, "...", sizeof "...");
    }
    const bool recast =
        scope->as_value_error && (status == BQ_TYPE_ERROR || status == BQ_OVERFLOW_ERROR);
    scope->error->status = recast ? BQ_VALUE_ERROR : status;
    longjmp(scope->escape, 1);
}
