// One warp's step of a stage, on mma.sync. It is the portable loop's only way to multiply, and the Hopper
// loop's for few tokens, where a wgmma holds up the scheduler for longer than the mma.sync that could do its
// work.
#pragma once

#include "gemm/layouts/weights.cuh"

namespace qops {

template <class Config>
class MmaStep {
  static constexpr Tile kTile = Config::kTile;
  static constexpr int kRows = kTile.step / Config::kRowInputs;  // of x, for each token
  static constexpr int kFragmentInputs = Config::kInfo.fragment_inputs();
  // One load of x feeds two MMAs of each strip: two fragments for a quad, or two quads for a fragment. ptxas
  // issues all of a fragment's loads first, and the largest tile has the registers only for the second way.
  static constexpr int kQuads = kTile.quads() > 8 ? 2 : 1, kFragments = 2 / kQuads;

 public:
  // A stage holds one row of x for each of `tokens` tokens, then the next row for each, and so on.
  QOPS_DEVICE MmaStep(const Gemm& g, Seat<kTile> seat, int tokens) : weights_(g, seat) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int token = seat.lane % 8 + seat.lane / 16 % kQuads * 8, piece = seat.lane / 8 % (2 * kFragments);
      x_offsets_[row] = ptx::keep(swizzled((seat.warp_k * kRows + row) * tokens + token, piece));
    }
  }

  QOPS_DEVICE void open(const char* stage) { weights_.open(stage); }
  QOPS_DEVICE bool declines() const { return weights_.declines(); }

  // For the open stage. Stops after `inputs` of the step, which come in whole blocks, and otherwise calls
  // `open_next` as soon as the weights are decoded.
  QOPS_DEVICE void multiply(typename Config::Sums& sums, const char* stage, int inputs, auto open_next) {
#pragma unroll
    for (int k = 0; k < kTile.step; k += kFragments * kFragmentInputs) {
      if (k > 0 && k % kBlockInputs == 0 && k >= inputs) return;
      uint32_t a[kFragments][kTile.strips][4];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) weights_.decode(a[i], k + i * kFragmentInputs);
      if (k + kFragments * kFragmentInputs == kTile.step) open_next();
      if (kQuads > 1 && k > 0) __syncwarp();  // keeps this fragment's loads behind the last one's
      // The swizzle makes each part of a row an XOR away from the first.
      const char* const x =
          stage + (x_offsets_[k / Config::kRowInputs] ^ k * Config::kInfo.x_bytes % kRowBytes);
#pragma unroll
      for (int quad = 0; quad < kTile.quads(); quad += kQuads) {
        uint32_t b[4];
        ptx::load_matrices(b, x + quad * 8 * kRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kTile.strips; ++i) {
          const int half = i / kTile.strips, s = i % kTile.strips;
          ptx::mma<Config::kActivation>(sums[s][quad + half % kQuads], a[half % kFragments][s], b[2 * half],
                                        b[2 * half + 1]);
        }
      }
    }
  }

 private:
  WeightReader<Config> weights_;
  int x_offsets_[kRows];
};

}  // namespace qops
