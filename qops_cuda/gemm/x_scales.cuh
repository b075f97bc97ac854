// The scales of x's groups on their way through a stage of the Hopper loop, where they lie as [group][token].
// In global memory each token's are in a line of their own, which is too slow for every warp to read.
#pragma once

#include "gemm/config.cuh"

namespace qops {

// For one spare warp. The stage starts at `token` and input k. Past either end, any scale will do.
template <class Config>
QOPS_DEVICE void copy_x_scales(char* stage, const Gemm& g, int token, int k) {
  constexpr unsigned kTokens = Config::kTile.tokens, kScales = Config::kTile.inputs() / kRowBytes * kTokens;
#pragma unroll 1
  for (unsigned i = threadIdx.x % 32; i < kScales; i += 32) {
    const int row = min(token + i % kTokens, g.m - 1u),
              group = min(k / kRowBytes + i / kTokens, g.x_groups - 1u);
    ptx::copy_4_bytes(stage + Config::kStage.x_scales + i * sizeof(float),
                      g.x_scales + int64_t{row} * g.x_groups + group);
  }
}

// Those of a group, for the two tokens from `token` on.
template <class Config>
QOPS_DEVICE float2 x_scales_at(const char* stage, int group, int token) {
  return *reinterpret_cast<const float2*>(stage + Config::kStage.x_scales +
                                          (group * Config::kTile.tokens + token) * sizeof(float));
}

}  // namespace qops
