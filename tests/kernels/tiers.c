/* When the CUDA back end compiles, and that nothing but speed comes of it. Needs a GPU. */
#include <unistd.h>

#include "tests/kernels/harness.h"

enum { POINTS = 1 << 20, HOT = 32 }; /* So many runs of so many points earn compiled code. */

static double *input, *output;

static void reopen(const char *cache_dir) {
    bk_close(device);
    must(bk_open(&(bk_options){.cache_dir = cache_dir, .counters = &counters}, &device));
    input = scratch(POINTS * 8LL);
    output = scratch(POINTS * 8LL);
    fill_random(input, BK_FLOAT64, POINTS, 0);
}

static void await_compiles(uint64_t count) {
    const double start = seconds();
    while (__atomic_load_n(&counters.compiles, __ATOMIC_RELAXED) < count && seconds() < start + 30)
        usleep(1000);
    usleep(100000); /* For it to be loaded. */
    assert_int_equal(counters.compiles, count);
}

/* Adds to each position, then for each bit of the variant either negates or inverts it. */
static void run_variant(int variant, int64_t points, int64_t addend, int times) {
    bk_program program = {.rank = 1, .shape = {points}};
    int64_t expected = 1 + addend;
    add_with_integer(&program, BK_ADD_I, add_position(&program, (bk_operand){.stride = {1}}),
                     addend);
    for (int bit = 0; bit < 11; bit++) {
        add_apply(&program, variant >> bit & 1 ? BK_NEG_I : BK_INVERT_I, program.value,
                  program.value);
        expected = variant >> bit & 1 ? -expected : ~expected;
    }
    for (int i = 0; i < times; i++)
        run(map_task(&program, (bk_operand){output, BK_INT64, {1}}));
    assert_int_equal(read_integer(output, BK_INT64, 1), expected);
}

static void test_only_new_hot_programs_are_compiled(void **state) {
    reopen(*state);
    const uint64_t before = counters.compiles;
    run_variant(0, 100, 1, 1);
    run_variant(1, POINTS, 1, HOT);
    await_compiles(before + 1);

    /* The queue is in order, so by the time a later program is compiled these would have been. */
    run_variant(1, POINTS - 77, 12345, HOT);
    run_variant(2, 100, 1, 1000);
    await_compiles(before + 2);

    reopen(*state);
    run_variant(1, POINTS, 2, HOT);
    run_variant(3, POINTS, 1, HOT);
    await_compiles(before + 3);
    run_variant(1, POINTS, 3, 1);

    /* These push it out of memory, and it comes back from the disk. */
    for (int variant = 10; variant < 1200; variant++)
        run_variant(variant, 100, 1, 1);
    run_variant(1, POINTS, 4, HOT);
    run_variant(4, POINTS, 1, HOT);
    await_compiles(before + 4);
    run_variant(1, POINTS, 5, 1);
}

static void test_both_tiers_round_alike(void **state) {
    static const struct {
        int rank;
        int64_t shape[2], stride[2];
    } sums[] = {{1, {POINTS - 1}, {1}}, {2, {100, 10000}, {10000, 1}}, {2, {100, 10000}, {1, 100}}};
    (void)state;
    reopen(NULL);
    for (int i = 0; i < COUNT(sums); i++) {
        bk_program program = {.rank = sums[i].rank, .shape = {sums[i].shape[0], sums[i].shape[1]}};
        const int x = add_load(
            &program, (bk_operand){input, BK_FLOAT64, {sums[i].stride[0], sums[i].stride[1]}},
            BK_NONE);
        add_apply(&program, BK_ADD_D, add_apply(&program, BK_MUL_D, x, x),
                  add_apply(&program, BK_LOG1P_D, x, x));
        const bk_task task = sum_task(&program, program.rank - 1, output);
        const uint64_t before = counters.compiles;
        double interpreted[100], generated[100];
        run(task);
        copy(interpreted, output, sizeof interpreted);
        for (int turn = 0; turn < HOT; turn++)
            run(task);
        await_compiles(before + 1);
        run(task);
        copy(generated, output, sizeof generated);
        finish();
        assert_true(interpreted[0] > 0);
        assert_memory_equal(interpreted, generated, sizeof generated);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_only_new_hot_programs_are_compiled, make_directory,
                                        remove_directory),
        cmocka_unit_test(test_both_tiers_round_alike),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
