// A warp's place in its tile, and its way from a pipeline stage to A fragments.
#pragma once

#include <bit>

#include "gemm/config.cuh"

namespace qops {

// Strips are dealt out to the warps in turn. Four neighbouring warps thus hold the 64 channels of one
// packed tile, as a warpgroup must, and mma.sync does not mind.
template <Tile kTile>
struct Seat {
  int lane, warp_n, warp_k;

  QOPS_DEVICE explicit Seat(int warp)
      : lane(threadIdx.x % 32),
        warp_n(kTile.warps_k == 1 ? warp : unsigned(warp) % kTile.warps_n),
        warp_k(kTile.warps_k == 1 ? 0 : unsigned(warp) / kTile.warps_n) {}

  // The first of the lane's two channels in its s-th strip, and of its two tokens in a quad.
  QOPS_DEVICE int channel(int s) const {
    return (s * kTile.warps_n + warp_n) * kStripChannels + lane / 4 * 2;
  }
  QOPS_DEVICE int first_token() const { return lane % 4 * 2; }
};

template <class Config>
class WeightReader {
  static constexpr Tile kTile = Config::kTile;
  static constexpr FormatInfo kInfo = Config::kInfo;
  static constexpr int kChunkInputs = kInfo.chunk_inputs(), kSpanInputs = kChunkInputs / 2;
  static constexpr int kTileStrips = std::min(kTile.channels(), kTileChannels) / kStripChannels;
  static constexpr int kChunkPitch = kTileStrips * kStripBytes;
  static constexpr int kTilePitch = kTile.inputs() / kChunkInputs * kChunkPitch;
  static constexpr int kStripEntries =
      Config::kPanels > 1 ? Config::kPanelEntries : kTile.warps_n * kStripChannels;
  static constexpr int kSmallestShift = std::countr_zero(unsigned(kInfo.group_inputs));

 public:
  QOPS_DEVICE WeightReader(const Gemm& g, Seat<kTile> seat) : g_(g) {
    const int first_input = seat.warp_k * kTile.step;
    words_offset_ =
        ptx::keep(strip_offset(seat.warp_n) + first_input / kChunkInputs * kChunkPitch + seat.lane * 16);
    first_entry_ = ptx::keep((first_input >> group_shift()) * Config::kPanelChannels + seat.channel(0));
  }

  // Takes the warp's step of a stage that has arrived.
  QOPS_DEVICE void open(const char* stage) {
    stage_ = stage;
    fetch(0);
  }

  // The A fragments of the warp's strips that start at input k of its step. Take them in order.
  QOPS_DEVICE void decode(uint32_t (&a)[kTile.strips][4], int k) {
    const int span = k % kChunkInputs / kSpanInputs, first = k % kSpanInputs / kInfo.fragment_inputs() * 2;
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      const uint32_t rows[2] = {span == 0 ? words_[s].x : words_[s].z, span == 0 ? words_[s].y : words_[s].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) a[s][i] = bits_of(groups_[s].decode(rows[i % 2], first + i / 2, i % 2));
    }
    if (k + kInfo.fragment_inputs() < kTile.step) fetch(k + kInfo.fragment_inputs());
  }

  // The decoder of the next fragment.
  QOPS_DEVICE const auto& group(int s) const { return groups_[s]; }

 private:
  // Loads whatever starts at input k.
  QOPS_DEVICE void fetch(int k) {
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      if (k % kChunkInputs == 0) {
        const int offset = strip_offset(s * kTile.warps_n) + k / kChunkInputs * kChunkPitch;
        words_[s] = ptx::load_shared(stage_ + Config::kStage.codes + words_offset_ + offset);
      }
      if (k % kInfo.group_inputs == 0) {
        const int entry = first_entry_ + (k >> group_shift()) * Config::kPanelChannels + s * kStripEntries;
        groups_[s] = {{stage_ + Config::kStage.scales, g_.scales.type, entry},
                      {stage_ + Config::kStage.zeros, g_.zeros.type, entry}};
      }
    }
  }

  // Byte scales come only in groups of the format's own size, which makes their addresses constants.
  QOPS_DEVICE int group_shift() const { return kInfo.scale_bytes == 1 ? kSmallestShift : g_.group_shift; }

  // Additive in multiples of warps_n, since that divides or is a multiple of the strips in a tile.
  QOPS_DEVICE static int strip_offset(unsigned strip) {
    return strip / kTileStrips * kTilePitch + strip % kTileStrips * kStripBytes;
  }

  const Gemm& g_;
  int words_offset_, first_entry_;
  const char* stage_;
  typename Config::Decoder groups_[kTile.strips];
  uint4 words_[kTile.strips];
};

template <class Config>
QOPS_DEVICE const char* codes_at(const Gemm& g, int tile, int k) {
  return g.codes + (int64_t{tile} * g.k + k) * (kTileChannels * Config::kInfo.bits / 8);
}

// Pulls the start of a panel's weights into L2, which keeps DRAM busy while the previous kernel drains.
// Every computing thread calls it.
template <class Config>
QOPS_DEVICE void prefetch_weights(const Gemm& g, const Plan& plan, int channel, InputRange range) {
  constexpr Tile kTile = Config::kTile;
  const int end = min(min(range.begin + plan.prefetch, range.end), g.k);
  if (end == range.begin) return;
  const int first = channel / kTileChannels,
            tiles = min(ceil_div(Config::kPanelChannels, kTileChannels), g.tiles() - first);
  const int bytes = (end - range.begin) * kTileChannels * Config::kInfo.bits / 8;
#pragma unroll 1
  for (int at = threadIdx.x * 128; at < bytes; at += kTile.warps() * 32 * 128) {
#pragma unroll 1
    for (int t = 0; t < tiles; ++t) ptx::prefetch_line(codes_at<Config>(g, first + t, range.begin) + at);
  }
  // A thread for each 32 channels of each group.
  constexpr int kPieces = Config::kPanelChannels / 32;
  const int group = (range.begin >> g.group_shift) + threadIdx.x / kPieces;
  const int column = channel + threadIdx.x % kPieces * 32;
  if (group > (end - 1) >> g.group_shift || group >= g.groups || column >= g.n) return;
  for (const Table& t : {g.scales, g.zeros}) {
    if (t.data) ptx::prefetch_line(t.data + (int64_t{group} * g.padded_n() + column) * size_of(t.type));
  }
}

}  // namespace qops
