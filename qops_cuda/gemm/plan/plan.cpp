#include "gemm/plan/plan.h"

#include <climits>
#include <cmath>
#include <utility>

#include "gemm/plan/costs.h"

namespace qops {
namespace {

// A plan's tiles, and the rest of what does not depend on the loop.
Plan divide(const Workload& work, Tile tile, Plan plan, const Tuning& tuning) {
  const FormatInfo format = info(work.format);
  const int steps = ceil_div(work.k, tile.inputs());
  for (int rank = 0; rank <= plan.split; ++rank) plan.cuts[rank] = rank * steps / plan.split * tile.inputs();
  plan.reduces = plan.split > 1 || tile.warps_k > 1 || !work.plain_output;
  plan.token_tiles = ceil_div(work.m, tile.tokens);
  plan.tokens = ceil_div(work.m, plan.token_tiles);
  if (work.experts) {  // each that gets any token may leave its last tile all but empty
    plan.token_tiles = (work.m + std::min(work.experts, work.m) * (tile.tokens - 1)) / tile.tokens;
    plan.tokens = tile.tokens;
  }
  plan.gated = work.gated;
  for (int part = 0; part < kMaxParts; ++part) {
    const bool has_tiles = work.n[part] > 0 && (part == 0 || !work.gated);
    plan.part_starts[part] = has_tiles ? plan.channel_tiles : kMaxTiles;
    plan.part_done[part] = work.done[part];
    if (has_tiles)
      plan.channel_tiles += ceil_div(work.n[part] - work.done[part], tile.channels() >> work.gated);
  }
  plan.channel_tiles = round_up(plan.channel_tiles, plan.pair);
  plan.clusters = plan.token_tiles * plan.channel_tiles;
  plan.whole_tiles = INT_MAX;

  // Prefetch what DRAM delivers while a launch is under way, which the activation quantizer prolongs. More
  // than that only delays the first stage, and so does any at all once x is by far the larger operand.
  const int usual = work.m > 128 ? 0 : work.m <= 16 || (format.x_bytes == 1 && work.m <= 64) ? 24 : 12;
  const int bytes = (tuning.prefetch >= 0 ? tuning.prefetch : usual) * 1024 * work.gpu.sms() /
                    (plan.channel_tiles * plan.split);
  // Which expert a CTA will want is not known until the sort has finished.
  const int own_bytes = !work.experts ? bytes : work.follows_pass ? 0 : bytes / plan.token_tiles;
  plan.prefetch = round_up(own_bytes * 8 / format.bits / tile.channels(), kBlockInputs);
  return plan;
}

// Shares out what does not make up whole waves, and one wave more, so that a tile seldom has over two stints.
std::optional<Plan> stream(Tile tile, Plan plan, int ctas) {
  const int tiles = plan.token_tiles * plan.channel_tiles, steps = plan.cuts[1] / tile.inputs();
  plan.whole_tiles = std::max(tiles / ctas - 1, 0) * ctas;
  const int64_t streamed = int64_t{tiles - plan.whole_tiles} / plan.pair * steps;
  if (tiles % ctas == 0 || 3 * tiles < ctas || streamed > kMaxTiles) return {};
  plan.streamed_steps = streamed;
  plan.share = ceil_div(plan.streamed_steps, ctas / plan.pair);
  plan.clusters = plan.whole_tiles ? ctas : ceil_div(plan.streamed_steps, plan.share) * plan.pair;
  plan.mailbox_bytes = kMailFlagBytes + tile.tokens * tile.channels() * sizeof(float);
  return plan.share % steps ? std::optional(plan) : std::nullopt;
}

// The depth of the ring also decides how many CTAs fit on an SM. Room for one more than the grid needs lets
// the next kernel start early. But then two of a grid's CTAs may land on one SM while another idles, which
// only a short kernel can afford, and which a pass over x makes likely. Room for three is never a gain.
int usual_stages(const Workload& work, Tile tile, const Plan& plan) {
  const FormatInfo format = info(work.format);
  const int stage_bytes = stage_layout(tile, work.format).bytes;
  const bool one_each = likely_tiles(work, plan) <= seats(work, plan);
  auto to_take = [&](int share) { return work.gpu.sm_shared_bytes / share / stage_bytes + 1; };
  const int that_fit = work.gpu.sm_shared_bytes / tile.resident / (stage_bytes + 512);
  const int least = tile.batch && looks_ahead(tile, work.format) ? std::clamp(that_fit, 4, 6) : 4;
  if (work.experts && tile.resident > 1)  // the second GEMM waits beside the first, with one CTA to an SM
    return one_each && !work.follows_pass ? to_take(2) : one_each ? 4 : std::clamp(that_fit, 3, 4);
  if (tile.resident > 1 && !one_each) return least;
  const double instructions =
      1.0 * plan.cuts[1] * tile.channels() / 8 * (std::max(format.decode_instructions, 14) + tile.tokens / 4);
  const bool is_long = instructions > 1e6 || (plan.split > 2 && tile.tokens >= 64);
  // After a gate comes the down projection, which would crowd onto the idle SMs if it fitted nowhere else.
  const bool alone = tile.resident > 1 && (work.follows_pass || (is_long && !work.gated));
  return std::clamp(to_take(alone ? 2 : 3), least, kWgmmaMaxStages);
}

std::optional<Plan> fit_wgmma(const Workload& work, Tile tile, Plan plan, int stages) {
  const int ring = stages * stage_layout(tile, work.format).bytes;
  const int inbox = plan.reduces                                     ? inbox_bytes(tile, plan.split)
                    : work.experts && tile.tokens <= kUnstagedTokens ? 0
                                                                     : staging_bytes(tile);
  auto at_once = [&](int bytes) { return seats(work, plan) * resident(work.gpu, tile, bytes); };
  const bool persistent = !plan.reduces && (plan.mail || plan.clusters > at_once(std::max(ring, inbox)));
  plan.stages = stages;
  plan.inbox =
      persistent || resident(work.gpu, tile, ring + inbox) == resident(work.gpu, tile, ring) ? ring : 0;
  plan.short_list = std::max(ring, plan.inbox + inbox);
  plan.barriers = plan.short_list + (work.experts && tile.tokens == kShortTile ? sizeof(ShortList) : 0);
  plan.shared_bytes = plan.barriers + kWgmmaBarrierBytes;
  if (plan.shared_bytes > work.gpu.cta_shared_bytes) return {};
  if (persistent && plan.mail) return stream(tile, plan, at_once(plan.barriers));
  if (persistent) plan.clusters = at_once(plan.barriers);
  if (plan.mail && (plan.split == 1 || plan.clusters > at_once(plan.barriers))) return {};
  if (plan.mail) plan.mailbox_bytes = kMailFlagBytes + inbox;
  return plan;
}

std::optional<Plan> lay_out(const Workload& work, Plan plan, const Tuning& tuning) {
  const Tile tile = tile_for(work.loop, work.format, plan.tile);
  if (plan.split > ceil_div(work.k, tile.inputs())) return {};
  // Tiles agree to the bit if one warp sums all of k, from first to last, with its loop's own instruction.
  const bool uses_own_mma = work.loop == Loop::kMma || tile.batch > 0;
  if (work.batch_invariant && (plan.split > 1 || tile.warps_k > 1 || !uses_own_mma)) return {};
  if (work.gated && (tile.panels() != 2 || !work.plain_output)) return {};
  if (plan.mail && (work.loop == Loop::kMma || work.experts || work.batch_invariant)) return {};
  if (plan.mail && plan.split > tile.warps()) return {};  // a warp fetches each other CTA's sums
  if (plan.mail && plan.split == 1 && !may_stream(tile, info(work.format))) return {};
  const bool may_split = work.loop == Loop::kWgmma && !tile.is_tall();
  if (work.experts && (plan.pair > 1 || (plan.split > 1 && !may_split))) return {};
  const int rows = work.m + work.experts * tile.tokens;
  if (rows * channels(work) / (tile.tokens * tile.channels()) > kMaxTiles) return {};
  plan = divide(work, tile, plan, tuning);

  if (work.loop == Loop::kMma) {
    // The second pass takes float32 sums, which would not keep integers exact, and a CTA for each token.
    if (plan.pair > 1 || (plan.split > 1 && (info(work.format).x_bytes == 1 || work.m > kMaxSplitTokens)))
      return {};
    plan.stages = mma_stages(tile, work.format);
    plan.shared_bytes = std::max(plan.stages * stage_layout(tile, work.format).bytes,
                                 plan.reduces ? inbox_bytes(tile, 1) : 0);
    if (plan.shared_bytes > work.gpu.cta_shared_bytes) return {};
    return plan;
  }
  if (plan.split * plan.pair > kMaxSplit || seats(work, plan) == 0) return {};
  if (plan.pair > 1 && (plan.cluster_split() > 1 || tile.tokens < 24)) return {};
  if (tuning.stages >= 0) {
    return tuning.stages < 2 || tuning.stages > kWgmmaMaxStages ? std::nullopt
                                                                : fit_wgmma(work, tile, plan, tuning.stages);
  }
  for (int stages = usual_stages(work, tile, plan); stages >= 3; --stages) {
    if (const auto fitted = fit_wgmma(work, tile, plan, stages)) return fitted;
  }
  return {};
}

bool has_tile(const Workload& work, int tile) {
  return size_t(tile) < tiles_of(work.loop).size() &&
         is_compiled(work.loop, work.format, tile, work.experts > 0);
}

// Calls `consider` with each plan that fits, that `tuning` allows, and that may be the best.
template <class F>
void for_each_plan(const Workload& work, const Tuning& tuning, F consider) {
  auto allows = [](int forced, int value) { return forced < 0 || forced == value; };
  const int forced_tile = has_tile(work, tuning.tile) ? tuning.tile : -1;
  int fewest[5] = {};  // token tiles so far, by the width of the tile
  bool has_plan = false;
  for (int index = 0; index < std::ssize(tiles_of(work.loop)); ++index) {
    if (!allows(forced_tile, index) || !has_tile(work, index)) continue;
    const Tile tile = tiles_of(work.loop)[index];
    const int token_tiles = ceil_div(work.m, tile.tokens);
    const bool is_half_empty = tile.tokens > 16 && tile.tokens / 2 >= work.m;  // which never pays
    if (has_plan && is_half_empty && work.loop == Loop::kWgmma) return;
    const bool prunes = work.loop == Loop::kWgmma && !work.experts;
    int& of_width = fewest[tile.channels() / kTileChannels];
    if (prunes && token_tiles == of_width) continue;  // a shorter tile did as much
    const int64_t tiles = token_tiles * ceil_div<int64_t>(channels(work), tile.channels());
    for (int split = 1; split <= kMaxSplit; ++split) {
      const bool overflows = prunes && split > 1 && tiles * split > tile.resident * work.gpu.sms();
      if (tuning.split < 0 ? overflows : split != tuning.split) continue;
      for (const auto [pair, mail] : {std::pair{2, 0}, {1, 0}, {2, 1}, {1, 1}}) {
        if (!allows(tuning.pair, pair) || !allows(tuning.mail, mail)) continue;
        if (const auto plan = lay_out(work, {index, split, pair, mail}, tuning))
          consider(*plan), of_width = token_tiles, has_plan = true;
      }
    }
  }
}

// The channel tiles that a head would keep of this plan's. 0 if that is none or all.
int head_tiles(const Workload& work, const Plan& plan, const Tuning& tuning) {
  const int in_full_waves = plan.token_tiles * plan.channel_tiles / plan.clusters * plan.clusters;
  const int wanted = tuning.channel_tiles >= 0 ? tuning.channel_tiles : in_full_waves / plan.token_tiles;
  return work.loop == Loop::kWgmma && wanted < plan.channel_tiles ? wanted / plan.pair * plan.pair : 0;
}

// The work of a plan's first channel tiles, and that of the others.
std::pair<Workload, Workload> cut(const Workload& work, const Plan& plan, int channel_tiles) {
  const int64_t width = tile_for(work.loop, work.format, plan.tile).channels() >> work.gated;
  Workload head = work, tail = work;
  for (int part = 0; part < kMaxParts; ++part) {
    const int tiles = channel_tiles - plan.part_starts[work.gated ? 0 : part];
    head.n[part] = tail.done[part] = std::clamp<int64_t>(tiles * width, 0, work.n[part]);
  }
  tail.follows_pass = false;
  return {head, tail};
}

// Adds what only the kernel needs, and would take too long to work out.
Plan completed(const Workload& work, Plan plan) {
  const Tile tile = tile_for(work.loop, work.format, plan.tile);
  auto by = [](int d) { return IntegerDivisor(std::max(d, 1)); };
  plan.columns = owned_columns(tile, plan.split);
  plan.quads_each = ceil_div(tile.quads(), tile.warps() / plan.columns);
  plan.by = {
      by(plan.columns),  by(plan.channel_tiles),           by((plan.token_tiles - 1) % tile.band() + 1),
      by(plan.clusters), by(plan.cuts[1] / tile.inputs()), by(plan.share)};
  return plan;
}

}  // namespace

std::optional<Schedule> make_schedule(const Workload& work, const Tuning& tuning) {
  std::optional<Schedule> best;
  double least = INFINITY;
  auto offer = [&](double cost, const Schedule& schedule) {
    if (cost < least) best = schedule, least = cost;
  };
  for_each_plan(work, tuning, [&](const Plan& whole) {
    const bool needs_tail = tuning.channel_tiles > 0 && head_tiles(work, whole, tuning);
    if (!needs_tail) offer(cycles(work, whole), {whole});
  });
  for_each_plan(work, tuning, [&](const Plan& whole) {
    const int tiles = head_tiles(work, whole, tuning);
    if (tiles == 0 || whole.mail) return;
    const auto [first, rest] = cut(work, whole, tiles);
    const auto head = lay_out(first, {.tile = whole.tile, .split = whole.split, .pair = whole.pair}, tuning);
    const double before = head ? cycles(first, *head) : INFINITY;
    // A tail is not worth searching for if one as efficient as its head would not do.
    if (before * channels(work) / channels(first) + kSecondLaunchCycles >= least) return;
    for_each_plan(rest, {.mail = 0}, [&](const Plan& tail) {
      offer(before + kSecondLaunchCycles + cycles(rest, tail), {*head, tail});
    });
  });
  if (best) best->head = completed(work, best->head);
  if (best && best->tail) best->tail = completed(work, *best->tail);
  return best;
}

std::optional<std::array<Plan, 2>> plan_experts(const std::array<Workload, 2>& works, const Tuning& tuning) {
  struct Choice {
    Plan plan;
    double cost = INFINITY;
  };
  std::array<Choice, 2> by_tile[std::max(kWgmmaTiles.size(), kMmaTiles.size())] = {};
  for (const int i : {0, 1}) {
    for_each_plan(works[i], tuning, [&](const Plan& plan) {
      Choice& best = by_tile[plan.tile][i];
      if (const double cost = cycles(works[i], plan); cost < best.cost) best = {plan, cost};
    });
  }
  auto cost = [](const auto& both) { return both[0].cost + both[1].cost; };
  const auto& best = *std::ranges::min_element(by_tile, {}, cost);
  if (cost(best) == INFINITY) return {};
  return std::array{completed(works[0], best[0].plan), completed(works[1], best[1].plan)};
}

}  // namespace qops
