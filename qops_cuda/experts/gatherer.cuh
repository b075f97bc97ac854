// Brings the rows of an expert's tile straight from the caller's x into the Hopper loop's stages. TMA takes
// only rows that lie together, so spare warps do this with cp.async, as in SonicMoE.
#pragma once

#include "gemm/config.cuh"

namespace qops {

// The `kWarps` take blocks of 32 rows in turn. They have given their registers away, so a lane knows only
// where one row of each block lies. The tile's last row also fills the rest of its grain.
template <class Config, int kWarps>
class Gatherer {
  static constexpr Tile kTile = Config::kTile;
  static constexpr int kBlocks = ceil_div(kTile.tokens, 32 * kWarps);

 public:
  QOPS_DEVICE Gatherer(const Gemm& g, const int* sources, int tokens, int warp)
      : g_(g), tokens_(tokens), first_(kWarps > 1 ? warp * 32 : 0) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      offsets_[block] = sources[min(first_row(block) + lane_, tokens - 1)] * unsigned(g.x_stride);
  }

  // The stage starts at input k. Past the last input it gets zeros. Eight lanes cover 128 bytes of a row.
  QOPS_DEVICE void operator()(char* stage, int k) const {
    const char* const column = g_.x + (k * 2 + lane_ % 8 * 16);
#pragma unroll
    for (int row = 0; row < std::min(kBlocks * 32, kTile.tokens); row += 4) {
      const int block = row / 32, in_block = row % 32;
      if (row % kTile.grain() == 0 && first_row(block) + in_block >= tokens_) return;
      const char* const from = column + __shfl_sync(~0u, offsets_[block], in_block + lane_ / 8);
      char* const to = stage + swizzled(row % 8 + lane_ / 8, lane_ % 8) +
                       (first_row(block) + in_block / 8 * 8) * kRowBytes;
#pragma unroll
      for (int i = 0; i < kTile.inputs() / Config::kRowInputs; ++i) {
        const bool is_past = i > 0 && k + i * Config::kRowInputs >= g_.k;
        ptx::copy_16_bytes_or_zeros(is_past, to + i * kTile.tokens * kRowBytes, from + i * kRowBytes);
      }
    }
  }

 private:
  QOPS_DEVICE int first_row(int block) const { return first_ + block * kWarps * 32; }

  const Gemm& g_;
  const int lane_ = unsigned(ptx::keep(threadIdx.x)) % 32;  // or what follows from it is hoisted, and spills
  const int tokens_, first_;
  unsigned offsets_[kBlocks];
};

}  // namespace qops
