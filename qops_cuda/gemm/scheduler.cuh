// Schedulers: which part of y a CTA computes. Both main loops ask Config::Scheduler, and know no order.
//
//   Scheduler(g, plan)   g is the first weight of the call
//   tiles()              how many the launch has. A persistent CTA takes every gridDim.x-th
//   region(tile)         what one of them covers
//
// The loops ask for their first region before they wait for the previous kernel, so that they can prefetch
// weights. A scheduler that reads what that kernel wrote must do the waiting itself.
#pragma once

#include "gemm/plan/plan.h"
#include "ptx/ptx.cuh"

namespace qops {

// Which weight, and where in it.
struct Place {
  int part, channel;
};

// What a CTA is working on.
template <class Config>
struct Region {
  int token, token_end;
  Place first;
  bool gated;

  QOPS_DEVICE Place panel(int p) const {
    return gated ? Place{p, first.channel} : Place{first.part, first.channel + p * Config::kPanelChannels};
  }
};

// Every token meets every channel.
template <class Config>
class Dense {
 public:
  QOPS_DEVICE Dense(const Gemm& g, const Plan& plan) : g_(g), plan_(plan) {}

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

 private:
  const Gemm& g_;
  const Plan& plan_;
};

// The inputs [begin, end) that a CTA sums over.
struct InputRange {
  int begin, end;
};

QOPS_DEVICE InputRange inputs_of(int rank, const Plan& plan) {
  return {plan.cuts[rank], plan.cuts[rank + 1]};
}

}  // namespace qops
