// TMA descriptors for the operands of the Hopper loop. One box of each is one pipeline stage.
#pragma once

#include <cuda.h>

#include "tiles.h"

namespace qops {

struct TensorMaps {
  CUtensorMap x;       // (input in block, token, block)
  CUtensorMap codes;   // (8 bytes in chunk, chunk, tile)
  CUtensorMap scales;  // (channel, group, 0)
  CUtensorMap zeros;   // likewise, where there are any
  int stage_bytes;     // of the four boxes together
};

TensorMaps make_tensor_maps(const Gemm& g, Tile tile);

}  // namespace qops
