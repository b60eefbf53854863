/* Users' source through the real compiler process. It needs no GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cuda/compiler.h"

static const char *shipped, *without_landlock;
static bk_counters counters;
static bk_code code;
static char *said;

static int forget(void **unused) {
    (void)unused;
    bk_code_free(&code);
    free(said);
    said = NULL;
    return 0;
}

static bk_status compile_with(gpu_compiler compiler, const char *source, const char *entry) {
    forget(NULL);
    compiler.counters = &counters;
    return gpu_compile_source(&compiler, source, entry, &code, &said);
}

static bk_status compile(const char *source, const char *entry) {
    return compile_with((gpu_compiler){shipped, 90, 60, NULL}, source, entry);
}

static void assert_has(const char *text, const char *part) {
    if (text == NULL || strstr(text, part) == NULL)
        fail_msg("no '%s' in: %s", part, text != NULL ? text : bk_error());
}

static void test_source_as_editors_save_it_compiles_with_line_info(void **unused) {
    (void)unused;
    assert_int_equal(compile("\xef\xbb\xbf#include <stdint.h>\r\n#include <assert.h>\r\n"
                             "// caf\xc3\xa9\r\n"
                             "extern \"C\" __global__ void k(int64_t *x) { assert(x); *x = 1; }",
                             "k"),
                     BK_OK);
    assert_string_equal(code.symbol, "k");
    assert_has(code.assembly, ".loc");
    assert_memory_equal(code.binary, "\177ELF", 4);
    assert_non_null(memmem(code.binary, code.binary_size, ".debug_line", strlen(".debug_line")));
}

static void test_every_error_is_returned(void **unused) {
    (void)unused;
    char source[8192], *at = stpcpy(source, "__global__ void k() {\n");
    for (int i = 0; i < 90; i++)
        at += sprintf(at, "missing_%d = 1;\n", i);
    stpcpy(at, "}");
    assert_int_equal(compile(source, "k"), BK_INVALID);
    assert_has(said, "kernel.cu(2): error: identifier \"missing_0\" is undefined");
    assert_has(said, "kernel.cu(91): error: identifier \"missing_89\" is undefined");
    assert_int_equal(compile("", "absent"), BK_INVALID);
    assert_has(said, "\"absent\" is undefined");
}

static void test_source_cannot_read_a_file(void **unused) {
    static const char secret[] = "a secret line\n";
    char path[] = "/tmp/bulkhead-test-XXXXXX", sources[5][128];
    const int file = mkstemp(path), inherited = memfd_create("secret", 0);
    (void)unused;
    assert_int_equal(write(file, secret, strlen(secret)), strlen(secret));
    assert_int_equal(write(inherited, secret, strlen(secret)), strlen(secret));
    sprintf(sources[0], "#include \"%s\"", path);
    sprintf(sources[1], "#define F \"%s\"\n#inc\\\nlude F", path);
    sprintf(sources[2], "#line 1 \"%s\"\nnot C at all", path);
    sprintf(sources[3], "#include \"/proc/self/fd/%d\"", inherited);
    sprintf(sources[4], "#include \"/proc/%d/fd/%d\"", getpid(), inherited);
    for (size_t i = 0; i < sizeof sources / sizeof *sources; i++)
        if (compile(sources[i], "k") != BK_INVALID || strstr(said, "secret") != NULL)
            fail_msg("%s: %s", sources[i], said != NULL ? said : bk_error());

    /* It is Landlock that stops it. */
    setenv("BULKHEAD_UNCONFINED", "1", 1);
    compile_with((gpu_compiler){without_landlock, 90, 60, NULL}, sources[0], "k");
    unsetenv("BULKHEAD_UNCONFINED");
    unlink(path);
    close(file);
    close(inherited);
    assert_has(said, "a secret line");
}

static void test_nothing_is_compiled_without_landlock(void **unused) {
    (void)unused;
    const gpu_compiler compiler = {without_landlock, 90, 60, NULL};
    assert_int_equal(compile_with(compiler, "__global__ void k() {}", "k"), BK_UNSUPPORTED);
    assert_has(bk_error(), "need Landlock");
    assert_int_equal(compile_with((gpu_compiler){"/nonexistent", 90, 1, NULL}, "", "k"),
                     BK_UNSUPPORTED);
    assert_has(bk_error(), "cannot run /nonexistent");
}

static void test_a_long_compilation_is_stopped_and_shows_progress(void **unused) {
    char source[4096], *at = stpcpy(source, "#define M0\n");
    const uint64_t before = counters.progress;
    (void)unused;
    for (int i = 1; i <= 50; i++)
        at += sprintf(at, "#define M%d M%d M%d\n", i, i - 1, i - 1);
    stpcpy(at, "M50");
    assert_int_equal(compile_with((gpu_compiler){shipped, 90, 1, NULL}, source, "k"), BK_TOO_MUCH);
    assert_has(bk_error(), "longer than the limit of 1 s");
    assert_true(counters.progress >= before + 10);
}

static void test_arguments_are_checked_against_parameters(void **unused) {
    static const bk_parameter right[] = {{BK_FLOAT32, true, {0}},  {BK_INT32, false, {0}},
                                         {BK_BOOL, false, {0}},    {BK_COMPLEX64, false, {0}},
                                         {BK_FLOAT64, false, {0}}, {BK_FLOAT16, false, {0}}};
    static const struct {
        int position;
        bk_parameter wrong;
        const char *message;
    } rows[] = {
        {0, {BK_INT32, false, {0}}, "parameter 1 of the kernel is"},
        {1, {BK_INT64, false, {0}}, "of 4 bytes, but was given a scalar of int64"},
        {1, {BK_INT32, true, {0}}, "but was given an array of int32"},
        {3, {BK_COMPLEX128, false, {0}}, "parameter 4 of the kernel is a value of 8 bytes"},
        {4, {BK_FLOAT32, false, {0}}, "parameter 5"},
    };
    static const char source[] =
        "struct pair { float re, im; };\n"
        "extern \"C\" __global__ void other() {}\n"
        "template <class T> __global__ void __launch_bounds__(64)\n"
        "k(const T *__restrict__ x, int n, bool b, pair z, double d, unsigned short h) {}";
    enum { COUNT = sizeof right / sizeof *right };
    bk_parameter given[COUNT];
    (void)unused;
    for (int architecture = 120; architecture >= 90; architecture -= 30) {
        const gpu_compiler compiler = {shipped, architecture, 60, NULL};
        assert_int_equal(compile_with(compiler, source, "k<float>"), BK_OK);
        assert_int_equal(gpu_check_parameters(&code, right, COUNT), BK_OK);
        assert_int_equal(gpu_check_parameters(&code, right, COUNT - 1), BK_INVALID);
        assert_has(bk_error(), "has 6 parameters, but was given 5");
        for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
            memcpy(given, right, sizeof given);
            given[rows[i].position] = rows[i].wrong;
            assert_int_equal(gpu_check_parameters(&code, given, COUNT), BK_INVALID);
            assert_has(bk_error(), rows[i].message);
        }
    }
    given[4].dtype = BK_INT64;
    assert_int_equal(gpu_check_parameters(&code, given, COUNT), BK_INVALID);
    assert_has(bk_error(), "is a float of 8 bytes, but was given a scalar of int64");
    assert_int_equal(compile(source, "other"), BK_OK);
    assert_int_equal(gpu_check_parameters(&code, right, 0), BK_OK);
    assert_int_equal(gpu_check_parameters(&code, right, 1), BK_INVALID);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_source_as_editors_save_it_compiles_with_line_info),
        cmocka_unit_test(test_every_error_is_returned),
        cmocka_unit_test(test_source_cannot_read_a_file),
        cmocka_unit_test(test_nothing_is_compiled_without_landlock),
        cmocka_unit_test(test_a_long_compilation_is_stopped_and_shows_progress),
        cmocka_unit_test(test_arguments_are_checked_against_parameters),
    };
    if (argc != 3)
        return EXIT_FAILURE;
    shipped = argv[1];
    without_landlock = argv[2];
    return cmocka_run_group_tests(tests, NULL, forget);
}
