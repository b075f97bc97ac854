// A consumer warp's way through the stages of one turn of the Hopper loop.
#pragma once

#include "gemm/mma_step.cuh"
#include "gemm/ring.cuh"
#include "gemm/wgmma_step.cuh"

namespace qops {

// Takes stages until no inputs are `left`, or the decoder declines one. Returns the inputs that then are.
//
// TMA packs the rows of x without padding, `tokens` to a block. The rows that an MMA reads past the last
// token reach only sums that are never stored.
template <class Config, bool kPeels>
QOPS_DEVICE int take_stages(auto& sums, int left, auto& ring, const Gemm& g, Seat<Config::kTile> seat,
                            int tokens) {
  constexpr Tile kTile = Config::kTile;
  const auto release = ring.releaser(seat.lane);
  std::conditional_t<kTile.batch == 0, MmaStep<Config>, WgmmaStep<Config>> step(g, seat, tokens);
  step.open(ring.wait_until_full());
  if (step.declines()) return left;

  int in_flight = -1;
  auto take_stage = [&] {
    const int index = ring.index();
    left -= kTile.inputs();
    auto open_next = [&] {  // or the last one again, which is cheaper than a branch
      ring.advance_if(left > 0);
      step.open(ring.wait_until_full());
    };
    if constexpr (Config::kTile.batch == 0) {
      step.multiply(sums, ring.stage(), kTile.step, open_next);
      release(index);
    } else {
      step.start(sums, index, [&] { release(in_flight); }, open_next);
      in_flight = index;
    }
  };
  auto goes_on = [&] {
    return ((Config::kIsGrouped && kPeels ? ptx::uniform(left) : left) > 0) & !step.declines();
  };
  if constexpr (kPeels) ptx::pin(sums), take_stage();
  if (!kPeels || goes_on()) {
#pragma unroll 1
    do take_stage();
    while (goes_on());
  }
  if constexpr (kTile.batch > 0) step.finish(sums);
  release(in_flight);
  ring.advance_if(left <= 0);
  return left;
}

// The same for wgmmas of 8 bits, with each stage opened in its own iteration. Their operands are hardly
// decoded, and ptxas would load the next stage's into the registers of those in flight.
template <class Config>
QOPS_DEVICE void take_8_bit_stages(auto& sums, int left, auto& ring, const Gemm& g, Seat<Config::kTile> seat,
                                   int tokens) {
  const auto release = ring.releaser(seat.lane);
  WgmmaStep<Config> step(g, seat, tokens);
  int in_flight = -1;
#pragma unroll 1
  for (; left > 0; left -= Config::kTile.inputs(), ring.advance()) {
    step.open(ring.wait_until_full());
    if constexpr (Config::kInfo.scales_sums) {
      step.multiply(sums, ring.stage(), ring.index());
      release(ring.index());
    } else {
      step.start(sums, ring.index(), [&] { release(in_flight); }, [] {});
      in_flight = ring.index();
    }
  }
  step.finish(sums);
  release(in_flight);
}

// Adds the products of so many inputs.
template <class Config>
QOPS_DEVICE void multiply(auto& sums, int inputs, auto& ring, const Gemm& g, Seat<Config::kTile> seat,
                          int tokens) {
  // An iteration first waits for the last batch of the one before. Unless a stage precedes the loop, ptxas
  // takes that batch's registers for live all round the loop over tiles: and so those of each of an expert's
  // widths, and of both decoders.
  constexpr bool kPeels = Config::kTile.batch > 0 && (Config::kIsGrouped || Config::kMayDecline);
  if constexpr (Config::kInfo.x_bytes == 1 && Config::kTile.batch > 0) {
    take_8_bit_stages<Config>(sums, inputs, ring, g, seat, tokens);
  } else if constexpr (!Config::kMayDecline) {
    take_stages<Config, kPeels>(sums, inputs, ring, g, seat, tokens);
  } else {
    // With two loops for each width of an expert's tall tile, ptxas serializes the wgmmas.
    if constexpr (!Config::kIsGrouped || !Config::kTile.is_tall()) {
      inputs = take_stages<Config, kPeels>(sums, inputs, ring, g, seat, tokens);
      if (ptx::uniform(inputs) <= 0) return;
    }
    take_stages<General<Config>, kPeels>(sums, inputs, ring, g, seat, tokens);
  }
}

}  // namespace qops
