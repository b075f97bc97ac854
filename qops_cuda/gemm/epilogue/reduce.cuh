// Adds up the partial sums of warps that shared the k of one tile, within a CTA or across several.
//
// Awkward outputs pass through here even when there is nothing to add, to get a loop that is not unrolled.
//
// All of those warps hold the same fragment layout, so nothing is transposed. Each CTA owns a run of the
// columns of warps. A lane posts all of its sums to the inbox of one owner, whose warps share out the quads
// and add them in the order of k. There are no atomics, and the bits do not depend on who arrives first.
//
//   inbox[source: rank][column][source: warp_k][strip][quad][lane]
//
// Few warps run this, and only once, so each instruction shows in the kernel's time. Hence a layout in which
// a lane needs just one address.
#pragma once

#include "gemm/epilogue/epilogue.cuh"

namespace qops {

// The exchange of a CTA that has no peers.
template <Tile kTile>
struct Alone {
  static constexpr int rank = 0, split = 1, columns = kTile.warps_n,
                       quads_each = ceil_div(kTile.quads(), kTile.warps_k);
  static constexpr unsigned by_columns = columns;
  QOPS_DEVICE void send(int, void*, auto) const {}
  QOPS_DEVICE void ask(int, int) const {}
  QOPS_DEVICE void wait(int) const {}
};

// Every computing warp calls this, once nothing else uses `inbox` in any CTA of the exchange.
// `make_epilogue(region, seat)` is called while the sums travel.
template <class Config, class Quad, int kStrips, int kQuads, class Exchange>
QOPS_DEVICE void reduce_and_store(const Quad (&sums)[kStrips][kQuads], Region<Config> region, char* inbox,
                                  Seat<Config::kTile> seat, const Exchange& exchange, auto make_epilogue) {
  constexpr Tile kTile = Config::kTile;
  constexpr int kStripPitch = kQuads * 32, kWarpPitch = kStrips * kStripPitch;
  constexpr int kColumnPitch = kTile.warps_k * kWarpPitch;
  const int rank = exchange.rank, columns = exchange.columns, rank_pitch = columns * kColumnPitch;

  const Seat<kTile> twin = WeightReader<Config>::twin(seat);
  const int owner = twin.warp_n / exchange.by_columns;
  Quad* const place = reinterpret_cast<Quad*>(inbox) + (rank - owner) * rank_pitch +
                      twin.warp_n * kColumnPitch + seat.warp_k * kWarpPitch + twin.lane;
  auto post = [&](auto write) {
#pragma unroll
    for (int i = 0; i < kStrips * kQuads; ++i) write(i * 32, sums[i / kQuads][i % kQuads]);
  };
  if (owner == rank) {
    post([&](int offset, Quad sum) { place[offset] = sum; });
  } else {
    exchange.send(owner, place, post);
  }
  ptx::sync_threads<kTile.warps() * 32>();
  const int owned = min(kTile.warps_n - rank * columns, columns), bytes = owned * kColumnPitch * sizeof(Quad);
  exchange.ask(bytes, rank_pitch * sizeof(Quad));

  // From here on, a warp finishes a run of the quads in one column.
  const int warp = seat.warp_k * kTile.warps_n + seat.warp_n, run = warp / exchange.by_columns;
  const int column = warp - run * columns, first = run * exchange.quads_each;
  seat.warp_n = rank * columns + column;
  region.token += first * 8;
  region.token_end = min(region.token_end, region.token + exchange.quads_each * 8);
  if (column >= owned || region.tokens() <= 0) return;
  const Epilogue<Config> epilogue = make_epilogue(region, seat);

  const Quad* const own = reinterpret_cast<Quad*>(inbox) + column * kColumnPitch + seat.lane;
  auto add_up = [&]<int kAtOnce>(Quad(&totals)[kAtOnce][kStrips], int quad) {
    const Quad* places[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) places[i] = own + min(first + quad + i, kQuads - 1) * 32;
    auto add = [&](int source, bool is_first) {
#pragma unroll
      for (int j = 0; j < kTile.warps_k * kAtOnce * kStrips; ++j) {
        const int warp_k = j / (kAtOnce * kStrips), i = j / kStrips % kAtOnce, s = j % kStrips;
        const Quad v = places[i][source * rank_pitch + warp_k * kWarpPitch + s * kStripPitch];
        totals[i][s] = is_first && warp_k == 0 ? v : plus(totals[i][s], v);
      }
    };
    add(0, true);
#pragma unroll 1
    for (int source = 1; source < exchange.split; ++source) add(source, false);
  };

  if (!epilogue.is_plain()) {
    exchange.wait(bytes);
#pragma unroll 1
    for (int quad = 0; quad * 8 < region.tokens(); ++quad) {
      Quad totals[1][kStrips];
      add_up(totals, quad);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) epilogue.store(s, quad, totals[0][s]);
    }
    return;
  }

  // The inbox is far away, so a warp keeps several of its quads on their way at once.
  constexpr int kAtOnce = std::min(4 / kStrips, ceil_div(kQuads, 2 * kTile.warps_k));
#pragma unroll 1
  for (int quad = 0; quad * 8 < region.tokens(); quad += kAtOnce) {
    float2 scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) scales[i] = epilogue.token_scales(quad + i);
    const auto store = epilogue.word_storer(quad);
    exchange.wait(bytes);
    Quad totals[kAtOnce][kStrips];
    add_up(totals, quad);
    auto finish = [&](bool with_gate) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) epilogue.for_each_word(i, totals[i], scales[i], with_gate, store);
    };
    epilogue.is_gated() ? finish(true) : finish(false);
  }
}

}  // namespace qops
