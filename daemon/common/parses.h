/* A cache of parsed requests, bounded in bytes. The least recently used goes first. */
#ifndef BULKHEAD_COMMON_PARSES_H
#define BULKHEAD_COMMON_PARSES_H

#include "daemon/common/base.h"
#include "daemon/query/query.h"

enum { PARSES_MAX_SIZE = 8 << 20 };

typedef struct parse {
    bq_query *query;
    const bq_name *names;
    int name_count;
    bool writes;
    /* Private. */
    int references;
    size_t size;
    struct parse *prev, *next;
    UT_hash_handle hh;
    char text[];
} parse;

/* Returns a reference that the caller drops, or NULL and the error. */
parse *parse_get(const void *text, size_t size, bq_error *error);
void parse_drop(parse *parsed); /* Accepts NULL. */

#endif
