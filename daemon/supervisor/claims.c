/* When a plan may claim its locks.
 *
 * A user's kernel holds its locks for seconds, and a writer that queued behind it would hold up
 * every later reader. So such a writer is parked, claiming nothing, and so are other kernels.
 * Claims are still made all at once, which is what rules out deadlock. Those that are parked claim
 * in the order that they came, so no stream of kernels can starve a writer.
 *
 * A kernel's claims are all shared, even on the names that it will replace. No writer or kernel can
 * run beside it, and a reader keeps the array that the name meant when it was admitted. */
#include "daemon/supervisor/plan.h"

static plan *slow; /* The kernel that has made its claims. */
static plan *parked;

static bool is_claimed(const binding *bound) {
    return bound->variable.kind == BQ_STORED;
}

static bool must_park(const plan *p) {
    if (slow == NULL || p->is_kernel)
        return slow != NULL;
    for (size_t i = 0; i < p->order.n_variables; i++) {
        const binding *bound = plan_variable(p, i);
        const entry *named = is_claimed(bound) && bound->written
                                 ? catalog_find(bound->name.data, bound->name.len)
                                 : NULL;
        for (int j = 0; named != NULL && j < slow->count; j++)
            if (slow->bindings[j].entry == named)
                return true;
    }
    return false;
}

static void claim_all(plan *p) {
    slow = p->is_kernel ? p : slow;
    for (size_t i = 0; i < p->order.n_variables; i++) {
        binding *bound = plan_variable(p, i);
        if (!is_claimed(bound))
            continue;
        bound->entry = catalog_claim(bound->name.data, bound->name.len, &bound->claim, p->who,
                                     bound->written && !p->is_kernel);
        bound->variable.stored_name = bound->entry->name;
    }
}

void claims_make(plan *p, claimant *who) {
    p->who = who;
    p->is_parked = must_park(p);
    if (p->is_parked) {
        who->waiting++;
        DL_APPEND(parked, p);
    } else {
        claim_all(p);
    }
}

void claims_release(plan *p) {
    if (p->is_parked)
        DL_DELETE(parked, p);
    for (int i = 0; i < p->count; i++)
        if (p->bindings[i].entry != NULL)
            catalog_release(p->bindings[i].entry, &p->bindings[i].claim);
    if (p != slow)
        return;
    slow = NULL;
    plan *each, *next;
    DL_FOREACH_SAFE(parked, each, next) {
        if (must_park(each))
            continue;
        DL_DELETE(parked, each);
        each->is_parked = false;
        claim_all(each);
        if (--each->who->waiting == 0)
            each->who->granted(each->who);
    }
}
