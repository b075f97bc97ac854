// The choice of tile, split and pipeline depth for a call. Plain C++: it needs no GPU.
#pragma once

#include <optional>

#include "gemm/plan/divisor.h"
#include "gemm/plan/tile_lists.h"

namespace qops {

constexpr int kMaxTiles = 1 << 30;
constexpr int kMaxSplitTokens = 65535;  // the height of a grid

struct Gpu {
  // How many clusters of each size run at once, at one CTA to an SM. A cluster lies within one GPC, so this
  // is less than the SMs over the size.
  int clusters[kMaxSplit + 1];
  int sm_shared_bytes, cta_shared_bytes;  // of an SM, and the most that one CTA may ask for

  int sms() const { return clusters[1]; }
  bool operator==(const Gpu&) const = default;
};

// All that the choice depends on.
struct Workload {
  Loop loop;
  Format format;
  int m, n[kMaxParts], k;  // n is 0 for a part that is absent
  int gated;
  int plain_output;  // Gemm::has_plain_output
  Gpu gpu;
  int follows_pass = false;     // a kernel that gathers or quantizes x comes first
  int batch_invariant = false;  // k must be summed in an order that does not depend on m
  int done[kMaxParts] = {};     // channels that an earlier launch computes
  int experts = 0;              // among which the m rows are shared out, in a way that the host never learns

  bool operator==(const Workload&) const = default;
};

// Overrides of the first launch for sweeps and tests, with the meanings of Plan, but `prefetch` in KB for
// each SM. -1 leaves the choice to the cost model, and so does a tile that the format lacks.
struct Tuning {
  int tile = -1, split = -1, stages = -1, prefetch = -1, pair = -1;
  int channel_tiles = -1;  // at most; a tail takes the rest. 0 sets no limit
  int mail = -1;

  bool operator==(const Tuning&) const = default;
};

struct Plan {
  int tile;   // index into the loop's list of tiles
  int split;  // CTAs that share the k of one tile of y
  int pair;   // 2 if neighbours along n share their loads of x, else 1
  int mail;   // 1 if sums go through L2: those of a split, or without one, those of stream-K

  int stages;    // of the pipeline
  int prefetch;  // inputs whose weights a CTA pulls into L2 while the previous kernel is still running
  int token_tiles, channel_tiles;  // for experts, the most token tiles that any routing can need
  int part_starts[kMaxParts];      // the channel tile with which each part starts
  int part_done[kMaxParts];        // and that tile's first channel
  bool gated;                      // a tile takes one panel from each of two parts
  int tokens;                      // in each tile: m is shared out evenly, and may leave them part empty
  int clusters;                    // groups of `split` CTAs; fewer than the tiles if they are persistent
  int cuts[kMaxSplit + 1];         // where each CTA of such a group starts in k: always at a whole stage
  // Stream-K. The steps along k of all but the first `whole_tiles` make one row, and each pair or lone CTA
  // takes a `share` of it. That is 0 where all tiles are whole.
  int whole_tiles, streamed_steps, share;
  int mailbox_bytes;        // for each CTA
  bool reduces;             // sums leave through reduce.cuh, and not straight from their registers
  int columns, quads_each;  // that each CTA of a split then owns, and that each of its warps finishes
  // Shared memory, in bytes. The ring of stages starts at 0, and an inbox that does too reuses it. Results
  // that are not reduced are staged in the same place.
  int inbox, short_list, barriers, shared_bytes;
  struct {
    IntegerDivisor columns, channel_tiles, last_band, clusters, steps, share;
  } by;  // `last_band` counts the token tiles of the last one, and `steps` the stages of a whole tile

  constexpr int cluster_split() const { return mail ? 1 : split; }
};

// Tiles run in waves, and a last wave that is part empty takes as long as a full one. So the Hopper loop may
// stop after its full waves, and leave the other channels to a second launch with smaller pieces of work.
// That costs a launch where stream-K costs partial sums, and keeps each sum in one CTA.
struct Schedule {
  Plan head;
  std::optional<Plan> tail;
};

// Empty if `tuning` asks for what cannot run.
std::optional<Schedule> make_schedule(const Workload& work, const Tuning& tuning);

// The two GEMMs of a block of experts. They have the same tile, since one list of token tiles serves both.
std::optional<std::array<Plan, 2>> plan_experts(const std::array<Workload, 2>& works, const Tuning& tuning);

}  // namespace qops
