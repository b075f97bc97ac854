// The weights as both main loops see them, whatever their layout.
#pragma once

#include "gemm/layouts/addresses.h"
#include "gemm/layouts/marlin.cuh"
#include "gemm/layouts/packed.cuh"

namespace qops {

// A warp's way from a pipeline stage to A fragments:
//
//   open(stage)     takes the warp's step of a stage that has arrived
//   decode(a, k)    the fragments of the warp's strips that start at input k of that step, taken in order
//   sort(sums)      after the last step, makes each lane's two channels neighbours
//   twin(seat)      the seat whose channels the lane then holds. It has the lane's own in turn
template <class Config>
using WeightReader =
    std::conditional_t<Config::kInfo.is_marlin(), MarlinReader<Config>, PackedReader<Config>>;

template <class Config>
QOPS_DEVICE const char* codes_at(const Gemm& g, int expert, int tile, int k) {
  return g.codes + code_offset(Config::kInfo, g, expert * g.tiles() + tile, k);
}

// Pulls the start of a panel's weights into L2, which keeps DRAM busy while the previous kernel drains.
// Every computing thread calls it.
template <class Config>
QOPS_DEVICE void prefetch_weights(const Gemm& g, const Plan& plan, Place place, InputRange range) {
  constexpr Tile kTile = Config::kTile;
  const int channel = place.channel;
  const int end = min(min(range.begin + plan.prefetch, range.end), g.k);
  if (end == range.begin) return;
  const int first = channel / kTileChannels,
            tiles = min(ceil_div(Config::kPanelChannels, kTileChannels), g.tiles() - first);
  const int bytes = (end - range.begin) * kTileChannels * Config::kInfo.bits / 8;
#pragma unroll 1
  for (int at = threadIdx.x * 128; at < bytes; at += kTile.warps() * 32 * 128) {
#pragma unroll 1
    for (int t = 0; t < tiles; ++t)
      ptx::prefetch_line(codes_at<Config>(g, place.expert, first + t, range.begin) +
                         along_tile(Config::kInfo, g, at));
  }
  // A thread for each 32 channels of each group.
  constexpr int kPieces = Config::kPanelChannels / 32;
  const int group = (range.begin >> g.group_shift) + threadIdx.x / kPieces;
  const int column = channel + threadIdx.x % kPieces * 32;
  if (group > (end - 1) >> g.group_shift || group >= g.groups || column >= g.n) return;
  const int64_t row = int64_t{place.expert} * g.groups + group;
  for (const Table& t : {g.scales, g.zeros}) {
    const int shift = entry_shift(Config::kInfo, t);
    if (t.data) ptx::prefetch_line(t.data + ((row * g.padded_n() + column) >> shift) * size_of(t.type));
  }
}

}  // namespace qops
