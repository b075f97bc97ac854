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
//   declines()      whether that step has scales that only the general decoder serves
//   sort(sums)      after the last step, makes each lane's two channels neighbours
//   twin(seat)      the seat whose channels the lane then holds. It has the lane's own in turn
template <class Config>
using WeightReader =
    std::conditional_t<Config::kInfo.is_marlin(), MarlinReader<Config>, PackedReader<Config>>;

template <class Config>
QOPS_DEVICE const char* codes_at(const Gemm& g, int expert, int tile, int k) {
  return g.codes + code_offset(Config::kInfo, g, expert * g.tiles() + tile, k);
}

// Pulls the start of a CTA's weights into L2, which keeps DRAM busy while the previous kernel drains. Every
// computing thread calls it, and the warps share out the packed tiles.
template <class Config>
QOPS_DEVICE void prefetch_weights(const Gemm* parts, const Plan& plan, const Region<Config>& region,
                                  InputRange range, Seat<Config::kTile> seat) {
  constexpr Tile kTile = Config::kTile;
  constexpr unsigned kTiles = ceil_div(kTile.channels(), kTileChannels), kInPanel = kTiles / Config::kPanels;
  constexpr unsigned kThreads = kTile.warps() / kTiles * 32;
  const unsigned warp = seat.warp_k * kTile.warps_n + seat.warp_n, tile = warp % kTiles;
  const unsigned thread = warp / kTiles * 32 + seat.lane;
  const Place place = region.panel(tile / kInPanel);
  const Gemm& g = parts[place.part];
  const int channel = place.channel + tile % kInPanel * kTileChannels;
  const int end = min(min(range.begin + plan.prefetch, range.end), g.k);
  if (end == range.begin || channel >= g.n) return;

  const char* const codes = codes_at<Config>(g, place.expert, unsigned(channel) / kTileChannels, range.begin);
  const int bytes = (end - range.begin) * (kTileChannels * Config::kInfo.bits / 8);
#pragma unroll 1
  for (int at = thread * 128; at < bytes; at += kThreads * 128)
    ptx::prefetch_line(codes + along_tile(Config::kInfo, g, at));

  // A thread for each 32 channels of each group.
  constexpr unsigned kPieces = std::min(kTile.channels(), kTileChannels) / 32;
  const int group = (range.begin >> g.group_shift) + thread / kPieces,
            column = channel + thread % kPieces * 32;
  if (group > (end - 1) >> g.group_shift || group >= g.groups) return;
  const int64_t entry = (int64_t{place.expert} * g.groups + group) * g.padded_n() + column;
  auto prefetch = [&](Table t) {
    if (t.data) ptx::prefetch_line(t.data + (entry >> entry_shift(Config::kInfo, t)) * size_of(t.type));
  };
  if (Config::kInfo.scale_bytes) prefetch(g.scales);
  if (Config::kInfo.zero_bytes) prefetch(g.zeros);
}

}  // namespace qops
