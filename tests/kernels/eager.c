/* The policy of kernels-cuda-eager, which puts every program through generated code. */
#include "kernels/cuda/tiers.h"

const gpu_policy gpu_tier_policy = {.waits = true};
