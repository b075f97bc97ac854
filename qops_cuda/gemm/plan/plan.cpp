#include "gemm/plan/plan.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace qops {
namespace {

constexpr int kCtaOverheadBytes = 1024 + kWgmmaBarrierBytes;  // the driver's, and ours

int64_t channels(const Workload& work) {
  return std::inner_product(work.n, work.n + kMaxParts, work.done, int64_t{0}, std::plus{}, std::minus{});
}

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

  // Prefetch what DRAM delivers while a launch is under way, which the activation quantizer prolongs. More
  // than that only delays the first stage, and so does any at all once x is the larger operand.
  const int usual = work.m > 64 ? 0 : work.m <= 16 || format.x_bytes == 1 ? 24 : 8;
  const int bytes = (tuning.prefetch >= 0 ? tuning.prefetch : usual) * 1024 * work.gpu.sms() /
                    (plan.channel_tiles * plan.split);
  // Which expert a CTA will want is not known until the sort has finished.
  const int own_bytes = !work.experts ? bytes : work.follows_pass ? 0 : bytes / plan.token_tiles;
  plan.prefetch = round_up(own_bytes * 8 / format.bits / tile.channels(), kBlockInputs);
  return plan;
}

int resident(const Gpu& gpu, Tile tile, int bytes) {
  return std::min(gpu.sm_shared_bytes / (bytes + kCtaOverheadBytes), tile.resident);
}

// The depth of the ring also decides how many CTAs fit on an SM. Room for one more than the grid needs lets
// the next kernel start early. But then two of a grid's CTAs may land on one SM while another idles, which
// only a short kernel can afford, and which a pass over x makes likely. Room for three is never a gain.
int usual_stages(const Workload& work, Tile tile, const Plan& plan) {
  const FormatInfo format = info(work.format);
  const bool one_each = plan.clusters <= work.gpu.clusters[plan.split];
  if (tile.resident > 1 && !one_each) return 4;
  const double instructions =
      1.0 * plan.cuts[1] * tile.channels() / 8 * (std::max(format.decode_instructions, 14) + tile.tokens / 4);
  const bool is_long = instructions > 1e6 || (plan.split > 2 && tile.tokens >= 64);
  // After a gate comes the down projection, which would crowd onto the idle SMs if it fitted nowhere else.
  const bool alone = tile.resident > 1 && (work.follows_pass || (is_long && !work.gated));
  return std::clamp(work.gpu.sm_shared_bytes / (alone ? 2 : 3) / stage_layout(tile, work.format).bytes + 1, 4,
                    kWgmmaMaxStages);
}

std::optional<Plan> fit_wgmma(const Workload& work, Tile tile, Plan plan, int stages) {
  const int ring = stages * stage_layout(tile, work.format).bytes;
  const int inbox = plan.reduces ? inbox_bytes(tile, plan.split) : staging_bytes(tile);
  const int seats = work.gpu.clusters[plan.pair] * plan.pair;
  const bool persistent =
      !plan.reduces && plan.clusters > seats * resident(work.gpu, tile, std::max(ring, inbox));
  plan.stages = stages;
  plan.inbox =
      persistent || resident(work.gpu, tile, ring + inbox) == resident(work.gpu, tile, ring) ? ring : 0;
  plan.barriers = std::max(ring, plan.inbox + inbox);
  plan.shared_bytes = plan.barriers + kWgmmaBarrierBytes;
  if (plan.shared_bytes > work.gpu.cta_shared_bytes) return {};
  if (persistent) plan.clusters = seats * resident(work.gpu, tile, plan.barriers);
  return plan;
}

std::optional<Plan> lay_out(const Workload& work, Plan plan, const Tuning& tuning) {
  const Tile tile = tile_for(work.loop, work.format, plan.tile);
  if (plan.split > ceil_div(work.k, tile.inputs())) return {};
  // Tiles agree to the bit if one warp sums all of k, from first to last, with its loop's own instruction.
  const bool uses_own_mma = work.loop == Loop::kMma || tile.batch > 0;
  if (work.batch_invariant && (plan.split > 1 || tile.warps_k > 1 || !uses_own_mma)) return {};
  if (work.gated && (tile.panels() != 2 || !work.plain_output)) return {};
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
  if (work.gpu.clusters[plan.split * plan.pair] == 0) return {};
  if (plan.pair > 1 && (plan.reduces || tile.tokens < 64)) return {};
  if (tuning.stages >= 0) {
    return tuning.stages < 2 || tuning.stages > kWgmmaMaxStages ? std::nullopt
                                                                : fit_wgmma(work, tile, plan, tuning.stages);
  }
  for (int stages = usual_stages(work, tile, plan); stages >= 3; --stages) {
    if (const auto fitted = fit_wgmma(work, tile, plan, stages)) return fitted;
  }
  return {};
}

// Costs in cycles of one SM, fitted to a sweep like that of qops/bench/tiles.py on an H100. A fragment is 16
// channels by 16 inputs on each of the SM's four schedulers.
struct Costs {
  double decode;    // an instruction of the decoder
  double step;      // a fragment's share of the loop around a step of 128 inputs
  double tensor;    // a fragment's product with two 16-bit tokens
  double start;     // the tokens that starting a wgmma is worth
  double l2, busy;  // 64 bytes from L2, and what that adds when all SMs ask
  double dram;      // 13 bytes from DRAM
  double stall;     // the relative slowdown, times the warps that are there to hide it
  double tile;      // filling and draining the pipeline
  double split;     // meeting the other CTAs
  double peers;     // and what each two of them add
  double reduce;    // a result on its way through the inbox: with a split, and without
  double local;
  double store;  // a result of a tile that is not the CTA's last
};

constexpr Costs kWgmmaCosts = {1.82, 2.45, 0.84, 26, 0.71, 1.02, 0.66, 0, 3480, 116, 30, 0.2, 0.11, 0.11};
constexpr Costs kMmaCosts = {2.0, 3.9, 1.2, 0, 0.73, 0, 0.87, 1.9, 2200, 3100, 0, 0.69, 0, 0.21};
constexpr double kSecondLaunchCycles = 3500;

// Of things that overlap, but not perfectly.
double soft_max(double a, double b, double c = 0) { return std::cbrt(a * a * a + b * b * b + c * c * c); }

// What the tiles hold.
struct Fill {
  double token_tiles, weights;
  double moved, multiplied;  // tokens of each
};

// For experts, that of random routing, with some spread in their loads.
Fill fill_of(const Workload& work, const Plan& plan, Tile tile) {
  if (!work.experts) return {1.0 * plan.token_tiles, 1, 1.0 * plan.tokens, 1.0 * tile.tokens};
  const double active = std::ceil(work.experts * (1 - std::pow(1 - 1.0 / work.experts, work.m)));
  const double tiles =
      std::clamp<double>(1.0 * work.m / tile.tokens + 0.6 * active, active, plan.token_tiles);
  if (work.loop == Loop::kMma) return {tiles, active, work.m / tiles, 1.0 * tile.tokens};
  const double grains = std::clamp<double>(work.m / tiles + tile.grain() / 2, tile.grain(), tile.tokens);
  return {tiles, active, grains, grains};
}

double cycles(const Workload& work, const Plan& plan) {
  const Costs& c = work.loop == Loop::kWgmma ? kWgmmaCosts : kMmaCosts;
  const FormatInfo f = info(work.format);
  const Tile tile = tile_for(work.loop, work.format, plan.tile);
  const Fill fill = fill_of(work, plan, tile);

  // The busiest SM gets `load` CTAs, in `rounds` of those that fit together.
  const double seats =
      work.loop == Loop::kWgmma ? work.gpu.clusters[plan.split] : 1.0 * work.gpu.sms() / plan.split;
  const double tiles = fill.token_tiles * plan.channel_tiles;
  const double room = resident(work.gpu, tile, plan.shared_bytes - kWgmmaBarrierBytes);
  // At two CTAs to an SM, a cluster needs only half the SMs, and fits in the corners that it left empty.
  const bool doubles_up = work.loop == Loop::kWgmma && room > 1 && plan.split % 2 == 0 &&
                          tiles <= work.gpu.clusters[plan.split / 2];
  const double load = std::min(std::ceil(tiles / seats), doubles_up ? 2 : tiles);
  const double together = std::min(load, room), rounds = std::ceil(load / together);
  // Where there is room, clusters of an odd size double up on some SMs long before the rest are taken.
  const double busy = std::min(tiles * plan.split / work.gpu.sms(), 1.0);
  const bool is_odd_cluster = work.loop == Loop::kWgmma && plan.split > 1 && plan.split % 2 == 1;
  const double crowding = is_odd_cluster && load == 1 && room > 1 && busy > 0.58 ? 0.43 : 0;

  const double fragments = tile.channels() * tile.inputs() / 1024.0;
  const double instructions = f.decode_instructions + (f.scales_sums ? tile.tokens / 8 : 0);
  const double issue = fragments * (c.decode * instructions + c.step * 128 / tile.step);
  const double tensor = fragments * c.tensor * (fill.multiplied + (tile.batch ? c.start : 0)) * f.x_bytes / 4;
  const double bytes = tile.inputs() * (tile.channels() * f.bits / 8.0 + fill.moved * f.x_bytes / plan.pair);
  const double l2 = (c.l2 + c.busy * busy) * bytes / 64;
  const double stage = soft_max(issue, tensor, l2) * (1 + c.stall / (tile.warps() * together));
  const double steps = ceil_div(ceil_div(work.k, tile.inputs()), plan.split);
  const double dram = c.dram * fill.weights * channels(work) * work.k * f.bits / 8 / work.gpu.sms() / 13;

  const double results = fill.moved * tile.channels();
  const double end = c.tile + (plan.split > 1 ? c.reduce : c.local) * results;
  const double ends = plan.reduces ? rounds * end : end + (load - 1) * c.store * results;
  const double meeting = plan.split > 1 ? c.split + c.peers * plan.split * plan.split : 0;
  return soft_max((load + crowding) * steps * stage, dram) + ends + meeting;
}

bool has_tile(const Workload& work, int tile) {
  return size_t(tile) < tiles_of(work.loop).size() &&
         is_compiled(work.loop, work.format, tile, work.experts > 0);
}

// Calls `consider` with each plan that fits and that `tuning` allows.
template <class F>
void for_each_plan(const Workload& work, const Tuning& tuning, F consider) {
  auto allows = [](int forced, int value) { return forced < 0 || forced == value; };
  const int forced_tile = has_tile(work, tuning.tile) ? tuning.tile : -1;
  for (int tile = 0; tile < std::ssize(tiles_of(work.loop)); ++tile) {
    if (!allows(forced_tile, tile) || !has_tile(work, tile)) continue;
    // A cluster is a split of 1 to 8 CTAs, or a pair.
    for (int i = 0; i <= kMaxSplit; ++i) {
      const int split = std::max(i, 1), pair = i == 0 ? 2 : 1;
      if (!allows(tuning.split, split) || !allows(tuning.pair, pair)) continue;
      if (const auto plan = lay_out(work, {.tile = tile, .split = split, .pair = pair}, tuning))
        consider(*plan);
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

}  // namespace

std::optional<Schedule> make_schedule(const Workload& work, const Tuning& tuning) {
  std::optional<Schedule> best;
  double least = INFINITY;
  auto offer = [&](double cost, const Schedule& schedule) {
    if (cost < least) best = schedule, least = cost;
  };
  for_each_plan(work, tuning, [&](const Plan& whole) {
    if (tuning.channel_tiles <= 0 || !head_tiles(work, whole, tuning)) offer(cycles(work, whole), {whole});
  });
  for_each_plan(work, tuning, [&](const Plan& whole) {
    const int tiles = head_tiles(work, whole, tuning);
    if (tiles == 0) return;
    const auto [first, rest] = cut(work, whole, tiles);
    const auto head = lay_out(first, {.tile = whole.tile, .split = whole.split, .pair = whole.pair}, tuning);
    const double before = head ? cycles(first, *head) : INFINITY;
    // A tail is not worth searching for if one as efficient as its head would not do.
    if (before * channels(work) / channels(first) + kSecondLaunchCycles >= least) return;
    for_each_plan(rest, {}, [&](const Plan& tail) {
      offer(before + kSecondLaunchCycles + cycles(rest, tail), {*head, tail});
    });
  });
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
  return std::array{best[0].plan, best[1].plan};
}

}  // namespace qops
