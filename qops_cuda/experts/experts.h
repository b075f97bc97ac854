// A block of routed experts, as the binding hands it to the kernels.
//
// Each pair that names an expert gets a row in the scratch between the kernels, among that expert's others.
//
//   sort.cu       the rows and the list of token tiles, unless the GEMMs sort for themselves. It also copies
//   x
//                 to its rows, unless the first GEMM can gather them
//   GEMM          gate and up. The Hopper loop also applies the gate, where it can
//   activate.cu   only where it cannot
//   GEMM          down
//   combine.cu    rows to y, weighted and summed
#pragma once

#include "gemm/linear.h"

namespace qops {

constexpr int kMaxExperts = 4096;  // the sort counts them in shared memory

// The order in which a stack takes its inputs.
struct Columns {
  const int* order;  // [experts, columns]; null: as they come
  int inputs, columns;

  constexpr int padded() const { return round_up(columns, kBlockInputs); }
};

// kSigmoid is whatever a Gate describes.
enum class Activation { kSigmoid, kGelu, kRelu, kSquaredRelu };

struct Experts {
  Routing routing;
  Element type;  // of x, y and all between: 16 bits
  const void* x;
  int64_t x_stride;  // in elements
  void* y;           // [tokens, channels]
  int channels;
  Gemm gate_up, down;
  Columns gate_up_columns, down_columns;
  bool has_gate;  // or else `gate_up` has only as many channels as `down` has inputs
  Activation activation;
  ExpertGate gate;
};

// How an expert's rows are cut into token tiles. They start at a whole grain, and are shared out evenly.
struct Tiling {
  TokenTile* tiles;
  int room;           // in that list
  int tokens, grain;  // in a tile at most
  int* sources;       // as in Groups. If given, the sort fills it, and does not copy x
};

// To the x of `gate_up`.
void sort_rows(const Experts& e, const Tiling& tiling, int sms, Queue queue);

// From the y of `gate_up` to the x of `down`.
void activate_rows(const Experts& e, Queue queue);

// From the y of `down`.
void combine_rows(const Experts& e, Queue queue);

// `e` comes without its scratch. Returns false, with nothing queued, if no tile fits.
bool run_experts(Loop loop, Experts e, Queue queue, const Allocate& allocate);

}  // namespace qops
