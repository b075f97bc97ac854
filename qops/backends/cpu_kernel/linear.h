// One call of qops::linear, as plain memory.
#pragma once

#include "tile.h"

namespace qops::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Linear {
  int64_t m, n, k;
  Array x;  // dense [m, k]. The bias and y have its type
  Weight weight;
  int64_t columns;       // packed columns, before they are padded to whole blocks
  const int32_t* order;  // this and the next three may be null
  const float *channel_scales, *token_scales;
  const void* bias;
  void* y;
};

// Runs on PyTorch's threads.
void run(const Linear& call, TileKernel* sum_tile);

}  // namespace qops::cpu
