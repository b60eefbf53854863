/* Linked into a worker for the tests alone: it saves nothing, so nothing can be undone. The chaos
 * test must fail with it. */
#include "daemon/worker/worker.h"

bool __wrap_journal_save(job *work, const mapping *array, const bk_region *region);

bool __wrap_journal_save(job *work, const mapping *array, const bk_region *region) {
    (void)work, (void)array, (void)region;
    return true;
}
