// From a pipeline stage to A fragments, for our own layout.
#pragma once

#include <bit>

#include "gemm/layouts/seat.cuh"

namespace qops {

template <class Config>
class PackedReader {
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
  QOPS_DEVICE PackedReader(const Gemm& g, Seat<kTile> seat) : g_(g) {
    const int first_input = seat.warp_k * kTile.step;
    words_offset_ =
        ptx::keep(strip_offset(seat.warp_n) + first_input / kChunkInputs * kChunkPitch + seat.lane * 16);
    const int row = (first_input >> group_shift()) * Config::kPanelChannels;
    first_entry_ = ptx::keep(row + seat.channel(0));
    // The warps of a wgmma must agree, so each of them watches all of their scales.
    if constexpr (Config::kMayDecline)
      watched_entry_ =
          kTile.batch ? ptx::keep(row + seat.warp_n / 4 * kTileChannels + seat.lane * 2) : first_entry_;
  }

  QOPS_DEVICE void open(const char* stage) {
    stage_ = stage;
    fetch(0);
    if constexpr (Config::kMayDecline) declines_ = has_unusual_scales();
  }

  QOPS_DEVICE void decode(uint32_t (&a)[kTile.strips][4], int k) {
    const int span = k % kChunkInputs / kSpanInputs, first = k % kSpanInputs / kInfo.fragment_inputs() * 2;
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      const uint32_t rows[2] = {span == 0 ? words_[s].x : words_[s].z, span == 0 ? words_[s].y : words_[s].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kInfo.fragment_inputs() > kSpanInputs) {
          a[s][i] = groups_[s].decode(rows[i % 2], i % 2 == 0 ? words_[s].z : words_[s].w, i / 2, i % 2);
        } else {
          a[s][i] = bits_of(groups_[s].decode(rows[i % 2], first + i / 2, i % 2));
        }
      }
    }
    if (k + kInfo.fragment_inputs() < kTile.step) fetch(k + kInfo.fragment_inputs());
  }

  QOPS_DEVICE bool declines() const { return declines_; }

  // The decoder of the next fragment.
  QOPS_DEVICE const auto& group(int s) const { return groups_[s]; }

  // A lane's sums are those of its own seat, and in order already.
  QOPS_DEVICE static void sort(auto&) {}
  QOPS_DEVICE static Seat<kTile> twin(Seat<kTile> seat) { return seat; }

 private:
  QOPS_DEVICE bool has_unusual_scales() const {
    bool is_unusual = false;
#pragma unroll
    for (int k = 0; k < kTile.step; k += kInfo.group_inputs) {
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s)
        is_unusual |= Config::Decoder::is_unusual(scales_at(entry_at(watched_entry_, k, s)));
    }
    return __any_sync(~0u, is_unusual);
  }

  // Loads whatever starts at input k.
  QOPS_DEVICE void fetch(int k) {
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      if (k % kChunkInputs == 0) {
        const int offset = strip_offset(s * kTile.warps_n) + k / kChunkInputs * kChunkPitch;
        words_[s] = ptx::load_shared(stage_ + Config::kStage.codes + words_offset_ + offset);
      }
      if (k % kInfo.group_inputs == 0) {
        const int entry = entry_at(first_entry_, k, s);
        groups_[s] = {scales_at(entry), {stage_ + Config::kStage.zeros, g_.zeros.type, entry}};
      }
    }
  }

  QOPS_DEVICE int entry_at(int first, int k, int s) const {
    return first + (k >> group_shift()) * Config::kPanelChannels + s * kStripEntries;
  }

  QOPS_DEVICE Entries scales_at(int entry) const {
    return {stage_ + Config::kStage.scales, g_.scales.type, entry};
  }

  // Byte scales come only in groups of the format's own size, which makes their addresses constants.
  QOPS_DEVICE int group_shift() const { return kInfo.scale_bytes == 1 ? kSmallestShift : g_.group_shift; }

  // Additive in multiples of warps_n, since that divides or is a multiple of the strips in a tile.
  QOPS_DEVICE static int strip_offset(unsigned strip) {
    return strip / kTileStrips * kTilePitch + strip % kTileStrips * kStripBytes;
  }

  const Gemm& g_;
  int words_offset_, first_entry_, watched_entry_;
  const char* stage_;
  bool declines_ = false;
  typename Config::Decoder groups_[kTile.strips];
  uint4 words_[kTile.strips];
};

}  // namespace qops
