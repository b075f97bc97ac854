// Schedulers: which part of y a CTA computes. Both main loops ask Config::Scheduler, and know no order.
//
//   Scheduler(g, plan, groups)   g is the first weight of the call
//   tiles()                      how many the launch has. `stint_at` says which a CTA takes
//   region(tile)                 what one of them covers. Ask for `tiles()` first
#pragma once

#include "gemm/plan/plan.h"
#include "ptx/ptx.cuh"

namespace qops {

// Which weight, and where in it.
struct Place {
  int part, channel, expert = 0;
};

// What a CTA is working on.
template <class Config>
struct Region {
  int token, token_end;
  Place first;
  bool gated;
  int panel_pitch;  // in channels, where both panels lie in one stack

  QOPS_DEVICE int tokens() const { return token_end - token; }

  QOPS_DEVICE Place panel(int p) const {
    if constexpr (Config::kIsGrouped) return {0, first.channel + p * panel_pitch, first.expert};
    return gated ? Place{p, first.channel} : Place{first.part, first.channel + p * Config::kPanelChannels};
  }
};

// The inputs [begin, end) that a CTA sums over.
struct InputRange {
  int begin, end;
};

QOPS_DEVICE InputRange inputs_of(int rank, const Plan& plan) {
  return {plan.cuts[rank], plan.cuts[rank + 1]};
}

// A persistent CTA's turns follow each other at a distance of gridDim.x. Only a split by mail has a z, which
// keeps the CTAs that wait for each other together in the order of launch.
QOPS_DEVICE int first_turn() { return blockIdx.z * gridDim.x + blockIdx.x; }

// What a CTA sums in one turn. There is no such turn if the tile is past the last.
struct Stint {
  int tile;
  InputRange range;
  bool hands_over = false;  // another CTA finishes the tile
  int takes_over = 0;       // from so many of the CTAs or pairs before this one
};

// A CTA goes through its share of stream-K backwards. So it hands over first and takes over last, and waits
// only for CTAs that were launched before it.
template <class Config>
QOPS_DEVICE Stint stint_at(int turn, const Plan& plan) {
  if (!Config::kMayStream || turn < plan.whole_tiles) return {turn, inputs_of(blockIdx.y, plan)};
  constexpr unsigned kInputs = Config::kTile.inputs();
  const unsigned lap = (turn - plan.whole_tiles) / plan.by.clusters,
                 cta = turn - plan.whole_tiles - lap * gridDim.x;
  const unsigned odd = plan.pair - 1, worker = cta >> odd, steps = plan.cuts[1] / kInputs;
  const int begin = worker * plan.share, end = min(begin + plan.share, plan.streamed_steps);
  const int tile = (end - 1) / plan.by.steps - lap, start = tile * steps;
  const int from = max(begin - start, 0), to = min(end - start, int(steps));
  if (from >= to) return {kMaxTiles};
  return {int(plan.whole_tiles + (tile << odd) + (cta & odd)),
          {int(from * kInputs), int(to * kInputs)},
          to < steps,
          from > 0 && to == steps ? int(worker - start / plan.by.share) : 0};
}

// Every token meets every channel.
template <class Config>
class Dense {
 public:
  QOPS_DEVICE Dense(const Gemm& g, const Plan& plan, const Groups&, const ShortList* = nullptr)
      : g_(g), plan_(plan) {}

  QOPS_DEVICE int tiles() const { return plan_.token_tiles * plan_.channel_tiles; }

  // Tiles that run together should share their operands in L2. Tokens cost four times the bytes of 4-bit
  // channels, so the order walks along n in bands of few tokens. The two CTAs of a pair stay side by side.
  QOPS_DEVICE Region<Config> region(unsigned tile) const {
    constexpr unsigned kBand = Config::kTile.band();
    const int m = g_.m;
    Region<Config> r{.token = 0, .token_end = m, .gated = Config::kMayGate && plan_.gated};
    if (plan_.token_tiles > 1) {
      const unsigned top = tile / plan_.by.channel_tiles / kBand * kBand,
                     height = min(kBand, plan_.token_tiles - top);
      const unsigned odd = plan_.pair - 1, in_band = (tile - top * plan_.channel_tiles) >> odd;
      const unsigned column = height == kBand ? in_band / kBand : in_band / plan_.by.last_band;
      r.token = (top + in_band - column * height) * plan_.tokens;
      r.token_end = min(r.token + plan_.tokens, m);
      tile = (column << odd) + (tile & odd);
    }
    r.first.part = Config::kHasParts ? (tile >= plan_.part_starts[1]) + (tile >= plan_.part_starts[2]) : 0;
    r.first.channel = (tile - plan_.part_starts[r.first.part]) * (Config::kTile.channels() >> r.gated);
    if constexpr (Config::kHasParts) r.first.channel += plan_.part_done[r.first.part];
    return r;
  }

 private:
  const Gemm& g_;
  const Plan& plan_;
};

// Each token meets its own expert's channels. The host knows only a bound on the tiles; experts/sort.cu lists
// them on the device, so a CUDA graph replays with any routing.
template <class Config>
class Grouped {
 public:
  QOPS_DEVICE Grouped(const Gemm& g, const Plan& plan, const Groups& groups, const ShortList* own = nullptr)
      : g_(g), plan_(plan), groups_(groups), own_(own) {}

  QOPS_DEVICE const int* sources() const { return own_ ? own_->sources : groups_.sources; }

  QOPS_DEVICE int tiles() const {
    ptx::wait_for_previous_kernel();
    return own_entry().count * plan_.channel_tiles;
  }

  // Tall tiles walk in bands, as dense ones do, so that an expert's several tiles share its weights in L2.
  QOPS_DEVICE Region<Config> region(unsigned tile) const {
    constexpr unsigned kBand = Config::kTile.is_tall() ? 8 : 1;
    const unsigned top = tile / plan_.by.channel_tiles / kBand * kBand,
                   in_band = tile - top * plan_.channel_tiles;
    const unsigned height = kBand == 1 ? 1 : min(kBand, own_entry().count - top);
    return region_of(list()[top + in_band % height], in_band / height);
  }

  // All that is not the same in every region, and back. That costs far less than to ask again.
  QOPS_DEVICE static int4 note_of(const Region<Config>& r) {
    return {r.first.expert, r.token, r.token_end, r.first.channel};
  }

  QOPS_DEVICE Region<Config> from_note(int4 note) const {
    return {note.y, note.z, {0, note.w, note.x}, is_gated(), is_gated() ? g_.n / 2 : Config::kPanelChannels};
  }

  // The CTA's first region as far as it is known before the previous kernel has finished. The plan prefetches
  // only where the list is older than that kernel, but L1 may not know that yet.
  QOPS_DEVICE Region<Config> forecast() const {
    const unsigned expert = plan_.prefetch ? *static_cast<const volatile int*>(&own_entry().expert) : 0;
    return region_of({int(min(expert, groups_.experts - 1u))}, blockIdx.x - own_row() * plan_.channel_tiles);
  }

 private:
  QOPS_DEVICE const TokenTile* list() const { return own_ ? own_->tiles : groups_.tiles; }
  QOPS_DEVICE unsigned own_row() const { return blockIdx.x / plan_.by.channel_tiles; }
  QOPS_DEVICE const TokenTile& own_entry() const { return list()[own_row()]; }

  QOPS_DEVICE Region<Config> region_of(TokenTile rows, int channel_tile) const {
    const int channel = channel_tile * (Config::kTile.channels() >> is_gated());
    return from_note({rows.expert, rows.row, rows.row + rows.tokens, channel});
  }

  QOPS_DEVICE bool is_gated() const { return Config::kMayGate && plan_.gated; }

  const Gemm& g_;
  const Plan& plan_;
  const Groups& groups_;
  const ShortList* own_;
};

}  // namespace qops
