// From a described call to queued kernels: which loop runs, and what must run before and after it.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "runtime/launch.h"

namespace qops {

// Overrides, for tests and benchmarks. `forced_loop` is a Loop, or -1 for the best that runs; anything else
// leaves every call to Python.
inline std::atomic<int> forced_loop = -1;
inline thread_local Tuning tuning;

// Whether a row's bits must not depend on the rest of its batch.
inline std::atomic<bool> batch_invariant = false;

// `device` must be PyTorch's current one.
const std::optional<Device>& device_at(int device);
bool loop_runs(Loop loop, int device);
std::optional<Loop> choose_loop(int device);

bool is_readable_in_place(const Gather& source);

Workload workload_of(Loop loop, const Gemms& all, bool follows_pass, int device);

// Throws if the build left the format out.
void launch_gemm(Loop loop, const Gemms& all, const Plan& plan, const Groups& groups, Queue queue);

// Returns device memory that stays valid for the work that the call queues.
using Allocate = std::function<void*(int64_t bytes)>;

// With a `source`, the parts come without their x, which is read from there: in place, if it can be. Only the
// Hopper loop takes several parts. Returns false, with nothing queued, if no tile fits.
bool run_linear(Loop loop, Gemms all, const Gather* source, Queue queue, const Allocate& allocate);

}  // namespace qops
