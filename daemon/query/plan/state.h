/* One evaluation: its memory, its variables, its tasks and its pending index checks. */
#ifndef BULKHEAD_QUERY_STATE_H
#define BULKHEAD_QUERY_STATE_H

#include <string.h>

#include "daemon/query/plan/node.h"
#include "daemon/query/scope.h"

typedef struct bq_deferred bq_deferred;

struct bq_block {
    enum {
        BQ_BLOCK_STORED, /* Or uploaded. */
        BQ_BLOCK_CREATED,
        BQ_BLOCK_SCRATCH,
        BQ_BLOCK_ARGUMENT, /* This and a literal are copied to scratch when a task first needs them.
                            */
        BQ_BLOCK_LITERAL,
    } kind;
    bool writable;
    bool was_named;  /* It was a stored name's when the request began. */
    bk_dtype dtype;  /* If so. */
    bool has_shrunk; /* In place, so what lies past its end may have to be put back. */
    int holders;     /* How many arrays that names hold lie in it. */
    bool addressed;  /* Some task may have used it. */
    char *data;      /* Where tasks address it, once they can. */
    int64_t size;
    bq_array *array; /* Unless it is scratch or a literal. */
    char *literal;
    /* If this is set, the block is the positions of a mask's true elements, and they are listed
     * only when a task needs them. Most go straight from the mask to where they are wanted. */
    const bq_node *selection;
    int64_t points;        /* In that mask. */
    bq_deferred *deferred; /* What will fill it, if that has not been started. */
    bq_block *next_scratch;
};

/* Work that is not a step of a program, and that waits until its outcome is needed. It is the first
 * member of a struct that says what to do. */
struct bq_deferred {
    /* Computes the outcome into a dense view of its dtype and size. Called without an engine too.
     */
    void (*fill)(bq_state *s, const bq_deferred *work, const bq_node *destination);
    const bq_node *outcome; /* A dense view of the whole block. */
    bq_deferred *next;
    /* All the trees that it reads. Work that lists none never fills an array that exists. */
    const bq_node *inputs[3];
    int64_t scratch; /* More than filling it takes, in bytes, the back end's share included. */
};

/* The host checks a list of this many indices sooner than a task would start. */
enum { BQ_SHORT_LIST = 1024 };

/* An index that must be in bounds. A task that evaluates all of it checks it on the way, and only
 * raises a flag. Which element of which check was bad is worked out afterwards, off the fast path.
 */
struct bq_check {
    bq_node *index;
    bk_bounds bounds;
    int64_t length;
    int axis;
    const char *complaint; /* NULL means NumPy's IndexError. */
    bq_status status;      /* Of the complaint, if it is not a ValueError. */
    bq_node
        *ids; /* If set, the index is their positions, and a bad one is a KeyError for its id. */
    const struct bq_expr *site;
    bool performed;
    bq_check *next;
};

/* Dense bounds on the last axis of a fold, for each place on another. */
typedef struct {
    int axis;
    const bq_node *begins, *ends;
    bool from_first; /* None is empty, and a sum starts from its first term and not from +0. */
    bool all_short;  /* As bk_reduce's short_segments. */
} bq_segments;

typedef struct {
    bq_deferred work;
    const bq_node *terms;
    int kept;
    bk_op op;
    bq_segments segments; /* Zeros if it has none. */
    bk_op finish;         /* Applied to each total, unless it is BK_SAME. It keeps the class. */
    bool only_checks;
    bool as_product; /* If it is a row sum it runs as a product, and is not carried in 64 bits. */
    bool in_search;  /* It and the folds that it reads have been marked so for a search. */
} bq_folding;

/* The arrays that NumPy would have in one piece of memory, though here each name has its own. */
struct bq_kin {
    int holders;
};

/* What one or more names hold. */
typedef struct {
    bq_variable *variable; /* NULL for a local name. */
    const char *name;
    bq_value value;
    bq_block *home; /* Its array's when the request began. */
} bq_slot;

struct bq_state {
    bq_scope scope;
    const bq_request *request;
    const bq_engine *engine;
    bq_outcome *outcome;

    const struct bq_expr *site; /* What is being evaluated, for messages. */
    int structure_length;

    bq_slot **slots; /* By the place of the name, which is negative for a local one. */
    bq_slot *held;   /* Each once. The first has no name, and is for unpacking. */
    int held_count;
    bq_block *target;     /* What the current write may change. */
    bq_slot *target_slot; /* The only holder of that, if it is not NULL. */
    bool only_statement;  /* With an engine: its write, if any, is all that the request does. */

    bq_block *scratch;
    int64_t scratch_size;
    bq_check *checks, *last_check;
    bq_deferred *pending; /* The oldest first. */
    bool running;         /* A task has been started since the last wait. */
    bool waited;          /* Without an engine: one would have been waited for by now. */
    bool needs_run;       /* Without an engine: there was work for one. */
    bool undecided;       /* Without an engine: data that it cannot see may have raised an error. */
    bool may_complain;    /* And that may be other than an IndexError. */
};

/* memory.c */

bq_array bq_describe(bk_dtype dtype, const bq_shape *shape);
bq_node *bq_new_scratch(bq_state *s, bk_dtype dtype, const bq_shape *shape);
bq_node *bq_new_array(bq_state *s, bk_dtype dtype, const bq_shape *shape); /* To be stored. */
bq_node *bq_new_literal(bq_state *s, bk_dtype dtype, const bq_shape *shape);
bq_node *bq_new_positions(bq_state *s, const bq_node *selection, int64_t points, int64_t count);
/* Whether value is all of some deferred work's outcome, and that could fill the view instead. */
bool bq_can_redirect(const bq_node *view, const bq_node *value);
void bq_redirect(bq_state *s, const bq_node *view, const bq_node *value); /* Has it do that. */
bq_node *bq_new_result(bq_state *s, bk_dtype dtype, const bq_shape *shape);
/* A view of scratch that work will fill, and that has no memory until then. */
bq_node *bq_new_deferred(bq_state *s, bq_deferred *work, bk_dtype dtype, const bq_shape *shape);
/* The work need not be done: its consumer has another way. Addressing its block still does it. */
void bq_withdraw(bq_state *s, const bq_deferred *work);
void bq_start_pending(bq_state *s); /* Starts all deferred work that has not been withdrawn. */
/* Frees the scratch that no name holds, or all of it. */
void bq_free_scratch(bq_state *s, bool all);
/* Frees the scratch that has been taken since s->scratch was `mark`. No name holds any of it. */
void bq_free_scratch_since(bq_state *s, const bq_block *mark);
/* Where a task that reads each element once can find one of an argument. NULL for any other. */
void *bq_argument_address(const bq_block *block, bk_dtype dtype, int64_t origin);
/* Where tasks find the element at `origin` of a block. */
void *bq_address(bq_state *s, bq_block *block, bk_dtype dtype, int64_t origin);
void *bq_view_address(bq_state *s, const bq_node *view);
/* The first element in C order, if it can be had without the device. */
bool bq_peek(bq_state *s, const bq_node *node, bk_cell *out);
/* The first element, by any means. Without an engine this may end the evaluation. */
bk_cell bq_fetch(bq_state *s, bq_node *node);

/* compile.c */

typedef struct {
    bk_program program;
    bq_block *blocks[BK_MAX_OPERANDS]; /* Operands have no address until bq_bind. */
    int64_t origins[BK_MAX_OPERANDS];
    const bq_node *sources[BK_MAX_STEPS];
    bool partial; /* It will not run at every point, so performs no check. */
} bq_compiler;

void bq_begin_program(bq_compiler *compiler, const bq_shape *shape);
int bq_compile(bq_compiler *compiler, const bq_node *node); /* Returns its step. */
/* Drops and merges axes, except across `kept`, and returns where that boundary now is. */
int bq_simplify(bq_compiler *compiler, bk_operand *output, int kept);
void bq_bind(bq_state *s, bq_compiler *compiler);

/* task.c */

void bq_require(bq_state *s, bq_status status); /* For what the engine returns. */
_Noreturn void bq_defer(bq_state *s);           /* Only a worker can go on. */
void bq_run(bq_state *s, const bk_task *task);
bool bq_wait(bq_state *s); /* Returns whether a task met a bad index. */
/* Notes a task over this space, and returns whether there is a program to build for it. */
bool bq_count_work(bq_state *s, const bq_shape *shape);
/* Notes that each of some counted points takes as long as `cost` points of a map. */
void bq_count_cost(bq_state *s, int64_t points, int cost);
/* Stores value, broadcast, in a view, moved at each point by offsets unless that is NULL. */
void bq_store(bq_state *s, const bq_node *view, bq_node *offsets, bq_node *value);
void bq_emit(bq_state *s, bq_node *value, bool alone); /* As the next array of the result. */
bq_node *bq_scratch_copy(bq_state *s, bq_node *node);
/* Computes a tree, and turns it into a view of the outcome for everyone who holds it. */
bq_node *bq_materialize(bq_state *s, bq_node *node);
bq_node *bq_in_memory(bq_state *s, bq_node *node); /* A view that broadcasts to the same. */
bq_node *bq_flatnonzero(bq_state *s, bq_node *mask);

/* fold.c */

/* Folds the axes from `kept` on with an op of the node's class. segments may be NULL. */
bq_node *bq_fold(bq_state *s, bq_node *node, int kept, bk_op op, bk_dtype dtype,
                 const bq_segments *segments);
bq_node *bq_fold_all(bq_state *s, bq_node *node, bk_op op);
void bq_visit(bq_state *s, bq_node *offsets); /* Evaluates them, only for their checks. */
/* The fold that a node loads from, if it has not been started. Or NULL. */
bq_folding *bq_deferred_fold(const bq_node *node);
void bq_run_fold(bq_state *s, const bq_folding *fold, const bq_node *destination);

/* check.c */

/* Requires every index to be in bounds: at once if that can be told here, and otherwise by the
 * next bq_settle. Returns the pending check, for the index step that will perform it, or NULL. */
bq_check *bq_expect(bq_state *s, bq_check check);
/* A ValueError unless every integer lies in [0, length). */
void bq_expect_within(bq_state *s, bq_node *integers, int64_t length, const char *complaint);
void bq_dismiss(bq_state *s, const bq_check *check); /* It has passed. Accepts NULL. */
void bq_start_checks(bq_state *s);                   /* Those that no task has performed. */
int64_t bq_unchecked_size(const bq_state *s);        /* The bytes of index that those would read. */
/* Completes the pending checks, and fails on the first bad index in the order of evaluation. */
void bq_settle(bq_state *s);
/* Settles, and learns in the same wait whether all these integers lie in [0, length). Without an
 * engine the answer is no. */
bool bq_settle_and_ask(bq_state *s, bq_node *integers, int64_t length);
/* Waits for all tasks, and diagnoses as bq_settle does if one met a bad index. */
void bq_synchronize(bq_state *s);

/* names.c */

void bq_bind_names(bq_state *s);
bq_value bq_read_name(bq_state *s, int name);
void bq_assign_name(bq_state *s, int name, bq_value value);
void bq_delete_name(bq_state *s, int name);
/* Makes the name's array the one that may be written, and shared with no other. */
void bq_open_target(bq_state *s, int name);
/* Keeps the values as they are now, for unpacking. They stay current in s->held[0]. */
void bq_hold(bq_state *s, bq_value values);
bool bq_is_held(const bq_block *block);
/* Has a name hold all of another block, in place of its array. */
void bq_move_holder(bq_value *holder, bq_node *whole);
void bq_copy_shared_arrays(bq_state *s); /* Gives each stored name an array of its own. */
void bq_publish_names(bq_state *s);

#endif
