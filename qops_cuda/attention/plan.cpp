// How a step is spread over the GPU. The host never sees how full the cache is, so it plans for its capacity.
#include <algorithm>

#include "attention/attention.h"

namespace qops::attention {

Plan make_plan(const Step& step, int sms, bool has_clusters, const Tuning& forced) {
  const int units = step.rows * step.kv_heads * step.head_tiles();
  const int tiles = ceil_div(step.capacity, kPositionTile);
  // Eight warps on each SM keep DRAM busy. A second kernel pays only where a cluster's warps would loop long.
  Plan plan{.split = std::clamp(sms / units, 1, std::min(ceil_div(tiles, 4), kMaxSplit))};
  if (has_clusters && tiles <= 8 * kMaxCluster * kMaxWarps) plan.split = std::min(plan.split, kMaxCluster);
  plan.warps = units > sms || tiles <= 4 * plan.split ? 4 : kMaxWarps;
  if (forced.warps) plan.warps = forced.warps, plan.split = forced.split;

  // Shared memory has a share for each warp, and in a cluster for each CTA.
  const int share_bytes = std::min(step.group, kHeadTile) * step.share_size() * sizeof(float4);
  plan.clustered = has_clusters && plan.split > 1 && plan.split <= kMaxCluster &&
                   (plan.warps + plan.split) * share_bytes <= kSharedLimit;
  plan.shared_bytes = (plan.warps + plan.clustered * plan.split) * share_bytes;
  return plan;
}

}  // namespace qops::attention
