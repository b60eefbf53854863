/* Seeded random data and programs. All their memory lies in one arena, so that a whole task can be
 * copied to the device and back, and a store to any wrong place is seen. */
#ifndef BULKHEAD_TESTS_KERNELS_RANDOM_H
#define BULKHEAD_TESTS_KERNELS_RANDOM_H

#include "tests/kernels/harness.h"

#define PICK(...) ((const int64_t[]){__VA_ARGS__})[below(COUNT(((const int64_t[]){__VA_ARGS__})))]

enum { ARENA_SIZE = 256 << 20 };
extern char *arena;
extern int64_t arena_used;

void start_trial(uint64_t seed); /* Empties the arena. */
int64_t below(int64_t limit);
bool one_in(int odds);

/* Random elements, of which some are extreme. The address is now and then not aligned to 16. */
void *random_elements(bk_dtype dtype, int64_t count);
bk_dtype random_dtype(bk_class type);
/* For an axis of this length. Now and then a few are outside it. */
void fill_indices(bk_dtype dtype, void *data, int64_t count, int64_t length);

/* Returns the rank. */
int random_shape(int64_t *shape, int most_axes, int64_t most_points);
/* Distinct elements in some layout. It is constant along the axes with a bit in `constant`. */
bk_operand random_operand(bk_dtype dtype, int rank, const int64_t *shape, unsigned constant);

/* The maths library's ops differ between devices in the last bits. Programs here have none. */
bool is_exact(bk_op op);
/* Gives a program with a shape its steps, leaving room for a few more and for one operand. */
void random_steps(bk_program *program);
/* Appends whatever turns the program's value into one of that class. */
int convert_value(bk_program *program, bk_class type);

#endif
