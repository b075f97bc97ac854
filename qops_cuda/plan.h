// The choice of tile, split and pipeline depth for a call. Plain C++: it needs no GPU.
#pragma once

#include <optional>
#include <span>

#include "tiles.h"

namespace qops {

// What the choice depends on.
struct Workload {
  Loop loop;
  Format format;
  int m, n, k;
  int sms;
};

// Overrides for sweeps and tests. -1 leaves the choice to the cost model.
struct Tuning {
  int tile = -1, split = -1, stages = -1, prefetch = -1, flags = 0;
};

struct Plan {
  int tile;      // index into the loop's list of tiles
  int split;     // CTAs that share the k of one output tile
  int stages;    // of the pipeline
  int prefetch;  // stages of weights to pull into L2 while the previous kernel is still running
  int flags;
  int token_tiles, channel_tiles;
  int clusters;             // groups of `split` CTAs; fewer than the tiles if they are persistent
  int cuts[kMaxSplit + 1];  // where each CTA of a cluster starts in k: always at a whole stage
  // Shared memory, in bytes. The ring of stages starts at 0; an inbox that does too reuses it.
  int inbox, barriers, shared_bytes;
};

inline std::span<const Tile> tiles_of(Loop loop) {
  return loop == Loop::kWgmma ? std::span<const Tile>(kWgmmaTiles) : std::span<const Tile>(kMmaTiles);
}

// Empty if `tuning` asks for what cannot run.
std::optional<Plan> make_plan(const Workload& work, const Tuning& tuning);

}  // namespace qops
