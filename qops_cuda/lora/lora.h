// One call of qops::lora, as the fused kernel sees it. qops/ops/lora.py states the contract.
#pragma once

#include "runtime/launch.h"

namespace qops::lora {

constexpr int kMaxOutputs = 4;  // of one launch
constexpr int kMaxRank = 256;
constexpr int kVector = 8;  // elements in 16 bytes, of which all widths, strides and addresses are multiples

// Rows of 16-bit elements. Strides count elements.
struct Matrix {
  uint16_t* data;
  int stride;

  constexpr uint16_t* row(int i) const { return data + int64_t{i} * stride; }
};

struct Stack {
  Matrix first;
  int64_t stride;

  constexpr Matrix operator[](int slot) const { return {first.data + slot * stride, first.stride}; }
};

struct Output {
  Matrix y;
  Stack a, b;
  const int* ranks;     // may be null
  const float* scales;  // may be null
  int n, max_rank;
};

struct Routing {
  const void* slots;         // with Addresses it may be null, and then a segment is its own slot
  const int *starts, *ends;  // null if the entries of `slots` share the rows evenly
  int entries, rows_per_entry;
  bool is_int64;
};

struct Problem {
  Matrix x;
  Element type;
  int m, k, slots, output_count;
  Routing routing;
  Output outputs[kMaxOutputs];
};

// Punica's way to name the factors of a single output, in place of stacks: an address for each slot, or 0 for
// no adapter. Without `a`, x is the rank vector. Without `b`, y is.
struct Addresses {
  const int64_t *a, *b;
  int64_t layer;
  bool a_turned, b_turned;  // [inputs, ranks] and [ranks, channels]
};

// How a kernel finds its factors. The commonest call at addresses has one of its own, which need not ask
// which factors there are or how they lie: it has both, and only B is turned.
enum class Source { kStacks, kAddresses, kSgmv };

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kWindow = kThreads;               // rows that a CTA routes, one for each thread
constexpr int kShortJob = 16, kLongJob = 64;    // the most rows in a job, for decode and for prefill
constexpr int kLowRanks = 16, kHighRanks = 64;  // in a stage; each job takes the one that suits its adapter
constexpr int kStages = 4;
constexpr int kMaxCluster = 8;
constexpr int kHopperSharedBytes = 227 * 1024, kPortableSharedBytes = 99 * 1024, kStaticSharedBytes = 4096;

// The inputs or channels in a stage.
constexpr int stage_width(int rows, int ranks) { return rows + ranks <= 32 ? 256 : 128; }
constexpr int stage_bytes(int rows, int ranks) { return (rows + ranks) * stage_width(rows, ranks) * 2; }

// More teams on one job would leave their CTAs less than a stage to expand.
constexpr int max_parts(int n, int cluster) { return ceil_div(n, cluster * 256); }

struct Plan {
  int rows;     // kShortJob or kLongJob
  int cluster;  // CTAs in a team
  int teams;    // for each output and window
  // Dynamic shared memory holds the ring, v and the inbox.
  int v_offset, v_stride, inbox_offset, shared_bytes;
};

// Overrides for tests and sweeps; 0 leaves a choice open.
struct Tuning {
  int rows, cluster, teams;
};

Plan make_plan(const Problem& p, int sms, bool hopper_features, const Tuning& forced);

// `addresses` is null for stacks.
void launch_fused(const Problem& p, const Addresses* addresses, const Plan& plan, bool on_hopper,
                  Queue queue);

}  // namespace qops::lora
