/* The request language: text to tree, and tree to tasks. No I/O and no global state.
 *
 * The supervisor and the worker run the same evaluator. The worker gives it an engine, which
 * carries the tasks out. The supervisor gives it none, and so learns all that shapes, dtypes and
 * literals decide: the same errors in the same words, without a device.
 *
 * Workers reuse plans, so tasks may depend on an array's address only through its alignment to 16.
 */
#ifndef BULKHEAD_QUERY_QUERY_H
#define BULKHEAD_QUERY_QUERY_H

#include <stddef.h>

#include "kernels/types.h"

enum {
    BQ_MAX_TEXT = 65536, /* Bytes in a request's text. */
    BQ_MAX_NESTING = 64, /* Depth of an expression. */
    BQ_MAX_STATEMENTS = 1024,
    BQ_MAX_NAMES = 1024,      /* Distinct names in a request, local ones included. */
    BQ_MAX_RESULTS = 1024,    /* Arrays in a result. */
    BQ_MAX_OPERATIONS = 4096, /* Operators, calls and subscripts in a request. */
    BQ_MAX_PLAN = 32 << 20,   /* Bytes to plan one, which also bounds the time to admit it. */
};
#define BQ_MAX_POINTS ((int64_t)1 << 40) /* Elements that one task visits. */

/* Numbered as the protocol's errors are. */
typedef enum {
    BQ_OK,
    BQ_INDEX_ERROR,
    BQ_MEMORY_ERROR,
    BQ_VALUE_ERROR,
    BQ_TYPE_ERROR,
    BQ_NAME_ERROR,
    BQ_SYNTAX_ERROR,
    BQ_OVERFLOW_ERROR,
    BQ_ZERO_DIVISION_ERROR,
    BQ_AXIS_ERROR,
    BQ_ATTRIBUTE_ERROR,
    BQ_LIMIT_ERROR,
    BQ_ASSERTION_ERROR = 21,
    BQ_KEY_ERROR,
    BQ_ENGINE_ERROR = 100, /* The engine failed or stopped the request, and knows why. */
    BQ_NEEDS_DATA, /* Without an engine: nothing is wrong so far, and a worker must run it. */
} bq_status;

typedef struct {
    bq_status status;
    char message[512]; /* UTF-8, without the class. It may quote the request, controls and all. */
} bq_error;

/* Parsing. A query is immutable, and can be evaluated any number of times. */

typedef struct bq_query bq_query;

typedef struct {
    const char *text;
    bool written; /* Assigned, deleted or changed in place. */
    bool
        rebound; /* It may end with another array or shape, or none, and not just other elements. */
} bq_name;

/* Returns NULL and fills error on failure. The text need not be terminated or valid. */
bq_query *bq_parse(const char *text, size_t size, bq_error *error);
void bq_query_free(bq_query *query);
size_t bq_query_size(const bq_query *query); /* Bytes of memory that it holds. */
/* The names that the caller must bind: all but the local ones. They live as long as query. */
const bq_name *bq_query_names(const bq_query *query, int *count);
/* NULL if an argument may have this name, else why not. */
const char *bq_refuse_argument_name(const char *name);

/* Evaluation. */

const char *bq_dtype_name(bk_dtype dtype);
/* The bytes in such an array, or -1 if a length is negative or the size overflows. */
int64_t bq_array_size(bk_dtype dtype, int rank, const int64_t *shape);

/* A dense array in C order. */
typedef struct {
    bk_dtype dtype;
    int rank;
    int64_t shape[BK_MAX_RANK];
    void *data;  /* Where tasks address it. Unused without an engine, or when it is empty. */
    void *owner; /* The caller's. */
} bq_array;

/* A number as Python has it, which takes its dtype from what it meets. */
typedef struct {
    enum { BQ_BOOL, BQ_INT, BQ_FLOAT, BQ_COMPLEX } kind;
    __int128 integer; /* BQ_BOOL and BQ_INT, in [-2^63, 2^64). */
    double re, im;
} bq_number;

/* A hash table that gives the first position of each element of an array. */
typedef struct {
    bk_slot *table; /* NULL if there is none. */
    int64_t slots;
} bq_index;

/* What a name means. Names that mean one stored array must share one variable. */
typedef struct {
    enum {
        BQ_STORED,   /* array, or NULL if there is none by that name. If any of its names is
                      * written, its data is the writable mapping. */
        BQ_ARGUMENT, /* array, in pinned host memory that may change and need not be aligned. */
        BQ_UPLOAD,   /* array, on the device. A stored name may take it over with no copy. */
        BQ_NUMBER,
    } kind;
    const char *stored_name; /* BQ_STORED: for messages. */
    bool is_scalar;          /* A 0-d argument that is a NumPy scalar, such as int32(3). */
    bool from_list;          /* An argument that the caller wrote as a list of numbers. */
    bq_number number;
    /* After a successful evaluation a BQ_STORED variable holds what its name must now mean: the
     * same array, NULL, one from another variable, or one from the engine's create. No two hold the
     * same. Otherwise it is unchanged. */
    bq_array *array;
    int slot; /* The evaluator's own. Any value will do. */
} bq_variable;

/* Each returns BQ_OK, BQ_MEMORY_ERROR or BQ_ENGINE_ERROR, and a failure ends the evaluation. */
typedef struct {
    bq_status (*run)(void *context, const bk_task *task);
    bq_status (*wait)(void *context, bool *bad_index);
    bq_status (*scratch)(void *context, int64_t size, void **out);
    void (*scratch_free)(void *context, void *scratch);
    /* A new array like this one, possibly empty, to be stored. The engine owns it, and drops it
     * afterwards unless a variable holds it. The evaluator fills all of it. */
    bq_status (*create)(void *context, const bq_array *like, bq_array **out);
    /* Sets array->data to where the next array of the result must be put, aligned to 16 bytes. It
     * is called for empty arrays too. The evaluator stores there, and never loads. */
    bq_status (*result)(void *context, bq_array *array);
    /* Called before each task that changes an array of a variable, with the elements that it may
     * change. If the evaluation then fails, or the process dies, the engine must put back what they
     * hold now, latest first. Unless `later` is NULL, the region is a dense line, and the engine
     * may fill that to have the task save it. */
    bq_status (*before_write)(void *context, const bq_array *array, const bk_region *region,
                              bk_undo *later);
    /* Called in place of that, only if repeat_room allows, for a large write that is all that the
     * request does and that reads nothing of its target. Every check has passed. If the process now
     * dies, the caller must have the request run again, with the same arguments, to finish it.
     * The region may be NULL, unless the request has exact_regions. */
    bq_status (*commit)(void *context, const bq_array *array, const bk_region *region);
    /* Gives the array of a written variable the shape of `like`, and keeps its bytes as far as both
     * reach. Neither is empty. Its data may move. The engine may decline to make it smaller, and
     * then it is copied. If the evaluation fails, the array must keep the shape that it had. */
    bq_status (*resize)(void *context, bq_array *array, const bq_array *like, bool *done);
    /* The index of a BQ_STORED variable's integers as they are now, or none if there is no room for
     * it. It stays as it is until the next call that follows a change to the array. */
    bq_status (*index)(void *context, const bq_array *keys, bq_index *out);
    /* Copies a few bytes to host memory that tasks can address until the evaluation ends. Returns
     * that address, which is aligned to 16 bytes, or NULL if there is no room. */
    const void *(*pin)(void *context, const void *bytes, int64_t size);
} bq_engine;

typedef struct {
    const bq_query *query;
    bq_variable *const *variables; /* One for each of bq_query_names. */
    bk_bounds bounds;              /* BK_RAISE, BK_WRAP or BK_SKIP. */
    const bq_engine *engine;       /* NULL in the supervisor. */
    /* Reads a few bytes of a BQ_ARGUMENT on the host. Returns false if it cannot. */
    bool (*peek)(void *context, const bq_array *argument, int64_t offset, void *out, size_t size);
    void *context;
    /* With an engine. */
    bk_cell *mailbox; /* Host memory for tasks to copy a value to. */
    int64_t
        repeat_room; /* The scratch that a second run could count on, or 0 if there can be none. */
    /* For a request that writes nothing: return without the last wait. The answer stands only if
     * the caller's own wait then finds no bad index. */
    bool leave_running;
    /* The engine pays for every byte of a written region, so none is wider than it must be. */
    bool exact_regions;
} bq_request;

enum { BQ_MAX_STRUCTURE = 4 * BQ_MAX_RESULTS };

/* What a request will take, as far as an evaluation without an engine could follow it. */
typedef struct {
    int64_t created_size, result_size, scratch_size; /* Bytes of device memory. */
    int result_count;
    int64_t points; /* That its tasks visit, weighted by cost. */
    bool waits;     /* It starts a task after waiting for another. */
    bool searches;  /* It has a search task, which may share a scan with others. */
    bool indexes;   /* It asks for the index of an array of keys. */
    bool complete;  /* No shape depends on data, so the sizes of arrays and results are exact. */
} bq_needs;

typedef struct {
    bq_error error;
    /* The result: "" for none, "a" for an array, "(aa)" for a tuple; inside one, "n" is None. */
    char structure[BQ_MAX_STRUCTURE];
    int result_count;
    bq_array results[BQ_MAX_RESULTS];
    bq_needs needs;
} bq_outcome;

/* With an engine, returns once all its tasks are over, unless the engine failed.
 *
 * Without one, BQ_OK means that the request is finished: its results are all empty and it at most
 * deletes or moves arrays. An error is final. BQ_NEEDS_DATA means that it is admitted. */
bq_status bq_evaluate(const bq_request *request, bq_outcome *outcome);

#endif
