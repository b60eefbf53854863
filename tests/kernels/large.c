/* Every kind of task beyond 2^32 elements. It needs 6 GiB, so it is run by hand. */
#include "tests/kernels/harness.h"

enum { PERIOD = 251, WIDTH = 65537, HEIGHT = 65539 };
static const int64_t elements = (int64_t)WIDTH * HEIGHT;
static uint8_t *bytes; /* Element i is i % PERIOD. */
static int64_t *small;

static int number_bytes(void **state) {
    bk_program program = {.rank = 1, .shape = {elements}};
    (void)state;
    add_with_integer(&program, BK_MOD_U, add_position(&program, (bk_operand){.stride = {1}}),
                     PERIOD);
    run(map_task(&program, (bk_operand){bytes, BK_UINT8, {1}}));
    return 0;
}

static bk_task total(const bk_program *program, int kept) {
    return (bk_task){.kind = BK_REDUCE,
                     .reduce = {program, kept, BK_ADD_I, .dtype = BK_INT64, .output = small}};
}

static int64_t sum_below(int64_t end) {
    const int64_t rest = end % PERIOD;
    return end / PERIOD * (PERIOD * (PERIOD - 1) / 2) + rest * (rest - 1) / 2;
}

static void test_reductions(void **state) {
    (void)state;
    bk_program program = {.rank = 1, .shape = {elements}};
    add_load(&program, (bk_operand){bytes, BK_UINT8, {1}}, BK_NONE);
    run(total(&program, 0));
    assert_int_equal(read_integer(small, BK_INT64, 0), sum_below(elements));

    program = (bk_program){.rank = 2, .shape = {HEIGHT, WIDTH}};
    add_load(&program, (bk_operand){bytes, BK_UINT8, {WIDTH, 1}}, BK_NONE);
    run(total(&program, 1));
    assert_int_equal(read_integer(small, BK_INT64, HEIGHT - 1),
                     sum_below(elements) - sum_below(elements - WIDTH));

    bk_move_axis(&program, 1, 0);
    run(total(&program, 1));
    int64_t column = 0;
    for (int64_t at = WIDTH - 1; at < elements; at += WIDTH)
        column += at % PERIOD;
    assert_int_equal(read_integer(small, BK_INT64, WIDTH - 1), column);

    const int64_t edges[] = {3, 10, elements - 5, elements};
    program = (bk_program){.rank = 2, .shape = {3, elements}};
    add_load(&program, (bk_operand){bytes, BK_UINT8, {0, 1}}, BK_NONE);
    bk_task task = total(&program, 1);
    copy(small + 8, edges, sizeof edges);
    task.reduce.segments = 3;
    task.reduce.segment_stride = 1;
    task.reduce.begin = small + 8;
    task.reduce.end = small + 9;
    run(task);
    for (int i = 0; i < 3; i++)
        assert_int_equal(read_integer(small, BK_INT64, i),
                         sum_below(edges[i + 1]) - sum_below(edges[i]));
}

static void test_selection(void **state) {
    (void)state;
    bk_program program = {.rank = 1, .shape = {elements}};
    add_with_integer(&program, BK_EQ_I,
                     add_load(&program, (bk_operand){bytes, BK_UINT8, {1}}, BK_NONE), 0);
    void *selection = scratch(bk_selection_size(elements));
    run((bk_task){.kind = BK_PACK, .pack = {&program, selection}});
    const int64_t count = read_integer(selection, BK_INT64, 0);
    assert_int_equal(count, bk_divide_up(elements, PERIOD));
    int64_t *positions = scratch(count * 8);
    run((bk_task){.kind = BK_UNPACK, .unpack = {selection, elements, .to = positions}});
    for (int64_t i = count - 1; i > 0; i -= 1 + (count - i) / 2)
        assert_int_equal(read_integer(positions, BK_INT64, i), i * PERIOD);
    bk_scratch_free(device, positions);

    add_with_integer(&program, BK_OR_I, program.value, 1);
    run((bk_task){.kind = BK_PACK, .pack = {&program, selection}});
    assert_int_equal(read_integer(selection, BK_INT64, 0), elements);
    bk_scratch_free(device, selection);
}

static void test_gather_and_scatter(void **state) {
    const int64_t far = (1LL << 32) + 9, offsets[] = {far, 9, elements - 1, far};
    (void)state;
    copy(small, offsets, sizeof offsets);
    uint8_t *values = (uint8_t *)(small + 8);
    for (int fused = 0; fused < 2; fused++) {
        bk_program program = {.rank = 1, .shape = {4}};
        const int id = add_load(&program, (bk_operand){small, BK_INT64, {1}}, BK_NONE);
        add_load(&program, (bk_operand){bytes, BK_UINT8, {0}},
                 add_index(&program, id, BK_RAISE, elements, 1));
        if (fused)
            add_with_integer(&program, BK_ADD_I, program.value, 1);
        run(map_task(&program, (bk_operand){values, BK_UINT8, {1}}));
        for (int i = 0; i < 4; i++)
            assert_int_equal(read_integer(values, BK_UINT8, i), offsets[i] % PERIOD + fused);
    }
    copy(values, (uint8_t[]){1, 2, 3, 4}, 4);
    bk_task task = {.kind = BK_SCATTER,
                    .scatter = {.target = {{bytes, BK_UINT8, {0}},
                                           .rows = 4,
                                           .offsets = small,
                                           .highest = elements - 1},
                                .values = values,
                                .dtype = BK_UINT8,
                                .row_stride = 1}};
    run(task);
    task.scatter.update = (bk_chain){1, {BK_ADD_I}};
    run(task);
    assert_int_equal(read_integer(bytes, BK_UINT8, far), 4 + 1 + 4);
    assert_int_equal(read_integer(bytes, BK_UINT8, 9), 2 + 2);
    assert_int_equal(read_integer(bytes, BK_UINT8, elements - 1), 3 + 3);
}

static int set_up(void **state) {
    if (open_device(state) != 0)
        return -1;
    bytes = scratch(elements);
    small = scratch(HEIGHT * 8LL);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_reductions, number_bytes),
        cmocka_unit_test_setup(test_selection, number_bytes),
        cmocka_unit_test_setup(test_gather_and_scatter, number_bytes),
    };
    return cmocka_run_group_tests(tests, set_up, close_device);
}
