// How a CTA divides its work among warps, and how it lays out shared memory.
#pragma once

#include <algorithm>

#include "gemm/gemm.h"

namespace qops {

// A CTA computes `tokens` x `channels()` of y, taking `inputs()` of k from each pipeline stage. Its warps
// form a grid: `warps_n` side by side, each with `strips` strips of 16 channels, and `warps_k` deep, each
// with its own `step` inputs of the stage.
struct Tile {
  int tokens, strips, warps_n, warps_k, step;
  int batch;     // inputs in one batch of wgmmas; 0 for a tile that multiplies with mma.sync
  int resident;  // CTAs that must fit in an SM's registers

  constexpr int channels() const { return kStripChannels * strips * warps_n; }
  constexpr int inputs() const { return step * warps_k; }
  // The Hopper loop loads a tile in panels: one for each of a warp's strips, where those are whole packed
  // tiles, so that a gate can take them from two weights.
  constexpr int panels() const { return warps_n % 4 == 0 ? strips : 1; }
  constexpr int warps() const { return warps_n * warps_k; }
  // A quad is four sums in one lane. A warp's quads cover 16 channels by 8 tokens.
  constexpr int quads() const { return tokens / 8; }
  constexpr int sums() const { return quads() * strips * 4; }  // in each lane
  // Dense tiles run in bands of so many token tiles: see scheduler.cuh.
  constexpr int band() const { return 1024 / tokens; }
  // For experts that have many tokens each, and so enough tiles without a split.
  constexpr bool is_tall() const { return tokens > 32; }
  // An expert seldom fills a tile, so the Hopper loop loads, multiplies and stores only whole grains of
  // tokens.
  constexpr int grain() const { return tokens == 8 ? 8 : tokens <= 96 ? 16 : 32; }
};

// Byte offsets within a pipeline stage, which starts with x:
//   x       [128 bytes of inputs][token][128 bytes], with the 128-byte swizzle
//   codes   [tile][slab], as layouts/addresses.h says
//   scales  [panel][group][channel], and zeros likewise
//   x_scales, as x_scales.cuh says
struct StageLayout {
  int codes, scales, zeros, x_scales, bytes;
};

constexpr int kSwizzleAlignment = 1024;

constexpr StageLayout stage_layout(Tile tile, Format format) {
  const FormatInfo f = info(format);
  const int entries = ceil_div(tile.inputs(), f.group_inputs) * tile.channels();
  const int codes = tile.tokens * tile.inputs() * f.x_bytes;
  const int scales = codes + tile.channels() * tile.inputs() * f.bits / 8;
  const int zeros = scales + round_up(entries * f.scale_bytes, 128);
  const int x_scales = zeros + entries * f.zero_bytes;
  const int end = x_scales + f.scales_x_groups() * tile.inputs() / kRowBytes * tile.tokens * sizeof(float);
  return {codes, scales, zeros, x_scales, round_up(end, kSwizzleAlignment)};
}

// Where a 16-byte piece of a token's row lies. The same piece of eight tokens then covers all the banks.
constexpr int swizzled(unsigned token, int piece) { return token * kRowBytes + (piece ^ token % 8) * 16; }

// The columns of warps whose partial sums one of `split` CTAs adds up, and the shared memory for those: see
// reduce.cuh.
constexpr int owned_columns(Tile tile, int split) { return ceil_div(tile.warps_n, split); }

constexpr int inbox_bytes(Tile tile, int split) {
  return split * owned_columns(tile, split) * tile.warps_k * tile.sums() * 32 * sizeof(float);
}

// Shared memory for a tile of 16-bit results: see staging.cuh.
constexpr int staging_bytes(Tile tile) { return tile.tokens * tile.channels() * 2; }

// Up to this many of an expert's tokens leave straight from their registers, which writes no padding.
constexpr int kUnstagedTokens = 48;

constexpr int kWgmmaSharedBytes = 227 * 1024;
constexpr int kWgmmaMaxStages = 16;
constexpr int kWgmmaBarrierBytes = (4 * kWgmmaMaxStages + 2) * 8;
constexpr int kMaxSplit = 8;  // the largest portable cluster
constexpr int kMailFlagBytes = 128;

// Whether a warp opens the next stage before its last wgmmas, which then hide those loads. That pays where
// decoding is the bound, but takes a deep ring.
constexpr bool looks_ahead(Tile tile, Format format) {
  return info(format).x_bytes == 2 && tile.tokens <= 96 &&
         5 * stage_layout(tile, format).bytes * tile.resident <= kWgmmaSharedBytes;
}

// The least that any GPU from sm_80 on gives a CTA.
constexpr int kMmaSharedBytes = 99 * 1024;

// cp.async counts its stages in an immediate operand, so their number is fixed when compiling.
constexpr int mma_stages(Tile tile, Format format) {
  return std::min(kMmaSharedBytes / stage_layout(tile, format).bytes, 6);
}

}  // namespace qops
