// One step of attention over a cache, as _qops::attend in qops/ops/attention.py defines it.
#pragma once

#include "runtime/launch.h"

namespace qops::attention {

constexpr int kHeadTile = 8;       // query heads of a CTA: the columns of an MMA
constexpr int kPositionTile = 16;  // what a warp takes at once: its rows
constexpr int kMaxWarps = 8;
constexpr int kMaxCluster = 8;
constexpr int kMaxSplit = 32;
constexpr int kMaxDim = 256;
constexpr int kSharedLimit = 92 << 10;  // of the 99 KB that all have from sm_80 on, after the static part

// The new token's queries, keys or values. Strides count vectors of 16 bytes.
struct Heads {
  const uint4* data;
  int64_t row_stride, head_stride;
  const uint4* norm;  // the weight of an RMSNorm over each head, or null
};

struct Step {
  Element type;  // of 16 bits
  int rows, kv_heads;
  int group;  // query heads for each of those
  int dim;    // of a head, a multiple of 16
  int capacity;
  Heads q, k, v;
  uint4 *keys, *values;  // [rows, kv_heads, capacity, dim]
  const int2* spans;     // each row's first visible position, and that of its new token
  const uint4 *cos, *sin;
  int64_t angle_stride;
  Table sinks;
  float scale, softcap, epsilon, offset;
  uint2* y;

  constexpr int head_tiles() const { return ceil_div(group, kHeadTile); }
  // A head's share of the softmax is this many float4: its sums, and then its peak and its total.
  constexpr int share_size() const { return dim / 4 + 1; }
};

// `split` CTAs share a head's positions. They are a cluster, or else meet in `shares` and a second kernel.
struct Plan {
  int warps, split;
  bool clustered;
  int shared_bytes;
  float4* shares;
};

// Overrides, for tests and sweeps. Zeros leave the choice to the plan.
struct Tuning {
  int warps = 0, split = 0;
};

Plan make_plan(const Step& step, int sms, bool has_clusters, const Tuning& forced);

void launch_step(const Step& step, const Plan& plan, Queue queue);

}  // namespace qops::attention
