// One call of qops::lora, as the fused kernel sees it. qops/lora_ops.py states the contract.
#pragma once

#include "../launch.h"

namespace qops::lora {

constexpr int kMaxOutputs = 4;  // of one launch
constexpr int kMaxRank = 256;
constexpr int kVector = 8;  // elements in 16 bytes, of which all widths, strides and addresses are multiples

// Rows of 16-bit elements. Strides count elements.
struct Matrix {
  uint16_t* data;
  int64_t stride;

  constexpr uint16_t* row(int i) const { return data + i * stride; }
};

struct Stack {
  Matrix first;
  int64_t stride;

  constexpr Matrix operator[](int slot) const { return {first.data + slot * stride, first.stride}; }
};

struct Output {
  Matrix y;
  Stack a, b;
  const int* ranks;     // may be null
  const float* scales;  // may be null
  int n, max_rank;
};

struct Routing {
  const void* slots;
  const int *starts, *ends;  // null if the entries of `slots` share the rows evenly
  int entries, rows_per_entry;
  bool is_int64;
};

struct Problem {
  Matrix x;
  Element type;
  int m, k, slots, output_count;
  Routing routing;
  Output outputs[kMaxOutputs];
};

// How a launch is spread over the GPU. As an override for tests and sweeps, 0 leaves a choice to the plan.
struct Plan {
  int cluster;         // CTAs in a team
  int teams;           // for each output and window of rows
  int busy_teams;      // how many of them to keep busy, by splitting the channels, when jobs are few
  int prefetch_bytes;  // of B, that a warp keeps on their way to L2
};

void launch_fused(const Problem& p, int sms, bool has_clusters, const Plan& forced, Queue queue);

}  // namespace qops::lora
