// How a step is spread over the GPU. The host never sees how full the cache is, so it plans for its capacity.
#include <algorithm>

#include "attention/attention.h"

namespace qops::attention {

Plan make_plan(const Step& step, int sms, bool has_clusters, const Tuning& forced) {
  const int units = step.rows * step.kv_heads * step.head_tiles();
  const int tiles = ceil_div(step.capacity, kPositionTile);
  Plan plan{.warps = 4 * units > 3 * sms && units < 3 * sms / 2 ? kMaxWarps : 4};
  if (forced.warps) plan.warps = forced.warps;

  // Eight warps on each SM keep DRAM busy. A second kernel pays only where a cluster's warps would loop.
  plan.split = std::clamp(8 * sms / plan.warps / units, 1, ceil_div(tiles, plan.warps));
  if (has_clusters && tiles <= 8 * kMaxCluster * plan.warps) plan.split = std::min(plan.split, kMaxCluster);
  plan.split = forced.split ? forced.split : std::min(plan.split, kMaxSplit);
  plan.clustered = has_clusters && plan.split > 1 && plan.split <= kMaxCluster;
  plan.releases_early = forced.release ? forced.release == 1 : int64_t{units} * tiles <= 16 * sms;
  return plan;
}

}  // namespace qops::attention
