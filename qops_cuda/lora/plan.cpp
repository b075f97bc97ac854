// How a call is spread over the GPU. The host never sees the routing, so it plans for as many adapters as
// there could be, and the kernel spreads fewer over the same teams.
#include <algorithm>

#include "lora/lora.h"

namespace qops::lora {

Plan make_plan(const Problem& p, int sms, bool hopper_features, const Tuning& forced) {
  int n = 0, rank = 0;
  for (int i = 0; i < p.output_count; ++i) {
    n = std::max(n, p.outputs[i].n);
    rank = std::max(rank, p.outputs[i].max_rank);
  }

  // Long jobs read the factors less often. That pays at high ranks, once short ones would have to share SMs.
  const bool is_long = rank > kLowRanks && int64_t{p.m} * p.output_count > 3 * sms * kShortJob / 2;
  Plan plan{.rows = hopper_features && is_long ? kLongJob : kShortJob};
  if (hopper_features && forced.rows) plan.rows = forced.rows;
  const int windows = ceil_div(p.m, kWindow), groups = windows * p.output_count;
  const int adapters = std::min({p.slots, p.routing.entries, p.m});
  const int jobs = std::max(ceil_div(adapters, windows), ceil_div(std::min(p.m, kWindow), plan.rows));

  const int block = rank <= kLowRanks ? kLowRanks : kHighRanks;
  plan.v_offset = kStages * std::max(stage_bytes(plan.rows, kLowRanks), stage_bytes(plan.rows, block));
  plan.v_stride = round_up(rank, block) + kVector;  // the padding avoids bank conflicts
  plan.inbox_offset = plan.v_offset + plan.rows * plan.v_stride * 2;
  auto shared_bytes = [&](int cluster) {
    return plan.inbox_offset + (cluster > 1 ? cluster * std::min(p.m, plan.rows) * block * 4 : 0);
  };

  // The teams of one output and window that get SMs of their own. Large clusters cannot reach every SM.
  auto teams_at_once = [&](int cluster) { return (cluster > 2 ? sms * 7 / 8 : sms) / cluster / groups; };
  auto suits = [&](int cluster) {
    const int per_sm = kHopperSharedBytes / (shared_bytes(cluster) + kStaticSharedBytes + 1024);
    if (per_sm == 0) return false;
    if (forced.cluster) return cluster <= forced.cluster;
    // Two CTAs on an SM hide each other's stalls, which is worth more than a team of one.
    return jobs <= teams_at_once(cluster == 2 && per_sm > 1 ? 1 : cluster);
  };
  plan.cluster = hopper_features ? kMaxCluster : 1;
  while (plan.cluster > 1 && !suits(plan.cluster)) plan.cluster /= 2;
  plan.shared_bytes = shared_bytes(plan.cluster);

  plan.teams = jobs * std::clamp(teams_at_once(plan.cluster) / jobs, 1, max_parts(n, plan.cluster));
  // A change of adapter can split a job in two, and the team that took both would finish last by far.
  if (windows > 1 && (p.routing.starts || p.routing.rows_per_entry % plan.rows))
    plan.teams = std::max(plan.teams, kWindow / plan.rows + std::min(ceil_div(adapters - 1, windows), 2));
  if (forced.teams) plan.teams = forced.teams;
  return plan;
}

}  // namespace qops::lora
