// TMA descriptors for the operands of the Hopper loop.
#pragma once

#include <cuda.h>

#include "gemm/plan/plan.h"

namespace qops {

// One box of each is one panel of a stage. For experts, a box of x or y has only a grain of tokens, and one
// row.
struct PartMaps {
  CUtensorMap codes;   // (8 bytes in slab, slab, tile); the experts' tiles follow one another
  CUtensorMap scales;  // (channel, group, expert), where there are any
  CUtensorMap zeros;   // likewise
  CUtensorMap y;       // (channel, token, 0), in boxes of one packed tile, unless the plan reduces
};

struct TensorMaps {
  CUtensorMap x;  // (byte in row, token, row), in boxes of one stage
  PartMaps parts[kMaxParts];
  int stage_bytes;  // that are loaded, but for the x of experts
};

TensorMaps make_tensor_maps(const Gemms& all, const Plan& plan, int experts);

}  // namespace qops
