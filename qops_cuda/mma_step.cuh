// One warp's step of a stage, on mma.sync. It is the portable loop's only way to multiply, and the Hopper
// loop's for few tokens, where a wgmma holds up the scheduler for longer than the mma.sync that could do its
// work.
#pragma once

#include "weights.cuh"

namespace qops {

template <class Config>
class MmaStep {
  static constexpr Tile kTile = Config::kTile;
  static constexpr int kRows = kTile.step / Config::kRowInputs;  // of x, for each token
  static constexpr int kFragmentInputs = Config::kInfo.fragment_inputs();

 public:
  // A stage holds one row of x for each of `tokens` tokens, then the next row for each, and so on.
  QOPS_DEVICE MmaStep(const Gemm& g, Seat<kTile> seat, int tokens) : weights_(g, seat) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      x_offsets_[row] =
          ptx::keep(swizzled((seat.warp_k * kRows + row) * tokens + seat.lane % 8, seat.lane / 8));
    }
  }

  // Stops after `inputs` of the step, which come in whole blocks.
  QOPS_DEVICE void multiply(typename Config::Sums& sums, const char* stage, int inputs = kTile.step) {
    if (inputs <= 0) return;
    weights_.open(stage);
#pragma unroll
    for (int k = 0; k < kTile.step; k += 2 * kFragmentInputs) {
      if (k > 0 && k % kBlockInputs == 0 && k >= inputs) return;
      uint32_t a[2][kTile.strips][4];
      weights_.decode(a[0], k);
      weights_.decode(a[1], k + kFragmentInputs);
      // The swizzle makes the second half of a row an XOR away from the first.
      const char* const x =
          stage + (x_offsets_[k / Config::kRowInputs] ^ k * Config::kInfo.x_bytes % kRowBytes);
#pragma unroll
      for (int quad = 0; quad < kTile.quads(); ++quad) {
        uint32_t b[4];
        ptx::load_matrices(b, x + quad * 8 * kRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kTile.strips; ++i) {
          const int half = i / kTile.strips, s = i % kTile.strips;
          ptx::mma<Config::kActivation>(sums[s][quad], a[half][s], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

 private:
  WeightReader<Config> weights_;
  int x_offsets_[kRows];
};

}  // namespace qops
