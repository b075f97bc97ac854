// Adds up the partial sums of warps that shared the k of one tile, within a CTA or across a cluster.
//
// All of those warps hold the same fragment layout, so nothing is transposed. Quads are dealt out to the
// CTAs in turn. Each lane posts its sums to the owner's inbox, and there the lane in the same seat adds them
// in the order of k. There are no atomics, and the bits do not depend on who arrives first.
//
//   inbox[quad / split][source: rank, warp_k][strip][lane]
#pragma once

#include "epilogue.cuh"

namespace qops {

// The exchange of a CTA that has no peers.
struct Alone {
  static constexpr int rank = 0, split = 1;
  QOPS_DEVICE void send(int, float4*, float4) const {}
  QOPS_DEVICE void receive(int) const {}
};

// Every computing warp calls this, once nothing else uses `inbox` in any CTA of the exchange.
template <class T, Tile kTile, class Exchange>
QOPS_DEVICE void reduce_and_store(const Sums<kTile>& sums, char* inbox, Seat<kTile> seat,
                                  const Exchange& exchange, const Epilogue<T, kTile>& epilogue) {
  constexpr int kStripPitch = kTile.warps_n * 32, kSourcePitch = kTile.strips * kStripPitch;
  const int rank = exchange.rank, split = exchange.split;
  const int slot_pitch = split * kTile.warps_k * kSourcePitch;
  float4* const seat_in_inbox = reinterpret_cast<float4*>(inbox) + seat.warp_n * 32 + seat.lane;

  float4* place = seat_in_inbox + (rank * kTile.warps_k + seat.warp_k) * kSourcePitch;
  int owner = 0, owned = 0;
#pragma unroll
  for (int quad = 0; quad < kTile.quads(); ++quad) {
    if (quad >= epilogue.quads()) break;
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      if (owner == rank) {
        place[s * kStripPitch] = sums[s][quad];
      } else {
        exchange.send(owner, place + s * kStripPitch, sums[s][quad]);
      }
    }
    owned += owner == rank;
    if (++owner == split) owner = 0, place += slot_pitch;
  }
  ptx::sync_threads<kTile.warps() * 32>();
  exchange.receive(owned * (split - 1) * kTile.warps_k * kSourcePitch * sizeof(float4));

  for (int slot = seat.warp_k; slot < owned; slot += kTile.warps_k) {
    float4 total[kTile.strips] = {};
#pragma unroll 4
    for (int source = 0; source < split * kTile.warps_k; ++source) {
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) {
        const float4 v = seat_in_inbox[slot * slot_pitch + source * kSourcePitch + s * kStripPitch];
        total[s] = {total[s].x + v.x, total[s].y + v.y, total[s].z + v.z, total[s].w + v.w};
      }
    }
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) epilogue.store(s, slot * split + rank, total[s]);
  }
}

}  // namespace qops
