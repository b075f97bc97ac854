// Plans a block of experts, takes its scratch and queues its kernels.
#include "experts/experts.h"

#include "runtime/context.h"

namespace qops {
namespace {

// The gate's panel and the up panel must both start at a whole tile, and come out in the order of `down`.
bool gemm_can_gate(Loop loop, const Experts& e) {
  return loop == Loop::kWgmma && e.has_gate && e.activation == Activation::kSigmoid && e.gate.is_on() &&
         e.down_columns.inputs % kTileChannels == 0 && !e.down_columns.order;
}

// It copies 16 bytes at a time, and changes none.
bool gemm_can_gather(Loop loop, const Experts& e) {
  const Gather x{e.x, e.type, e.x_stride, 0, e.channels, e.gate_up_columns.order};
  const bool offsets_fit = e.routing.pairs / e.routing.slots * e.x_stride < int64_t{1} << 31;
  return loop == Loop::kWgmma && is_readable_in_place(x) && offsets_fit && !e.routing.weighs_input;
}

}  // namespace

bool run_experts(Loop loop, Experts e, Queue queue, const Allocate& allocate) {
  const int pairs = e.routing.pairs, experts = e.routing.experts;
  const bool gated = gemm_can_gate(loop, e);
  std::array works{workload_of(loop, {e.gate_up}, true, queue.device),
                   workload_of(loop, {e.down}, false, queue.device)};
  for (Workload& work : works) work.m = pairs, work.experts = experts;
  if (gated) works[0].gated = true, works[0].n[0] = works[0].n[1] = e.gate_up.n / 2;
  const auto plans = plan_experts(works, tuning);
  if (!plans) return false;
  const auto& [first, second] = *plans;
  ensure_context(queue.device);

  // Only TMA needs an expert to start at a whole grain. The rows in between are never read into a result.
  const Tile tile = tiles_of(loop)[first.tile];
  Tiling tiling{
      .room = first.token_tiles, .tokens = tile.tokens, .grain = loop == Loop::kWgmma ? tile.grain() : 1};
  const int rows = e.gate_up.m = e.down.m = pairs + std::min(experts, pairs) * (tiling.grain - 1);

  // The tile list lives as long as the rows' numbers. A sorted x is dead once the first GEMM has run, and
  // the second one's results take its place.
  const bool gathers = gemm_can_gather(loop, e);
  const int64_t numbers = int64_t{pairs} + (gathers ? rows : 0);
  tiling.tiles = static_cast<TokenTile*>(allocate(sizeof(TokenTile) * tiling.room + sizeof(int) * numbers));
  e.routing.rows = reinterpret_cast<int*>(tiling.tiles + tiling.room);
  if (gathers) tiling.sources = e.routing.rows + pairs;
  auto matrix = [&](int64_t columns) { return static_cast<char*>(allocate(rows * columns * 2)); };
  char *const outer = matrix(std::max(e.gate_up.k, e.down.n)), *const inner = matrix(e.gate_up.n);
  e.gate_up.x = gathers ? static_cast<const char*>(e.x) : outer;
  e.gate_up.x_stride = (gathers ? e.x_stride : e.gate_up.k) * 2;
  e.gate_up.out.y = inner;
  e.down.x = gated ? inner : matrix(e.down.k);
  e.down.x_stride = int64_t{gated ? e.gate_up.n : e.down.k} * 2;
  e.down.out.y = outer;

  const Routing unsorted = gathers && pairs <= kFewPairs && tile.tokens == kShortTile ? e.routing : Routing{};
  if (!unsorted.pairs) sort_rows(e, tiling, works[0].gpu.sms(), queue);
  const ExpertGate gate = gated ? e.gate : ExpertGate{};
  launch_gemm(loop, {e.gate_up}, first, {experts, tiling.tiles, gate, tiling.sources, unsorted}, queue);
  if (!gated) activate_rows(e, queue);
  launch_gemm(loop, {e.down}, second, {experts, tiling.tiles, {}, nullptr, unsorted}, queue);
  combine_rows(e, queue);
  return true;
}

}  // namespace qops
