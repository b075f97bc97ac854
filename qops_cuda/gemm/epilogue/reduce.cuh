// Adds up the partial sums of warps that shared the k of one tile, within a CTA or across several.
//
// Awkward outputs pass through here even when there is nothing to add, to get a loop that is not unrolled.
//
// All of those warps hold the same fragment layout, so nothing is transposed. Quads are dealt out to the
// CTAs in turn. Each lane posts its sums to the owner's inbox, and there the lane in the twin seat adds them
// in the order of k. There are no atomics, and the bits do not depend on who arrives first.
//
//   inbox[quad / split][source: rank, warp_k][strip][lane]
#pragma once

#include "gemm/epilogue/epilogue.cuh"

namespace qops {

// The exchange of a CTA that has no peers.
struct Alone {
  static constexpr int rank = 0, split = 1;
  QOPS_DEVICE void send(int, void*, uint4) const {}
  QOPS_DEVICE void receive(int, int) const {}
};

// The seat whose results a lane finishes, in a layout with twins. Only an inbox lets it pick its own.
template <class Config>
QOPS_DEVICE Seat<Config::kTile> finishing_seat(Seat<Config::kTile> seat, const Plan& plan) {
  return Config::kTile.warps_k > 1 || plan.reduces ? seat : WeightReader<Config>::twin(seat);
}

// Every computing warp calls this, once nothing else uses `inbox` in any CTA of the exchange.
template <class Config, class Quad, int kStrips, int kQuads, class Exchange>
QOPS_DEVICE void reduce_and_store(const Quad (&sums)[kStrips][kQuads], char* inbox, Seat<Config::kTile> seat,
                                  const Exchange& exchange, const Epilogue<Config>& epilogue) {
  constexpr Tile kTile = Config::kTile;
  constexpr int kStripPitch = kTile.warps_n * 32, kSourcePitch = kTile.strips * kStripPitch;
  const int rank = exchange.rank, split = exchange.split;
  const int slot_pitch = split * kTile.warps_k * kSourcePitch;
  auto in_inbox = [&](auto s) { return reinterpret_cast<Quad*>(inbox) + s.warp_n * 32 + s.lane; };
  Quad *const seat_in_inbox = in_inbox(seat), *const twin_in_inbox =
                                                  in_inbox(WeightReader<Config>::twin(seat));

  Quad* place = seat_in_inbox + (rank * kTile.warps_k + seat.warp_k) * kSourcePitch;
  int owner = 0, owned = 0;
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    if (quad >= epilogue.quads()) break;
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      if (owner == rank) {
        place[s * kStripPitch] = sums[s][quad];
      } else {
        exchange.send(owner, place + s * kStripPitch, reinterpret_cast<const uint4&>(sums[s][quad]));
      }
    }
    owned += owner == rank;
    if (++owner == split) owner = 0, place += slot_pitch;
  }

  // The inbox is far away, so a warp keeps several of its quads on their way at once.
  constexpr int kAtOnce = std::min(4 / kTile.strips, ceil_div(kTile.quads(), 2));
  auto slot_at = [&](int first, int i) { return first + i * kTile.warps_k; };
  auto add_up = [&](auto& totals, int first) {
#pragma unroll 1
    for (int source = 0; source < split * kTile.warps_k; ++source) {
#pragma unroll
      for (int i = 0; i < sizeof(totals) / sizeof(Quad); ++i) {
        const int slot = min(slot_at(first, i / kTile.strips), owned - 1), s = i % kTile.strips;
        const Quad v = twin_in_inbox[slot * slot_pitch + source * kSourcePitch + s * kStripPitch];
        Quad& total = totals[i / kTile.strips][s];
        total = plus(total, v);
      }
    }
  };
  float2 scales[kAtOnce];
  auto load_scales = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) scales[i] = epilogue.token_scales(slot_at(first, i) * split + rank);
  };
  load_scales(seat.warp_k);
  ptx::sync_threads<kTile.warps() * 32>();
  exchange.receive(owned, kTile.warps_k * kSourcePitch * sizeof(Quad));

  if (epilogue.is_plain()) {
#pragma unroll 1
    for (int first = seat.warp_k; first < owned; first = slot_at(first, kAtOnce), load_scales(first)) {
      Quad totals[kAtOnce][kTile.strips] = {};
      add_up(totals, first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        epilogue.for_each_word(slot_at(first, i) * split + rank, totals[i], scales[i], epilogue.is_gated(),
                               [&](int s, int token, uint32_t word) { epilogue.store_word(s, token, word); });
      }
    }
  } else {
#pragma unroll 1
    for (int slot = seat.warp_k; slot < owned; slot += kTile.warps_k) {
      Quad totals[1][kTile.strips] = {};
      add_up(totals, slot);
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) epilogue.store(s, slot * split + rank, totals[0][s]);
    }
  }
}

}  // namespace qops
