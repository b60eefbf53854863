/* Linked into a worker for the tests alone, to kill it half-way through a chosen task.
 *
 * $BULKHEAD_TEAR names a file that the test and every worker map. It has a number of tasks to let
 * pass before the first death, and another before the second. A negative one is never reached. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/kernels.h"
#include "tests/faults/orders.h"

static struct { int32_t deaths, tasks[2]; } * plan;

static bool probing; /* A spare's tasks do not count. */

bk_status __real_bk_probe_with(bk_device *device, int64_t *host, void *address);
bk_status __real_bk_run(bk_device *device, const bk_task *task);
bk_status __wrap_bk_probe_with(bk_device *device, int64_t *host, void *address);
bk_status __wrap_bk_run(bk_device *device, const bk_task *task);

__attribute__((constructor)) static void map_plan(void) {
    plan = map_orders("BULKHEAD_TEAR", sizeof *plan);
}

/* Only these kinds of task store to an array or to the journal. */
static void run_half(bk_device *device, bk_task task) {
    bk_program program;
    if (task.kind == BK_COPY) {
        task.copy.size = (task.copy.size + 1) / 2;
    } else if (task.kind == BK_SCATTER) {
        task.scatter.target.rows = (task.scatter.target.rows + 1) / 2;
    } else if (task.kind == BK_MAP) {
        program = *task.map.program;
        program.shape[0] = (program.shape[0] + 1) / 2;
        task.map.program = &program;
    }
    bool bad_index;
    if (__real_bk_run(device, &task) != BK_OK || bk_wait(device, &bad_index) != BK_OK)
        abort();
}

bk_status __wrap_bk_probe_with(bk_device *device, int64_t *host, void *address) {
    probing = true;
    const bk_status status = __real_bk_probe_with(device, host, address);
    probing = false;
    return status;
}

bk_status __wrap_bk_run(bk_device *device, const bk_task *task) {
    if (!probing && plan->deaths < 2 && plan->tasks[plan->deaths]-- == 0) {
        run_half(device, *task);
        plan->deaths++;
        raise(SIGKILL);
    }
    return __real_bk_run(device, task);
}
