// Reading the routing, and sorting a little of it within a warp.
#pragma once

#include "ptx/ptx.cuh"

namespace qops {

// -1 for an id that names none. It has no branch, so that several loads can be in flight. They pass by L1,
// which before a kernel's wait may be older than the ids.
QOPS_DEVICE int expert_of(const Routing& r, int pair) {
  const int* const id = r.ids + pair * r.id_words;
  const int low = __ldcg(id), high = __ldcg(id + r.id_words - 1) * (r.id_words - 1);
  return unsigned(low) < unsigned(r.experts) && high == 0 ? low : -1;
}

// Does the work of sort.cu with a lane for each pair, and returns that pair's row. Every tile gets
// kShortTile rows.
QOPS_DEVICE int sort_in_warp(const Routing& r, ShortList& list) {
  const int pair = threadIdx.x % 32, expert = pair < r.pairs ? expert_of(r, pair) : -1;
  const unsigned alike = __match_any_sync(~0u, expert), so_far = ~0u >> (31 - pair);
  const unsigned place = __popc(alike & so_far) - 1;
  const bool opens = expert >= 0 && place % kShortTile == 0;
  const unsigned openers = __ballot_sync(~0u, opens);
  list.tiles[pair].count = __popc(openers);
  if (expert < 0) return -1;

  const int index = __popc(openers << __clz(openers & alike & so_far)) - 1;
  const int row = index * kShortTile + place % kShortTile;
  list.sources[row] = unsigned(pair) / r.slots;
  if (TokenTile& tile = list.tiles[index]; opens)
    tile.expert = expert, tile.row = row, tile.tokens = min(__popc(alike) - place, kShortTile);
  return row;
}

}  // namespace qops
