/* What the tests of a back end share. Each program is linked once with each back end. */
#ifndef BULKHEAD_TESTS_KERNELS_HARNESS_H
#define BULKHEAD_TESTS_KERNELS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/scalar.h"
#include "kernels/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

extern bk_device *device;
extern bk_counters counters;

/* A cmocka group's setup and teardown. */
int open_device(void **state);
int close_device(void **state);
bool on_gpu(void);

/* These fail the test unless the back end says BK_OK. */
void must(bk_status status);
void *scratch(int64_t size);
void run(bk_task task);
bool finish(void); /* Waits, and returns whether an index was bad. */
void copy(void *to, const void *from, int64_t size);

/* Each of these appends a step and returns its number. */
int add_step(bk_program *program, bk_step step);
int add_constant(bk_program *program, bk_class type, bk_cell value);
int add_position(bk_program *program, bk_operand operand);
int add_load(bk_program *program, bk_operand operand, int offset);
int add_index(bk_program *program, int index, bk_bounds bounds, int64_t length, int64_t stride);
int add_apply(bk_program *program, bk_op op, int a, int b);
int add_with_integer(bk_program *program, bk_op op, int a, int64_t b);
int add_select(bk_program *program, int which, int yes, int no);

bk_task map_task(const bk_program *program, bk_operand output);
/* Sums the program's value, a float32 or float64, into float64s. */
bk_task sum_task(bk_program *program, int kept, void *output);
/* Sets dense elements to pseudo-random values: integers in [0, limit), or floats in [0, 1). */
void fill_random(void *data, bk_dtype dtype, int64_t count, int64_t limit);
int64_t read_integer(const void *data, bk_dtype dtype, int64_t at);
double seconds(void);

/* A cmocka test's setup and teardown. Its state is the path of an empty directory. */
int make_directory(void **state);
int remove_directory(void **state);

typedef struct {
    const char *name;
    bk_class result, operand;
} op_info;
extern const op_info ops[BK_OP_COUNT];

/* Does a task as types.h words it, a point at a time, and returns whether an index was bad. For a
 * pack, it stores the count and then the positions in the selection. */
bool run_reference(const bk_task *task);

#endif
