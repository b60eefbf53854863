/* Any text, through the parser, the planner and the CPU's kernels.
 *
 * Every array and temporary is its own malloc, so ASan sees a task that strays. The target also
 * holds the evaluator to its contracts: the supervisor's verdict is the worker's, and putting back
 * the announced regions undoes every write. */
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/query/query.h"
#include "kernels/kernels.h"

enum { MAX_SIZE = 1 << 16, MAX_KEPT = 256 };

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fputs("broken: " #condition "\n", stderr);                                             \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* A name's first letter picks its array. Capitals are arguments. */
static const bq_array models[] = {
    ['a' - 'a'] = {BK_FLOAT32, 3, .shape = {2, 3, 4}},
    ['b' - 'a'] = {BK_INT8, 2, .shape = {4, 4}},
    ['c' - 'a'] = {BK_COMPLEX64, 1, .shape = {4}},
    ['d' - 'a'] = {BK_FLOAT64, 1, .shape = {4}},
    ['e' - 'a'] = {BK_FLOAT32, 2, .shape = {0, 3}},
    ['f' - 'a'] = {BK_FLOAT16, 2, .shape = {3, 4}},
    ['g' - 'a'] = {BK_BFLOAT16, 1, .shape = {4}},
    ['h' - 'a'] = {BK_UINT64, 1, .shape = {3}},
    ['i' - 'a'] = {BK_INT64, 1, .shape = {3}},
    ['j' - 'a'] = {BK_INT32, 2, .shape = {2, 1}},
    ['k' - 'a'] = {BK_INT16, 0, .shape = {0}},
    ['l' - 'a'] = {BK_BOOL, 2, .shape = {2, 3}},
    ['m' - 'a'] = {BK_BOOL, 1, .shape = {4}},
};

typedef struct {
    const bq_array *array;
    char *before; /* The whole array. */
    char *covered;
    int64_t size, capacity; /* At the start, and the most since. */
} saved;

static bk_device *device;
static void *kept[MAX_KEPT];
static int kept_count, scratch_count;
static saved originals[BQ_MAX_NAMES];
static int original_count;

static int64_t size_of(const bq_array *array) {
    return bq_array_size(array->dtype, array->rank, array->shape);
}

static void *keep(int64_t size) {
    if (size > MAX_SIZE || kept_count == MAX_KEPT)
        return NULL;
    return kept[kept_count++] = calloc(1, size > 0 ? size : 1);
}

static bq_status run(void *context, const bk_task *task) {
    const bk_program *program = task->kind == BK_MAP      ? task->map.program
                                : task->kind == BK_REDUCE ? task->reduce.program
                                : task->kind == BK_PACK   ? task->pack.program
                                                          : NULL;
    const int64_t points =
        program != NULL ? bq_array_size(BK_BOOL, program->rank, program->shape) : 1;
    (void)context;
    REQUIRE(points > 0);
    return points <= MAX_SIZE && bk_run(device, task) == BK_OK ? BQ_OK : BQ_MEMORY_ERROR;
}

static bq_status await(void *context, bool *bad_index) {
    (void)context;
    REQUIRE(bk_wait(device, bad_index) == BK_OK);
    return BQ_OK;
}

static bq_status scratch(void *context, int64_t size, void **out) {
    (void)context;
    if (size > MAX_SIZE)
        return BQ_MEMORY_ERROR;
    *out = aligned_alloc(16, (size + 15) / 16 * 16);
    scratch_count++;
    return BQ_OK;
}

static void scratch_free(void *context, void *memory) {
    (void)context;
    scratch_count--;
    free(memory);
}

static bq_status result(void *context, bq_array *array) {
    (void)context;
    array->data = keep(size_of(array));
    return array->data != NULL ? BQ_OK : BQ_MEMORY_ERROR;
}

static bq_status create(void *context, const bq_array *like, bq_array **out) {
    if ((*out = keep(sizeof **out)) == NULL)
        return BQ_MEMORY_ERROR;
    **out = *like;
    return result(context, *out);
}

static bq_status before_write(void *context, const bq_array *array, const bk_region *region,
                              bk_undo *later) {
    REQUIRE(later == NULL); /* No array here is large enough. */
    const int size = bk_dtype_size(array->dtype);
    const int64_t width = bq_array_size(BK_BOOL, region->rank, region->shape);
    const saved *original = originals;
    (void)context;
    while (original->array != array)
        REQUIRE(++original < originals + original_count);
    for (int64_t row = 0; row < region->rows; row++) {
        const int64_t offset = region->offsets != NULL ? region->offsets[row] : 0;
        if (offset == BK_MISSING)
            continue;
        REQUIRE(offset >= region->lowest && offset <= region->highest);
        for (int64_t element = 0; element < width; element++) {
            int64_t at = offset, rest = element;
            for (int d = 0; d < region->rank; rest /= region->shape[d++])
                at += rest % region->shape[d] * region->base.stride[d];
            memset(original->covered + ((char *)region->base.data - (char *)array->data) +
                       at * size,
                   1, size);
        }
    }
    return BQ_OK;
}

static bq_status commit(void *context, const bq_array *array, const bk_region *region) {
    (void)array;
    (void)region;
    (void)context;
    abort(); /* No array here is large enough. */
}

/* The array moves every time, so a stale address is caught. */
static bq_status resize(void *context, bq_array *array, const bq_array *like, bool *done) {
    saved *original = originals;
    (void)context;
    while (original->array != array)
        REQUIRE(++original < originals + original_count);
    const int64_t size = size_of(like) > original->capacity ? size_of(like) : original->capacity;
    char *moved = keep(size), *covered = keep(size);
    if (moved == NULL || covered == NULL)
        return BQ_MEMORY_ERROR;
    original->covered = memcpy(covered, original->covered, original->capacity);
    memcpy(moved, array->data, original->capacity);
    ASAN_POISON_MEMORY_REGION(array->data, original->capacity);
    original->capacity = size;
    *array = *like;
    array->data = moved;
    *done = true;
    return BQ_OK;
}

/* Only arrays of an odd size get one. */
static bq_status find_index(void *context, const bq_array *keys, bq_index *out) {
    const int64_t count = size_of(keys) / bk_dtype_size(keys->dtype);
    int64_t slots = 2;
    while (slots < 2 * count)
        slots *= 2;
    *out = (bq_index){count % 2 == 1 ? keep((slots + BK_EXTRA_SLOTS) * 16) : NULL, slots};
    const bk_task task = {BK_HASH,
                          .hash = {keys->data, keys->dtype, count, out->table, .slots = slots}};
    return out->table != NULL ? run(context, &task) : BQ_OK;
}

static const void *pin(void *context, const void *bytes, int64_t size) {
    void *copy = keep(size);
    (void)context;
    return copy != NULL ? memcpy(copy, bytes, size) : NULL;
}

static bool peek(void *context, const bq_array *argument, int64_t offset, void *out, size_t size) {
    (void)context;
    memcpy(out, (const char *)argument->data + offset, size);
    return true;
}

static bq_variable make_variable(const char *name) {
    const bool argument = *name >= 'A' && *name <= 'Z';
    const size_t model = (unsigned char)*name - (argument ? 'A' : 'a');
    bq_variable variable = {.kind = BQ_STORED};
    if (model >= sizeof models / sizeof models[0] || create(NULL, &models[model], &variable.array))
        return (bq_variable){.kind = BQ_STORED};
    const int64_t size = size_of(variable.array);
    const int step = bk_dtype_size(variable.array->dtype);
    for (int64_t i = 0; i * step < size; i++)
        ((char *)variable.array->data)[i * step] = (char)((i + strlen(name)) % (2 + strlen(name)));
    char *before = memcpy(keep(size), variable.array->data, size);
    originals[original_count++] = (saved){variable.array, before, keep(size), size, size};
    variable.kind = argument ? BQ_ARGUMENT : BQ_STORED;
    return variable;
}

static void compare_outcomes(const bq_outcome *guard, const bq_outcome *real) {
    const bq_status verdict = guard->error.status, status = real->error.status;
    if (status == BQ_MEMORY_ERROR || status == BQ_LIMIT_ERROR || verdict == BQ_MEMORY_ERROR ||
        verdict == BQ_LIMIT_ERROR)
        return;
    REQUIRE(verdict == BQ_NEEDS_DATA || verdict == status);
    if (!guard->needs.complete || status != BQ_OK)
        return;
    REQUIRE(strcmp(guard->structure, real->structure) == 0);
    REQUIRE(guard->needs.result_size == real->needs.result_size &&
            guard->needs.created_size == real->needs.created_size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const bq_engine engine = {run,          await,  scratch, scratch_free, create, result,
                                     before_write, commit, resize,  find_index,   pin};
    static bk_cell mailbox;
    static const bk_bounds modes[] = {BK_RAISE, BK_WRAP, BK_SKIP};
    static bk_counters counters;
    static bq_outcome guard, real;
    if (device == NULL)
        REQUIRE(bk_open(&(bk_options){.threads = 1, .counters = &counters}, &device) == BK_OK);
    bq_query *query = bq_parse((const char *)data, size, &guard.error);
    if (query == NULL)
        return 0;

    int count;
    const bq_name *names = bq_query_names(query, &count);
    bq_variable variables[2][BQ_MAX_NAMES], *bound[2][BQ_MAX_NAMES];
    for (int i = 0; i < count; i++) {
        variables[0][i] = variables[1][i] = make_variable(names[i].text);
        bound[0][i] = &variables[0][i];
        bound[1][i] = &variables[1][i];
    }
    bq_evaluate(&(bq_request){query, bound[0], modes[size % 3], .peek = peek}, &guard);
    bq_evaluate(&(bq_request){query, bound[1], modes[size % 3], &engine, peek, .mailbox = &mailbox,
                              .repeat_room = INT64_MAX},
                &real);
    compare_outcomes(&guard, &real);
    REQUIRE(scratch_count == 0);

    for (; original_count > 0; original_count--) {
        const saved *original = &originals[original_count - 1];
        for (int64_t i = 0; i < original->size; i++)
            REQUIRE(original->covered[i] ||
                    original->before[i] == ((char *)original->array->data)[i]);
    }
    while (kept_count > 0)
        free(kept[--kept_count]);
    bq_query_free(query);
    return 0;
}
