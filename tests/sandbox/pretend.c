/* Linked into a CPU worker for the tests alone, so that all around a user's kernel runs with no
 * GPU.
 *
 * The entry chooses a C function, which gets the real parameters and meets the real mappings. A
 * source that starts with "#error" does not compile, and is its own log. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/support.h"

bk_status __wrap_bk_compile(bk_device *device, const char *source, const char *entry, bk_code *out,
                            char **log);
bk_status __wrap_bk_launch(bk_device *device, const bk_code *code, const bk_shape *shape,
                           const bk_parameter *parameters, int count);

bk_status __wrap_bk_compile(bk_device *device, const char *source, const char *entry, bk_code *out,
                            char **log) {
    (void)device;
    *log = strncmp(source, "#error", 6) == 0 ? strdup(source) : NULL;
    if (*log != NULL)
        return BK_INVALID;
    *out = (bk_code){strdup(entry), strdup("pretended PTX"), strdup("cubin"), strlen("cubin")};
    return BK_OK;
}

/* Says that it has begun by making $BULKHEAD_GATE/entered, and goes on once there is an `open`. */
static void wait_at_gate(void) {
    const char *gate = getenv("BULKHEAD_GATE");
    FILE *entered = gate != NULL && chdir(gate) == 0 ? fopen("entered", "we") : NULL;
    if (entered == NULL)
        abort();
    fclose(entered);
    while (access("open", F_OK) != 0)
        usleep(1000);
}

__attribute__((no_sanitize("address", "undefined"))) static void store(volatile int64_t *to,
                                                                       int64_t index) {
    to[index] = 1; /* NOLINT(clang-analyzer-core.NullDereference): it is meant to fault. */
}

static int64_t integer(const bk_parameter *parameter) {
    int64_t value;
    memcpy(&value, parameter->value.element, sizeof value);
    return value;
}

bk_status __wrap_bk_launch(bk_device *device, const bk_code *code, const bk_shape *shape,
                           const bk_parameter *parameters, int count) {
    int64_t *first = count > 0 ? parameters[0].value.address : NULL;
    (void)device;
    signal(SIGSEGV, SIG_DFL);
    if (strcmp(code->symbol, "slow_add") == 0)
        wait_at_gate();
    if (strcmp(code->symbol, "add") == 0 || strcmp(code->symbol, "slow_add") == 0) {
        /* (k, x, out, x, out...): out += x + k, for each thread of the grid. */
        for (int p = 1; p + 1 < count; p += 2)
            for (uint32_t i = 0; i < shape->grid[0] * shape->block[0]; i++)
                ((int64_t *)parameters[p + 1].value.address)[i] +=
                    ((int64_t *)parameters[p].value.address)[i] + integer(&parameters[0]);
    } else if (strcmp(code->symbol, "store") == 0) {
        /* (array, index, anything...) */
        store(first, integer(&parameters[1]));
    } else if (strcmp(code->symbol, "echo") == 0 && first != NULL) {
        /* (out, scalars...): 16 bytes for each, and then the launch's shape. */
        for (int p = 1; p < count; p++, first += 2)
            memcpy(first, parameters[p].value.element, bk_dtype_size(parameters[p].dtype));
        memcpy(first, shape, sizeof *shape);
    } else if (strcmp(code->symbol, "assert") == 0) {
        puts("printed \033[31m");
        fputs("kernel.cu:1: Assertion `n > 0` failed.\nAnd another.\n", stderr);
        return bk_fail(BK_LOST, "pretendedErrorAssert");
    }
    return BK_OK;
}
