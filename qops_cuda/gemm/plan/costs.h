// The cost model: what fits on the GPU at once, and how long a plan takes.
#pragma once

#include "gemm/plan/plan.h"

namespace qops {

int64_t channels(const Workload& work);

// How many CTAs with that much shared memory an SM holds.
int resident(const Gpu& gpu, Tile tile, int bytes);

// How many tiles the Hopper loop has under way at once, at one CTA to an SM.
int seats(const Workload& work, const Plan& plan);

// For experts, fewer than the plan has room for.
double likely_tiles(const Workload& work, const Plan& plan);

// Of the busiest SM.
double cycles(const Workload& work, const Plan& plan);

constexpr double kSecondLaunchCycles = 3500;

}  // namespace qops
