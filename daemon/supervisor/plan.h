/* A query with its names bound. bind.c makes it, and query.c guards and commits it. */
#ifndef BULKHEAD_SUPERVISOR_PLAN_H
#define BULKHEAD_SUPERVISOR_PLAN_H

#include "daemon/common/parses.h"
#include "daemon/supervisor/connection.h"

/* One variable: an argument, or a stored name however many of the text's names mean it. */
typedef struct {
    bq_variable variable;
    bq_array layout; /* What variable.array points to, if anything. Its owner is this binding. */
    array *array;    /* A reference: the upload, or what the name meant at admission. */

    const memory *buffer; /* An argument's, or NULL for the payload. */
    int64_t offset;

    ProtobufCBinaryData name; /* A stored name. */
    bool written;
    entry *entry;
    claim claim;

    Worker__Variable wire;
} binding;

typedef struct {
    parse *parsed;
    Worker__Evaluate order;
    Worker__Variable *wires[BQ_MAX_NAMES];
    uint32_t meanings[BQ_MAX_NAMES];
    int count;
    binding bindings[];
} plan;

/* The binding of a variable, as the worker numbers them. */
static inline binding *plan_variable(const plan *p, size_t index) {
    return (binding *)((char *)p->wires[index] - offsetof(binding, wire));
}

/* Parses the query, checks its arguments, makes r->detail its plan, and claims its locks. */
step plan_make(request *r);
/* Gives up what the plan holds, and uses up the query's handles even if it has none. */
void plan_end(request *r);

#endif
