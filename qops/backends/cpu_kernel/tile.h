// The product of a few rows with one tile of channels. tile.cpp is compiled once for each instruction set.
#pragma once

#include <cstdint>

namespace qops::cpu {

// As in qops/layout.py.
constexpr int kTileChannels = 64;
constexpr int kBlockInputs = 64;
constexpr int kChunkWords = 512;

enum class Code { kInt4, kInt8, kE4m3, kE2m1 };
enum class Element { kByte, kE4m3, kE8m0, kHalf, kBFloat16, kFloat };

struct Array {
  const void* data = nullptr;
  Element type = Element::kFloat;
};

// All of a packed weight that varies along k.
struct Weight {
  Code code;
  const uint32_t* words;
  Array scales, zeros, offsets;  // [groups, 64 * tiles]
  int64_t tiles, blocks, groups;
  int group_shift;  // log2 of the group size
};

using Block = float[kBlockInputs];
using Sums = float[kTileChannels];

// x is [blocks][rows], and `sums` is [rows].
using TileKernel = void(const Weight& w, int64_t tile, const Block* x, int rows, Sums* sums);
TileKernel sum_tile_avx512, sum_tile_avx2, sum_tile_portable;

}  // namespace qops::cpu
