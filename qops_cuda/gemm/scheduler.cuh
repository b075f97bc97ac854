// Schedulers: which part of y a CTA computes. Both main loops ask Config::Scheduler, and know no order.
//
//   Scheduler(g, plan, groups)   g is the first weight of the call
//   tiles()                      how many the launch has. A persistent CTA takes every gridDim.x-th
//   region(tile)                 what one of them covers. Ask for `tiles()` first
//   forecast()                   the CTA's first region as far as it is known before the previous kernel has
//                                finished. It serves only to prefetch weights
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

// Every token meets every channel.
template <class Config>
class Dense {
 public:
  QOPS_DEVICE Dense(const Gemm& g, const Plan& plan, const Groups&) : g_(g), plan_(plan) {}

  QOPS_DEVICE int tiles() const { return plan_.token_tiles * plan_.channel_tiles; }

  // Tiles that run together should share their operands in L2. Tokens cost four times the bytes of 4-bit
  // channels, so the order walks along n in bands of few tokens. The two CTAs of a pair stay side by side.
  QOPS_DEVICE Region<Config> region(unsigned tile) const {
    constexpr unsigned kBand = 1024 / Config::kTile.tokens;
    const int m = g_.m;
    Region<Config> r{.token = 0, .token_end = m, .gated = Config::kMayGate && plan_.gated};
    if (plan_.token_tiles > 1) {
      const unsigned top = tile / (kBand * plan_.channel_tiles) * kBand,
                     height = min(kBand, plan_.token_tiles - top);
      const unsigned odd = plan_.pair - 1, in_band = (tile - top * plan_.channel_tiles) >> odd;
      r.token = (top + in_band % height) * plan_.tokens;
      r.token_end = min(r.token + plan_.tokens, m);
      tile = (in_band / height << odd) + (tile & odd);
    }
    r.first.part = Config::kHasParts ? (tile >= plan_.part_starts[1]) + (tile >= plan_.part_starts[2]) : 0;
    r.first.channel = (tile - plan_.part_starts[r.first.part]) * (Config::kTile.channels() >> r.gated);
    if constexpr (Config::kHasParts) r.first.channel += plan_.part_done[r.first.part];
    return r;
  }

  QOPS_DEVICE Region<Config> forecast() const { return region(blockIdx.x); }

 private:
  const Gemm& g_;
  const Plan& plan_;
};

// Each token meets its own expert's channels. The host knows only a bound on the tiles; experts/sort.cu lists
// them on the device, so a CUDA graph replays with any routing.
template <class Config>
class Grouped {
 public:
  QOPS_DEVICE Grouped(const Gemm& g, const Plan& plan, const Groups& groups)
      : g_(g), plan_(plan), groups_(groups) {}

  QOPS_DEVICE int tiles() const {
    ptx::wait_for_previous_kernel();
    return own_entry().count * plan_.channel_tiles;
  }

  // Tall tiles walk in bands, as dense ones do, so that an expert's several tiles share its weights in L2.
  QOPS_DEVICE Region<Config> region(unsigned tile) const {
    constexpr unsigned kBand = Config::kTile.is_tall() ? 8 : 1;
    const unsigned top = tile / (kBand * plan_.channel_tiles) * kBand,
                   in_band = tile - top * plan_.channel_tiles;
    const unsigned height = kBand == 1 ? 1 : min(kBand, own_entry().count - top);
    return region_of(groups_.tiles[top + in_band % height], in_band / height);
  }

  // The plan prefetches only where the list is older than the previous kernel. L1 may not know that yet.
  QOPS_DEVICE Region<Config> forecast() const {
    const unsigned expert =
        plan_.prefetch ? ptx::load_fresh(reinterpret_cast<const int2*>(&own_entry())).x : 0;
    return region_of({int(min(expert, groups_.experts - 1u))}, blockIdx.x % plan_.channel_tiles);
  }

 private:
  QOPS_DEVICE const TokenTile& own_entry() const { return groups_.tiles[blockIdx.x / plan_.channel_tiles]; }

  QOPS_DEVICE Region<Config> region_of(TokenTile rows, int channel_tile) const {
    const bool gated = Config::kMayGate && plan_.gated;
    const Place first{0, channel_tile * (Config::kTile.channels() >> gated), rows.expert};
    return {rows.row, rows.row + rows.tokens, first, gated, gated ? g_.n / 2 : Config::kPanelChannels};
  }

  const Gemm& g_;
  const Plan& plan_;
  const Groups& groups_;
};

// The inputs [begin, end) that a CTA sums over.
struct InputRange {
  int begin, end;
};

QOPS_DEVICE InputRange inputs_of(int rank, const Plan& plan) {
  return {plan.cuts[rank], plan.cuts[rank + 1]};
}

}  // namespace qops
