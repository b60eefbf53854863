/* Host code that both back ends use. */
#ifndef BULKHEAD_KERNELS_SUPPORT_H
#define BULKHEAD_KERNELS_SUPPORT_H

#include "kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sets what bk_error says, and returns status. */
__attribute__((format(printf, 2, 3))) bk_status bk_fail(bk_status status, const char *format, ...);

void bk_note_corrupt_memory(void); /* Sets what bk_memory_is_corrupt says. */

bk_status bk_random_seed(int64_t *seed);

/* Makes sure that a mapping's list has a place for one more piece. */
bk_status bk_expect_piece(bk_mapping *mapping);
/* The room that a mapping needs for one more piece. An array that has grown will grow again, and
 * addresses cost nothing. */
int64_t bk_room_for_piece(const bk_mapping *mapping, int64_t size);

/* bk_probe, given room for its answer in host memory that tasks know by another address. */
enum { BK_PROBE_POINTS = 64 };
bk_status bk_probe_with(bk_device *device, int64_t *host, void *address);

static inline void bk_count(uint64_t *counter) {
    __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
}

static inline int64_t bk_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t bk_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t bk_divide_up(int64_t a, int64_t b) {
    return a / b + (a % b != 0);
}

/* The product of shape[first] to shape[last - 1]. */
static inline int64_t bk_points(const int64_t *shape, int first, int last) {
    int64_t points = 1;
    for (int axis = first; axis < last; axis++)
        points *= shape[axis];
    return points;
}

/* Lists the steps that a step reads, and returns how many there are. */
int bk_step_inputs(const bk_step *step, int inputs[3]);
bool bk_step_has_operand(const bk_step *step);

/* A bit for each step whose value changes along the axis. */
uint64_t bk_varying_steps(const bk_program *program, int axis);

/* What one move along the axis costs, in bytes of memory newly touched. */
int64_t bk_axis_cost(const bk_program *program, int axis);

/* Whether neighbouring outputs read memory that is closer than one output's successive values. If
 * so, all outputs along the last kept axis also have the same segment. */
bool bk_reduce_across(const bk_reduce *reduce);

/* Moves one entry of a shape or of strides, keeping the order of the rest. */
void bk_move_entry(int64_t *entries, int from, int to);
void bk_move_axis(bk_program *program, int from, int to);

/* In a transposition, loads run along one axis and stores along another. This cuts both into tiles,
 * if their lengths allow, so that neighbouring points use whole cache lines of each. */
void bk_tile(bk_program *program, bk_operand *output);
/* An axis whose length keeps a large transposition from being tiled, or -1. */
int bk_untiled_axis(const bk_program *program);
/* Leaves the program the whole tiles along that axis, and a copy of it the rest. */
void bk_cut_edge(bk_program *program, bk_program *edge, bk_operand *edge_output, int axis);

/* Whether the update is an addition, followed at most by what the store does anyway. */
bool bk_only_adds(const bk_scatter *scatter);

/* Saves all of a scatter's tiles beforehand, with tasks of its own. */
bk_status bk_save_tiles(bk_device *device, const bk_scatter *scatter);

/* A cache of allocations. Tasks run in order, so a block can be handed out again while the tasks
 * of its last holder are still running. */
typedef struct bk_block bk_block;
typedef struct {
    void *context;
    bk_status (*allocate)(void *context, int64_t size, void **out);
    void (*release)(void *context, void *data); /* Waits for the tasks that use it. */
    int64_t limit, held;
    bk_block *busy, *idle; /* The most recent first. */
    uint64_t *published;   /* Or NULL. */
} bk_pool;

/* Each back end defines this, and the pool implements the bk_scratch functions on it. */
bk_pool *bk_pool_of(const bk_device *device);
/* Releases idle blocks, the oldest first, until at most size is held or none is left. */
void bk_pool_trim(bk_pool *pool, int64_t size);
void bk_pool_clear(bk_pool *pool); /* Releases the busy blocks too. */

#ifdef __cplusplus
}
#endif

#endif
