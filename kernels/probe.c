#include <string.h>

#include "kernels/support.h"

bk_status bk_probe_with(bk_device *device, int64_t *host, void *address) {
    const bk_program squares = {
        .rank = 1,
        .shape = {BK_PROBE_POINTS},
        .step_count = 2,
        .steps = {{.kind = BK_POSITION}, {.kind = BK_APPLY, .op = BK_MUL_I}},
        .value = 1,
        .operand_count = 1,
        .operands = {{.stride = {1}}},
    };
    const bk_task task = {.kind = BK_MAP, .map = {&squares, {address, BK_INT64, {1}}, BK_NONE}};
    memset(host, 0xff, BK_PROBE_POINTS * sizeof *host);
    bool bad_index;
    bk_status status = bk_run(device, &task);
    if (status == BK_OK)
        status = bk_wait(device, &bad_index);
    for (int i = 0; status == BK_OK && i < BK_PROBE_POINTS; i++)
        if (host[i] != i * i)
            status = bk_fail(BK_FAILED, "the device gave a wrong answer to its test");
    return status;
}
