#include "kernels/cuda/tiers.h"

/* Compiling takes a core for a fraction of a second. That is repaid by one bulk run or a few
 * hundred small ones, and never by a statement that is typed once. */
const gpu_policy gpu_tier_policy = {.launch_cost = 1 << 16, .threshold = 1 << 24};
