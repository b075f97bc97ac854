// One warpgroup's step of a stage, on wgmma. Weights are decoded into registers, and x is read in place.
#pragma once

#include "gemm/layouts/weights.cuh"
#include "gemm/x_scales.cuh"
#include "ptx/ptx_hopper.cuh"
#include "ptx/ptx_wgmma.cuh"

namespace qops {

template <class Config>
class WgmmaStep {
  static constexpr Tile kTile = Config::kTile;
  static constexpr int kFragmentInputs = Config::kInfo.fragment_inputs(),
                       kFragments = kTile.batch / kFragmentInputs;
  static constexpr int kRows = kTile.step / Config::kRowInputs, kRowPieces = kRowBytes / 16;
  static_assert(kTile.warps_n % 4 == 0 && (kTile.step / kTile.batch % 2 == 0 || Config::kInfo.scales_sums));
  using Sums = typename Config::Sums;
  using Fragments = uint32_t[kFragments][kTile.strips][4];

 public:
  // A stage holds one row of x for each of `tokens` tokens, then the next row for each, and so on. Those
  // blocks need not start at a multiple of 1024 bytes, because the swizzle is a function of the address
  // alone. The ring starts where shared memory does.
  QOPS_DEVICE WgmmaStep(const Gemm& g, Seat<kTile> seat, int tokens)
      : weights_(g, seat),
        seat_(seat),
        x_pitch_(ptx::uniform(tokens * kRowPieces)),
        x_first_(ptx::uniform(ptx::piece_at(ptx::shared_memory()) + seat.warp_k * kRows * x_pitch_)) {}

  QOPS_DEVICE void open(const char* stage) { weights_.open(stage); }
  QOPS_DEVICE bool declines() const { return weights_.declines(); }

  // For the open stage, which is the ring's `index`-th. While one batch is in flight, the next is decoded
  // into other registers. The last is still in flight on return; `previous_is_done` is called once that of
  // the previous step no longer is, and `open_next` once the weights are decoded.
  template <class Quads>
  QOPS_DEVICE void start(Quads (&sums)[kTile.strips], int index, auto previous_is_done, auto open_next) {
    constexpr bool kIsEarly = looks_ahead(kTile, Config::kFormat);
    const int x = x_in(index);
#pragma unroll
    for (int first = 0; first < kTile.step; first += kTile.batch) {
      Fragments a;
      decode(a, first);
      if (kIsEarly && first + kTile.batch == kTile.step) open_next();
      start_batch<true>(sums, a, x, first);
      ptx::wgmma_wait<1>();
      if (first == 0) previous_is_done();
    }
    if (!kIsEarly) open_next();
  }

  template <class Quads>
  QOPS_DEVICE static void finish(Quads (&sums)[kTile.strips]) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }

  // A whole step for a format that scales sums. A batch is a group, whose own sums are scaled and then added.
  // The tokens go in two halves, so that the tensor cores work on one while that happens to the other.
  QOPS_DEVICE void multiply(Sums& sums, const char* stage, int index) {
    constexpr int kHalves = kTile.step / kTile.batch * 2, kQuads = kTile.quads() / 2;
    const int x = x_in(index);
    typename Config::MmaQuad halves[2][1][kQuads];
    Fragments a[2];
    float2 scales[2];
#pragma unroll
    for (int i = 0; i < kHalves + 2; ++i) {
      const int group = i / 2, half = i % 2;
      if (i < kHalves && half == 0) {
        scales[group % 2] = weights_.group(0).scale;
        decode(a[group % 2], group * kTile.batch);
      }
      if (i == 0) take_turns(1);
      if (i == kHalves + 1) take_turns(0);
      if (group > 0) {
        float2 by_token[kQuads];
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          const int in_stage = seat_.warp_k * kHalves / 2 + group - 1,
                    token = (half * kQuads + quad) * 8 + seat_.first_token();
          by_token[quad] =
              Config::kInfo.scales_x_groups() ? x_scales_at<Config>(stage, in_stage, token) : float2{1, 1};
        }
        i <= kHalves ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
        add_scaled(sums[0] + half * kQuads, halves[half][0], scales[(group - 1) % 2], by_token);
      }
      if (i < kHalves) {
        start_batch<false>(halves[half], a[group % 2], x + half * kQuads * 8 * kRowPieces,
                           group * kTile.batch);
      }
    }
  }

 private:
  QOPS_DEVICE int x_in(int index) const { return x_first_ + index * (Config::kStage.bytes / 16); }

  // The batch that starts at input `first` of the step.
  QOPS_DEVICE void decode(Fragments& a, int first) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights_.decode(a[i], first + i * kFragmentInputs);
    ptx::pin(a);
  }

  template <bool kAdd, class Quads>
  QOPS_DEVICE void start_batch(Quads (&sums)[kTile.strips], const Fragments& a, int x, int first) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int byte = (first + i * kFragmentInputs) * Config::kInfo.x_bytes;
      const uint64_t b = ptx::x_descriptor(x + byte / kRowBytes * x_pitch_ + byte % kRowBytes / 16);
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) {
        i == 0 ? ptx::wgmma<Config::kActivation, kAdd>(sums[s], a[i][s], b)
               : ptx::wgmma<Config::kActivation>(sums[s], a[i][s], b);
      }
    }
    ptx::wgmma_commit();
  }

  template <class Quad, int kQuads>
  QOPS_DEVICE static void add_scaled(float4* sums, Quad (&group)[kQuads], float2 scale,
                                     const float2 (&by_token)[kQuads]) {
    ptx::pin(group);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Quad v = group[quad];
      float4& sum = sums[quad];
      const float2 t = by_token[quad];
      sum = {fmaf(v.x, scale.x * t.x, sum.x), fmaf(v.y, scale.x * t.y, sum.y),
             fmaf(v.z, scale.y * t.x, sum.z), fmaf(v.w, scale.y * t.y, sum.w)};
      ptx::pin(sum);
    }
  }

  // Two warpgroups in step would both leave the tensor cores idle between stages. So the second starts its
  // wgmmas just as the first runs out of its own.
  QOPS_DEVICE void take_turns(int warpgroup) const {
    if (kTile.warps_n == 8 && kTile.tokens == 128 && seat_.warp_n / 4 == warpgroup)
      ptx::meet_other_warpgroup();
  }

  WeightReader<Config> weights_;
  Seat<kTile> seat_;
  int x_pitch_, x_first_;  // in pieces
};

}  // namespace qops
