#include "plan.h"

#include <cmath>
#include <cstdlib>

namespace qops {
namespace {

constexpr int kSmSharedBytes = 228 * 1024;
constexpr int kReservedSharedBytes = 1024;  // by the driver, for each CTA

std::optional<Plan> lay_out(const Workload& work, int index, int split, const Tuning& tuning) {
  const Tile tile = tiles_of(work.loop)[index];
  const int stage = stage_layout(tile, work.format).bytes;
  const int steps = ceil_div(work.k, tile.inputs());
  if (split > steps) return {};
  Plan plan{.tile = index, .split = split};
  plan.prefetch = tuning.prefetch >= 0 ? tuning.prefetch : 4;
  plan.flags = tuning.flags | (getenv("QF") ? atoi(getenv("QF")) : 0);
  plan.token_tiles = ceil_div(work.m, tile.tokens);
  plan.channel_tiles = ceil_div(work.n, tile.channels());
  plan.clusters = plan.token_tiles * plan.channel_tiles;
  for (int rank = 0; rank <= split; ++rank) plan.cuts[rank] = rank * steps / split * tile.inputs();
  if (work.loop == Loop::kMma) {
    plan.stages = mma_stages(tile, work.format);
    plan.shared_bytes = std::max(plan.stages * stage, inbox_bytes(tile, 1));
    return plan;
  }
  const int inbox = inbox_bytes(tile, split);
  const int most = std::min((kWgmmaSharedBytes - kWgmmaBarrierBytes) / stage, kWgmmaMaxStages);
  plan.stages = tuning.stages > 0 ? tuning.stages : std::min(most, 4);
  if (plan.stages < 2 || plan.stages > most || split > kMaxSplit) return {};
  const int ring = plan.stages * stage;
  auto resident = [&](int bytes) {
    return std::min(kSmSharedBytes / (bytes + kWgmmaBarrierBytes + kReservedSharedBytes), tile.resident);
  };
  plan.inbox = resident(ring + inbox) == resident(ring) && !(plan.flags & 8) ? ring : 0;
  plan.barriers = std::max(ring, plan.inbox + inbox);
  plan.shared_bytes = plan.barriers + kWgmmaBarrierBytes;
  if (plan.shared_bytes > kWgmmaSharedBytes) return {};
  if (inbox == 0) plan.clusters = std::min(plan.clusters, work.sms * resident(ring));
  return plan;
}

double cost(const Workload& work, const Plan& plan) {
  const Tile tile = tiles_of(work.loop)[plan.tile];
  const double waves = ceil_div(plan.token_tiles * plan.channel_tiles * plan.split, work.sms);
  const double k = ceil_div(ceil_div(work.k, tile.inputs()), plan.split) * tile.inputs();
  return waves * (k * tile.channels() / 1024 * (20 + tile.tokens / 2) + 1000 +
                  (plan.split - 1) * (200 + tile.tokens * 8));
}

}  // namespace

std::optional<Plan> make_plan(const Workload& work, const Tuning& tuning) {
  std::optional<Plan> best;
  double least = INFINITY;
  for (int tile = 0; tile < std::ssize(tiles_of(work.loop)); ++tile) {
    if (tuning.tile >= 0 && tile != tuning.tile) continue;
    for (int split = 1; split <= kMaxSplit; ++split) {
      if (tuning.split >= 0 && split != tuning.split) continue;
      const auto plan = lay_out(work, tile, split, tuning);
      if (!plan) continue;
      if (const double c = cost(work, *plan); c < least) best = plan, least = c;
    }
  }
  return best;
}

}  // namespace qops
