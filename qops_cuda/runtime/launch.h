// The host's entry points into the kernels. They throw std::runtime_error when CUDA refuses a launch.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "gemm/plan/plan.h"

namespace qops {

constexpr int kMaxDevices = 128;  // PyTorch's own limit

struct Queue {
  int device;  // which is current
  cudaStream_t stream;
};

// CMakeLists.txt shares the formats out among translation units.
template <Format kFormat>
void launch_wgmma(const Gemms& all, const Plan& plan, const Groups& groups, Queue queue);

// With a split, `g.out` is float32 [split, m, n], and `sum_partials` must follow.
template <Format kFormat>
void launch_mma(const Gemm& g, const Plan& plan, const Groups& groups, Queue queue);

void sum_partials(const float* partials, int split, const Gemm& g, Queue queue);

void gather(const Gather& g, Queue queue);

// Follows an act-order GEMM in Marlin's layout, whose sorted g_idx is `groups`.
void redo_if_ragged(const Gemm& g, const Gather& source, const int* groups, Queue queue);

void quantize_tokens(const TokenQuantization& q, Queue queue);

void rms_norm(const RmsNorm& n, Queue queue);

struct Device {
  bool is_hopper;
  bool multiplies_e4m3;  // its code was compiled for sm_89 or later
  Gpu gpu;
};

// Empty if the library cannot run on that device, which must be PyTorch's current one.
std::optional<Device> probe_device(int index);

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("qops: ") + cudaGetErrorString(error));
}

}  // namespace qops
