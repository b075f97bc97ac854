// From a pipeline stage to A fragments, for weights in Marlin's layout, which qops/formats/marlin.py defines.
//
// Marlin stores the same fragments as we do. But in a slab, a lane's words for all four strips lie side by
// side, and the two rows of a fragment are 8 channels apart:
//
//   slab[quad: 8][t: 4][strip: 4]     channels 16 strip + quad, and 8 more
//
// A warp that took one strip would use every fourth bank. Which channels a lane multiplies is free, though,
// as long as its quad agrees. So the four warps of a tile take diagonals: lane 16 b + 4 i + t of warp w reads
//
//   slab[2 i + b][t][w ^ i]
//
// and a load covers all the banks. Lanes l and l + 16 then have neighbouring channels. Once they have traded
// a row, lane l holds just what it would hold in warp w ^ i with our own layout, and the epilogue goes on
// from there.
#pragma once

#include <bit>

#include "gemm/layouts/addresses.h"
#include "gemm/layouts/seat.cuh"

namespace qops {

template <class Config>
class MarlinReader {
  static constexpr Tile kTile = Config::kTile;
  static constexpr FormatInfo kInfo = Config::kInfo;
  static constexpr int kBits = kInfo.bits, kSlabBytes = slab_bytes(kInfo);
  static constexpr int kChunkInputs = kInfo.chunk_inputs();  // that four words cover
  static constexpr int kTilePitch = kTile.inputs() / kMarlinSlabInputs * kSlabBytes;
  static constexpr int kPanelChannels = Config::kPanelChannels;
  static constexpr int kSmallestShift = std::countr_zero(unsigned(kInfo.group_inputs));
  static_assert(kTile.warps_n % 4 == 0);

 public:
  QOPS_DEVICE MarlinReader(const Gemm& g, Seat<kTile> seat) : g_(g) {
    // Or the compiler would hoist all that follows out of the loop over tiles, and spill it.
    seat.lane = unsigned(ptx::keep(seat.lane)) % 32;
    const int tile = seat.warp_n / 4, strip = twin(seat).warp_n % 4;
    const int quad = seat.lane / 4 % 4 * 2 + seat.lane / 16, first_input = seat.warp_k * kTile.step;
    words_offset_ = ptx::keep(tile * kTilePitch + first_input / kMarlinSlabInputs * kSlabBytes +
                              ((quad * 4 + seat.lane % 4) * 4 + strip) * kBits);

    // A table holds each tile as [quad][strip][row]. A lane loads the run of four entries that has its two.
    const int row = (first_input >> group_shift()) * kPanelChannels;
    const int octet = tile * kTileChannels + quad * 8, run = strip / 2 * 4;
    if constexpr (kInfo.scale_bytes == 1) {
      scales_offset_ = ptx::keep(row + octet * rows_at_once() + run);
      scales_selector_ = ptx::keep(0x20 + strip % 2 * 0x11);
    } else if (kInfo.x_bytes == 2 && g.groups == 1) {
      const int entry = marlin_row_entry(tile * kTileChannels + strip * kStripChannels + quad);
      scales_offset_ = ptx::keep(entry / 4 * 8);
      scales_selector_ = ptx::keep(0x5410 + entry % 2 * 0x2222);
    } else {
      scales_offset_ = ptx::keep((row + octet + run) * 2);
      scales_selector_ = ptx::keep(0x3210 + strip % 2 * 0x4444);
    }
    // A word of zero points has row 0 in its low half, and row 1 in its high half.
    zeros_offset_ = ptx::keep((row + octet + run) * kBits / 32 * 4);
    zeros_shift_ = ptx::keep(strip * kBits % 16);
  }

  QOPS_DEVICE void open(const char* stage) {
    stage_ = stage;
    fetch(0);
  }

  QOPS_DEVICE bool declines() const { return false; }

  QOPS_DEVICE void decode(uint32_t (&a)[kTile.strips][4], int k) {
    const int slab = k % kChunkInputs / kMarlinSlabInputs;
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2, half = i / 2;
        if constexpr (kInfo.x_bytes == 1) {
          a[s][i] = groups_[s].decode(words_[s][slab + half], row, row);
        } else if constexpr (kBits == 4) {
          a[s][i] = bits_of(groups_[s].decode(words_[s][slab], 2 * row + half, row));
        } else {
          a[s][i] = bits_of(groups_[s].decode(words_[s][2 * slab + row], half, row));
        }
      }
    }
    if (k + kInfo.fragment_inputs() < kTile.step) fetch(k + kInfo.fragment_inputs());
  }

  QOPS_DEVICE static void sort(typename Config::Sums& sums) {
    const bool upper = threadIdx.x & 16;
    auto trade = [&](auto& first, auto& second) {
      const auto received = __shfl_xor_sync(~0u, upper ? first : second, 16);
      first = upper ? received : first;
      second = upper ? second : received;
    };
#pragma unroll
    for (auto& strip : sums) {
#pragma unroll
      for (auto& quad : strip) trade(quad.x, quad.z), trade(quad.y, quad.w);
    }
  }

  QOPS_DEVICE static Seat<kTile> twin(Seat<kTile> seat) {
    seat.warp_n ^= seat.lane / 4 % 4;
    return seat;
  }

 private:
  // Loads whatever starts at input k.
  QOPS_DEVICE void fetch(int k) {
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      if (k % kChunkInputs == 0) {
        const char* const first = stage_ + Config::kStage.codes + words_offset_ +
                                  s * kTile.warps_n / 4 * kTilePitch + k / kMarlinSlabInputs * kSlabBytes;
#pragma unroll
        for (int i = 0; i < 4; i += kBits / 4)
          ptx::load_shared_words<kBits / 4>(words_[s] + i, first + i / (kBits / 4) * kSlabBytes);
      }
      if (k % kInfo.group_inputs == 0) {
        // The decoder finds each pair of entries in a register, as a table of its own.
        const uint32_t scales = scales_at(s, k >> group_shift()), zeros = zeros_at(s, k >> group_shift());
        groups_[s] = {{reinterpret_cast<const char*>(&scales), g_.scales.type, 0},
                      {reinterpret_cast<const char*>(&zeros), g_.zeros.type, 0}};
      }
    }
  }

  QOPS_DEVICE uint32_t scales_at(int s, int group) const {
    const char* const first = stage_ + Config::kStage.scales + scales_offset_;
    if constexpr (kInfo.scale_bytes == 1) {
      const int second_row = rows_at_once() == 2 ? 8 : kPanelChannels;
      const int offset = group / 2 * 2 * kPanelChannels + group % 2 * second_row;
      const uint32_t run =
          *reinterpret_cast<const uint32_t*>(first + offset + strip_offset(s, 8, rows_at_once()));
      return ptx::permute_bytes(run, 0, scales_selector_);
    } else {
      const uint2 run =
          *reinterpret_cast<const uint2*>(first + group * kPanelChannels * 2 + strip_offset(s, 16));
      return ptx::permute_bytes(run.x, run.y, scales_selector_);
    }
  }

  QOPS_DEVICE uint32_t zeros_at(int s, int group) const {
    const int offset = zeros_offset_ + group * (kPanelChannels * kBits / 8) + strip_offset(s, kBits);
    const uint32_t word = *reinterpret_cast<const uint32_t*>(stage_ + Config::kStage.zeros + offset);
    return ptx::permute_bytes(word >> zeros_shift_ & twice((1 << kBits) - 1), 0, 0x20);
  }

  // In a table with entries of that many bits. Panels have room for a byte or more an entry.
  QOPS_DEVICE static int strip_offset(int s, int bits, int rows = 1) {
    return s * (Config::kPanels > 1 ? Config::kPanelEntries * ceil_div(bits, 8)
                                    : kTile.warps_n * kStripChannels * bits / 8 * rows);
  }

  // vLLM 0.11 interleaves two rows of byte scales, in runs of 8. The loops move them as one row of 16 bits.
  QOPS_DEVICE int rows_at_once() const { return kBits == 4 && g_.scales.type != Element::kByte ? 2 : 1; }

  QOPS_DEVICE int group_shift() const { return kInfo.scale_bytes == 1 ? kSmallestShift : g_.group_shift; }

  const Gemm& g_;
  int words_offset_, scales_offset_, scales_selector_, zeros_offset_, zeros_shift_;
  const char* stage_;
  typename Config::Decoder groups_[kTile.strips];
  uint32_t words_[kTile.strips][4];
};

}  // namespace qops
