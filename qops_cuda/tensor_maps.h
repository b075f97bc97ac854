// TMA descriptors for the operands of the Hopper loop. One box of each is one pipeline stage.
#pragma once

#include <cuda.h>

#include "plan.h"

namespace qops {

struct TensorMaps {
  CUtensorMap x;       // (input in block, token, block)
  CUtensorMap codes;   // (8 bytes in chunk, chunk, tile)
  CUtensorMap scales;  // (channel, group, 0)
  CUtensorMap zeros;   // likewise, where there are any
  CUtensorMap y;       // (channel, token, 0), unless the plan reduces
  int stage_bytes;     // of the four boxes that are loaded
};

TensorMaps make_tensor_maps(const Gemm& g, const Plan& plan);

}  // namespace qops
