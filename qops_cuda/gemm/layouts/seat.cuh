// A warp's place in its tile.
#pragma once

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

}  // namespace qops
