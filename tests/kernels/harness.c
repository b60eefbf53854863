#include "tests/kernels/harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

bk_device *device;
bk_counters counters;

#define DESCRIBE_OP(name, result, operand, expression)                                             \
    {#name, BK_CLASS_##result, BK_CLASS_##operand},
const op_info ops[] = {BK_OPS(DESCRIBE_OP)};

int open_device(void **state) {
    (void)state;
    if (bk_open(&(bk_options){.threads = 3, .counters = &counters}, &device) == BK_OK)
        return 0;
    fprintf(stderr, "%s\n", bk_error());
    return -1;
}

int close_device(void **state) {
    (void)state;
    bk_close(device);
    device = NULL;
    return 0;
}

bool on_gpu(void) {
    bk_info info;
    must(bk_describe(device, &info));
    return strcmp(info.device, "cpu") != 0;
}

void must(bk_status status) {
    if (status != BK_OK)
        fail_msg("status %d: %s", status, bk_error());
}

void *scratch(int64_t size) {
    void *data;
    must(bk_scratch(device, size, &data));
    return data;
}

void run(bk_task task) {
    must(bk_run(device, &task));
}

bool finish(void) {
    bool bad_index;
    must(bk_wait(device, &bad_index));
    return bad_index;
}

void copy(void *to, const void *from, int64_t size) {
    run((bk_task){.kind = BK_COPY, .copy = {to, from, size}});
}

int add_step(bk_program *program, bk_step step) {
    assert_true(program->step_count < BK_MAX_STEPS);
    program->steps[program->step_count] = step;
    return program->value = program->step_count++;
}

static bk_step new_step(bk_step_kind kind, bk_class type, int a, int b) {
    return (bk_step){.kind = kind, .type = type, .a = a, .b = b, .c = BK_NONE};
}

static int add_with_operand(bk_program *program, bk_step step, bk_operand operand) {
    assert_true(program->operand_count < BK_MAX_OPERANDS);
    step.operand = program->operand_count;
    program->operands[program->operand_count++] = operand;
    return add_step(program, step);
}

int add_constant(bk_program *program, bk_class type, bk_cell value) {
    bk_step step = new_step(BK_CONSTANT, type, BK_NONE, BK_NONE);
    step.constant = value;
    return add_step(program, step);
}

int add_position(bk_program *program, bk_operand operand) {
    return add_with_operand(program, new_step(BK_POSITION, BK_CLASS_I, BK_NONE, BK_NONE), operand);
}

int add_load(bk_program *program, bk_operand operand, int offset) {
    return add_with_operand(
        program, new_step(BK_LOAD, bk_dtype_class(operand.dtype), offset, BK_NONE), operand);
}

int add_index(bk_program *program, int index, bk_bounds bounds, int64_t length, int64_t stride) {
    const bk_step *source = &program->steps[index];
    bk_step step = new_step(BK_INDEX, BK_CLASS_I, index, BK_NONE);
    step.bounds = bounds;
    step.is_unsigned =
        source->kind == BK_LOAD && program->operands[source->operand].dtype == BK_UINT64;
    step.length = length;
    step.stride = stride;
    return add_step(program, step);
}

int add_apply(bk_program *program, bk_op op, int a, int b) {
    bk_step step = new_step(BK_APPLY, ops[op].result, a, b);
    step.op = op;
    return add_step(program, step);
}

int add_with_integer(bk_program *program, bk_op op, int a, int64_t b) {
    return add_apply(program, op, a, add_constant(program, BK_CLASS_I, (bk_cell){.I = b}));
}

int add_select(bk_program *program, int which, int yes, int no) {
    bk_step step = new_step(BK_SELECT, program->steps[yes].type, which, yes);
    step.c = no;
    return add_step(program, step);
}

bk_task map_task(const bk_program *program, bk_operand output) {
    return (bk_task){.kind = BK_MAP, .map = {program, output, BK_NONE}};
}

bk_task sum_task(bk_program *program, int kept, void *output) {
    if (program->steps[program->value].type == BK_CLASS_F)
        add_apply(program, BK_F_TO_D, program->value, program->value);
    return (bk_task){.kind = BK_REDUCE,
                     .reduce = {program, kept, BK_ADD_D, .dtype = BK_FLOAT64, .output = output}};
}

void fill_random(void *data, bk_dtype dtype, int64_t count, int64_t limit) {
    bk_program program = {.rank = 1, .shape = {count}};
    int x = add_position(&program, (bk_operand){.stride = {1}});
    for (int round = 0; round < 2; round++) {
        x = add_with_integer(&program, BK_MUL_I, x, 0x5851f42d4c957f2d);
        x = add_apply(&program, BK_XOR_I, x, add_with_integer(&program, BK_SHR_U, x, 31));
    }
    if (bk_dtype_class(dtype) == BK_CLASS_I) {
        add_with_integer(&program, BK_MOD_U, x, limit);
    } else {
        x = add_apply(&program, BK_U_TO_D, x, x);
        x = add_apply(&program, BK_MUL_D, x,
                      add_constant(&program, BK_CLASS_D, (bk_cell){.D = 0x1p-64}));
        if (dtype != BK_FLOAT64)
            add_apply(&program, BK_D_TO_F, x, x);
    }
    run(map_task(&program, (bk_operand){data, dtype, {1}}));
}

int64_t read_integer(const void *data, bk_dtype dtype, int64_t at) {
    bk_cell element = {0};
    copy(&element, (const char *)data + at * bk_dtype_size(dtype), bk_dtype_size(dtype));
    assert_false(finish());
    return bk_load(dtype, &element, 0).I;
}

double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

int make_directory(void **state) {
    char *path = strdup("/tmp/bulkhead-kernels-XXXXXX");
    *state = path;
    return path != NULL && mkdtemp(path) != NULL ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place) {
    (void)file;
    (void)kind;
    (void)place;
    return remove(path);
}

int remove_directory(void **state) {
    const int result = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}
