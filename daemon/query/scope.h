/* Memory and errors for one parse or one evaluation.
 *
 * Everything is allocated from the scope and freed with it, so an error needs no unwinding: bq_fail
 * jumps straight to the scope's owner, and no function in this directory returns a failure. */
#ifndef BULKHEAD_QUERY_SCOPE_H
#define BULKHEAD_QUERY_SCOPE_H

#include <setjmp.h>

#include "daemon/query/query.h"

typedef struct {
    struct bq_chunk *chunks;
    char *next;
    size_t room; /* At next. */
    size_t size; /* Of all chunks. */
} bq_arena;

typedef struct {
    bq_arena arena;
    bq_error *error;
    bool as_value_error; /* For now, a TypeError or an OverflowError is raised as that. */
    jmp_buf escape;
} bq_scope;

void bq_arena_free(bq_arena *arena);
/* Each is aligned to 16 bytes. */
void *bq_alloc(bq_scope *scope, size_t size); /* Zeroed. */
void *bq_duplicate(bq_scope *scope, const void *bytes, size_t size);

_Noreturn void bq_raise(bq_scope *scope, bq_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* For any struct that has a member named scope. */
#define bq_fail(owner, ...) bq_raise(&(owner)->scope, __VA_ARGS__)
#define bq_new(owner, type, count) ((type *)bq_alloc(&(owner)->scope, sizeof(type) * (count)))

#endif
