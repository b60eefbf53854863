/* Recognises the lookup table[ids]: a map that copies whole, dense rows to a dense output.
 *
 * A back end runs it with one read of each id, so the planner lets it read the ids where they lie,
 * even in memory that a client can change. Everything else gets a private copy first. */
#ifndef BULKHEAD_KERNELS_ROWS_H
#define BULKHEAD_KERNELS_ROWS_H

#include "kernels/types.h"

/* Wider rows are better shared between many threads, which the general map does. */
enum { BK_MAX_ROW_SIZE = 32768 };

typedef struct {
    char *output;
    const char *table;
    const void *ids; /* Dense. */
    bk_dtype id_dtype;
    bk_bounds bounds; /* A missing row is filled with zeros. */
    int64_t count, length;
    int64_t row_size, row_stride; /* In bytes. */
} bk_rows;

BK_INLINE bool bk_match_rows(const bk_map *map, bk_rows *rows) {
    const bk_program *program = map->program;
    const bk_step *load = &program->steps[0], *index = load + 1, *fetch = load + 2;
    if (program->step_count != 3 || program->value != 2 || program->rank > 2 ||
        map->offset != BK_NONE || load->kind != BK_LOAD || index->kind != BK_INDEX ||
        index->b != BK_NONE || fetch->kind != BK_LOAD || fetch->a != 1)
        return false;
    const bk_operand *ids = &program->operands[load->operand];
    const bk_operand *table = &program->operands[fetch->operand];
    const bool listed = ids->stride[0] != 0; /* A single id has no axis of its own. */
    const int last = program->rank - 1;
    const bool wide = program->rank > (int)listed;
    const int64_t width = wide ? program->shape[last] : 1, size = bk_dtype_size(table->dtype);
    if (table->dtype != map->output.dtype || width * size > BK_MAX_ROW_SIZE ||
        program->rank != listed + wide ||
        (listed &&
         (ids->stride[0] != 1 || table->stride[0] != 0 || map->output.stride[0] != width)) ||
        (wide &&
         (ids->stride[last] != 0 || table->stride[last] != 1 || map->output.stride[last] != 1)))
        return false;
    rows->output = (char *)map->output.data;
    rows->table = (const char *)table->data;
    rows->ids = ids->data;
    rows->id_dtype = ids->dtype;
    rows->bounds = (bk_bounds)index->bounds;
    rows->count = listed ? program->shape[0] : 1;
    rows->length = index->length;
    rows->row_size = width * size;
    rows->row_stride = index->stride * size;
    return true;
}

#endif
