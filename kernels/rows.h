/* Recognises the lookup table[ids]: a map that copies whole, dense rows to a dense output. The ids
 * may first be looked up in a hash table, as in table[index_of(keys, ids)].
 *
 * A back end runs it with one read of each id, so the planner lets it read the ids where they lie,
 * even in memory that a client can change. Everything else gets a private copy first. */
#ifndef BULKHEAD_KERNELS_ROWS_H
#define BULKHEAD_KERNELS_ROWS_H

#include "kernels/scalar.h"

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
    const bk_slot *index;         /* If it is not NULL, each id is a key of this table. */
    uint8_t slot_bits;
    bool refuses_top_bit, must_find; /* A key that must be found, and is not, is a bad index. */
} bk_rows;

/* The steps from a load to the index of a lookup, which must be no more than a probe and its check.
 */
BK_INLINE bool bk_match_probe(const bk_program *program, bk_rows *rows) {
    const bk_step *probe = &program->steps[1], *check = probe + 1;
    rows->index = (const bk_slot *)0;
    rows->slot_bits = 0;
    rows->refuses_top_bit = false;
    rows->must_find = program->step_count == 5;
    if (program->step_count == 3)
        return true;
    if (probe->kind != BK_PROBE || (probe->stride != 0 && probe->stride != BK_MISSING))
        return false;
    rows->index = (const bk_slot *)program->operands[probe->operand].data;
    while ((int64_t)1 << rows->slot_bits < probe->length)
        rows->slot_bits++;
    rows->refuses_top_bit = probe->stride != 0;
    return !rows->must_find ||
           (check->kind == BK_INDEX && check->a == 1 && check->b == BK_NONE &&
            check->bounds == BK_STRICT && check->stride == 1 && check->length == check[1].length);
}

BK_INLINE int64_t bk_index_slots(const bk_rows *rows) {
    return (int64_t)1 << rows->slot_bits;
}

/* Turns what the index says of a key into an int64 id that is yet to be bounded. */
BK_INLINE int64_t bk_check_found(const bk_rows *rows, int64_t found, bool *bad_index) {
    if (!rows->must_find || (found >= 0 && found < rows->length))
        return found;
    *bad_index = true;
    return BK_MISSING;
}

BK_INLINE int64_t bk_find_row(const bk_rows *rows, int64_t key, bool *bad_index) {
    const int64_t refused = rows->refuses_top_bit ? BK_MISSING : 0;
    return bk_check_found(rows, bk_look_up(rows->index, bk_index_slots(rows), key, refused),
                          bad_index);
}

/* The row of an id, which has been found if it was a key. It is negative for a missing row. */
BK_INLINE int64_t bk_bound_row(const bk_rows *rows, int64_t id, bool *bad_index) {
    const bool is_unsigned = rows->id_dtype == BK_UINT64 && rows->index == (const bk_slot *)0;
    const int64_t row = bk_bound(rows->bounds, is_unsigned, id, rows->length);
    *bad_index |= row < 0 && bk_bounds_fail(rows->bounds);
    return row;
}

BK_INLINE bool bk_match_rows(const bk_map *map, bk_rows *rows) {
    const bk_program *program = map->program;
    const int end = program->step_count - 1;
    if (end < 2 || end > 4 || program->value != end || program->rank > 2 || map->offset != BK_NONE)
        return false;
    const bk_step *load = &program->steps[0], *fetch = load + end, *index = fetch - 1;
    if (load->kind != BK_LOAD || index->kind != BK_INDEX || index->a != end - 2 ||
        index->b != BK_NONE || fetch->kind != BK_LOAD || fetch->a != end - 1 ||
        !bk_match_probe(program, rows))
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
