/* The work that a back end can be given, as plain data.
 *
 * Every statement is lowered to a few tasks, and most tasks carry a program: straight-line code
 * that is evaluated once at each point of an N-d space. Gathers, bounds checks and arithmetic are
 * all steps of it, which is what fuses them. A back end may recognise a common program and run it
 * faster, but never differently.
 *
 * This header is also compiled by nvcc and NVRTC. Offsets and strides count elements, not bytes,
 * and every address is aligned to its dtype. */
#ifndef BULKHEAD_KERNELS_TYPES_H
#define BULKHEAD_KERNELS_TYPES_H

#ifndef __CUDACC_RTC__
#include <stdbool.h>
#include <stdint.h>

#include "kernels/ops.h"
#include "kernels/ordering.h"
#endif

enum {
    BK_MAX_RANK = 16,
    BK_MAX_STEPS = 64,
    BK_MAX_OPERANDS = 12,
    BK_SHORT_SEGMENT = 512,
    BK_NONE = 255, /* In place of a step's number. */
};

/* An offset that addresses nothing: a load gives zero and a store is dropped. */
#define BK_MISSING (-0x7fffffffffffffffLL - 1)

/* What BK_INDEX does with an index i on an axis of length n. */
typedef enum {
    BK_RAISE,  /* Negative counts from the end. Outside [-n, n) is missing, and a bad index. */
    BK_STRICT, /* Outside [0, n) is missing, and a bad index. */
    BK_SKIP,   /* Outside [0, n) is missing. */
    BK_WRAP,   /* Python's i % n. Here n > 0. */
    BK_CLIP,   /* The nearest of [0, n). Here n > 0. */
} bk_bounds;

/* At point p it addresses data[sum of p[d] * stride[d]]. Strides may be zero or negative. */
typedef struct {
    void *data;
    bk_dtype dtype;
    int64_t stride[BK_MAX_RANK];
} bk_operand;

typedef enum {
    BK_CONSTANT, /* constant. It varies between launches, so compiled code takes it as data. */
    BK_POSITION, /* The sum of p[d] * stride[d] of operand, which has no data. */
    BK_LOAD,     /* operand at this point, moved by offset a unless that is BK_NONE. */
    BK_INDEX,    /* b + (index a, bounded by bounds and length) * stride, or BK_MISSING if the index
                  * or b is missing. b may be BK_NONE. a is bounded even when b is missing. */
    BK_SEARCH,   /* How many leading keys k have op(convert(k), a) true, by bisection. The keys are
                  * operand.data[0, stride, ...], length of them; the operand's strides are zero. */
    BK_SELECT,   /* a ? b : c. */
    BK_APPLY,    /* op(a, b). For a unary op, b equals a. */
    BK_PROBE,    /* bk_look_up of key a in the hash table at operand.data, of `length` slots, with
                  * `stride` as the refused bits. The operand's strides are zero. */
} bk_step_kind;

typedef struct {
    uint8_t kind;    /* bk_step_kind */
    uint8_t type;    /* bk_class of the result */
    uint8_t a, b, c; /* Earlier steps, or BK_NONE. */
    uint8_t operand;
    union {
        struct {
            uint8_t op, convert; /* bk_op */
        };
        struct {
            uint8_t bounds;      /* bk_bounds */
            uint8_t is_unsigned; /* The index is a uint64. */
        };
    };
    union {
        bk_cell constant;
        struct {
            int64_t length, stride;
        };
    };
} bk_step;

/* The space has rank >= 1 and is never empty. Axes that could be merged have been. A program that
 * only moves elements of up to 8 bytes loads and stores them as unsigned integers. */
typedef struct {
    int rank, step_count, operand_count;
    int value; /* The step that is the program's result. */
    int64_t shape[BK_MAX_RANK];
    bk_step steps[BK_MAX_STEPS];
    bk_operand operands[BK_MAX_OPERANDS];
} bk_program;

/* Rows of an array: element q of row r is at data[offsets[r] + sum of q[d] * stride[d]]. Two rows
 * are the same or disjoint. A row whose offset is BK_MISSING is left out. */
typedef struct {
    bk_operand base;
    int rank; /* Of one row. May be 0. */
    int64_t shape[BK_MAX_RANK];
    int64_t rows;
    const int64_t *offsets;  /* NULL for one row at offset 0. */
    int64_t lowest, highest; /* No offset lies outside these. */
} bk_region;

/* Copies between any two of: arrays, scratch, pinned and ordinary host memory. Ordinary memory may
 * be reused as a source once bk_run returns, and read as a destination after bk_wait. */
typedef struct {
    void *to;
    const void *from;
    int64_t size;
} bk_copy;

/* Stores the program's value at each point. Points that store to one element store equal values.
 * The program loads from the output only the element that the same point stores. */
typedef struct {
    const bk_program *program;
    bk_operand output;
    int offset; /* A step that moves the store, or BK_NONE. */
} bk_map;

/* For each point of the first `kept` axes, in C order, folds the program's values over the other
 * axes, of which there is at least one. The order of the fold is free, but the same on every run.
 *
 * With segments there is one folded axis, and output o covers only [begin[s], end[s]) of it, where
 * s = o / segment_stride % segments. Those lie within the axis, and may be empty or overlap. */
typedef struct {
    const bk_program *program;
    int kept;
    bk_op op; /* One of BK_FOLDS. */
    bk_cell identity;
    bk_chain finish; /* Unary ops, applied before the store. */
    bk_dtype dtype;
    void *output; /* Dense. */
    int64_t segments, segment_stride;
    const int64_t *begin, *end; /* NULL without segments. */
    bool short_segments;        /* It is known that none is longer than BK_SHORT_SEGMENT. */
    bool only_checks; /* The output may be left as it is. There are no segments, and op is of I. */
} bk_reduce;

/* Row r is at data[r] * stride, with the index bounded as a BK_INDEX step would. data is dense, and
 * nothing changes it meanwhile. */
typedef struct {
    const void *data;
    bk_dtype dtype;
    bk_bounds bounds;
    int64_t length, stride;
} bk_ids;

/* Room for a scatter to save its target, which is dense and has an element for each id. Before any
 * element of tile t changes, the tile is copied to values, and then offsets[t] is set to where it
 * starts. Every tile is saved in the end. What lies past the last one need not be. */
enum { BK_UNDO_TILE = 4096 }; /* Elements. */
typedef struct {
    void *values; /* Aligned to 16 bytes. */
    int64_t *offsets;
    int64_t tiles; /* 0, or as many as fit in the target. */
} bk_undo;

/* Acts as a loop over the target's rows in order. Element w (in C order) of row r gets the value
 * values[r * row_stride + w * column_stride]: as it is when update is empty, so that the last
 * duplicate wins, and otherwise as update(element, value). */
typedef struct {
    bk_region target; /* Not empty. */
    const void *values;
    bk_dtype dtype; /* Of values. The target's, when update is empty. */
    int64_t row_stride, column_stride;
    bk_chain update;
    bk_op combine; /* Two values for one element may first be merged by this, unless BK_SAME. */
    bool carry;    /* An element must stay in its class, unrounded, until its last update. */
    /* Places the rows if the target has no offsets, and then its lowest and highest are not used. A
     * bad index does not keep the other rows from being stored. */
    bk_ids ids;
    bk_undo undo;
} bk_scatter;

/* A sum into float64 may be given float32 values, which are then converted as they are read. */
BK_INLINE bool bk_widens(const bk_scatter *scatter) {
    return scatter->dtype == BK_FLOAT32 && scatter->target.base.dtype == BK_FLOAT64;
}

/* Notes the points where the program's value is not zero. The selection has bk_selection_size()
 * bytes. It starts with their count, as an int64_t, and the rest is the back end's. */
typedef struct {
    const bk_program *program;
    void *selection;
} bk_pack;

/* Visits the points of a selection that has any. The jth, in C order, is at position p. The two
 * sides are dense, and do not overlap. */
typedef struct {
    const void *selection;
    int64_t points; /* In the space that was packed. */
    enum {
        BK_POSITIONS, /* to[j] = p, as an int64_t */
        BK_COMPRESS,  /* to[j] = from[p] */
        BK_EXPAND,    /* to[p] = from[j * from_stride] */
    } mode;
    void *to;
    const void *from;
    int size; /* Of an element: 1, 2, 4, 8 or 16. Both sides are aligned to it, or to 8. */
    int64_t from_stride; /* 0 or 1 */
    int64_t count;       /* Of points that are selected. Only speed depends on it. */
} bk_unpack;

/* Room for a header, and a bit for each point and two counts for each 1,024. */
BK_INLINE int64_t bk_selection_size(int64_t points) {
    return 512 + (points + 1023) / 1024 * (128 + 16);
}

typedef struct {
    enum {
        BK_COPY,
        BK_MAP,
        BK_REDUCE,
        BK_SCATTER,
        BK_PACK,
        BK_UNPACK,
        BK_SORT,
        BK_TOP_K,
        BK_SCAN,
        BK_HASH,
        BK_REINDEX,
        BK_PRODUCT,
        BK_BEST_ROWS, /* A search. */
    } kind;
    union {
        bk_copy copy;
        bk_map map;
        bk_reduce reduce;
        bk_scatter scatter;
        bk_pack pack;
        bk_unpack unpack;
        bk_sort sort; /* And BK_TOP_K. */
        bk_scan scan;
        bk_hash hash;
        bk_reindex reindex;
        const struct bk_product *product; /* These two are in search.h. */
        const struct bk_search *search;
    };
} bk_task;

#endif
