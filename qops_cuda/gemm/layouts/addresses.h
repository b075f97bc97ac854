// Where codes and tables lie in global memory, for whatever copies them into a stage.
//
// Both layouts cut the codes into slabs: the bytes of one tile of 64 channels for a few inputs. A stage holds
// them as [tile][slab].
//
//   packed   [tile][slab]   a slab is a chunk
//   Marlin   [slab][tile]   a slab has 16 inputs
#pragma once

#include "gemm/gemm.h"

namespace qops {

constexpr int kMarlinSlabInputs = 16;

constexpr int slab_inputs(FormatInfo f) { return f.is_marlin() ? kMarlinSlabInputs : f.chunk_inputs(); }
constexpr int slab_bytes(FormatInfo f) { return slab_inputs(f) * kTileChannels * f.bits / 8; }

// Of the slab that starts at input k. It is linear in both, so it also gives the distance between two slabs.
constexpr int64_t code_offset(FormatInfo f, const Gemm& g, int tile, auto k) {
  if (f.is_marlin()) return int64_t{k} * (g.n / 8 * f.bits) + int64_t{tile} * slab_bytes(f);
  return (int64_t{tile} * g.k + k) * (kTileChannels * f.bits / 8);
}

// From a slab to the place that many bytes further on in its tile.
constexpr int64_t along_tile(FormatInfo f, const Gemm& g, int bytes) {
  if (!f.is_marlin()) return bytes;
  return code_offset(f, g, 0, bytes / slab_bytes(f) * slab_inputs(f)) + bytes % slab_bytes(f);
}

// A table's element for a channel is at `channel >> entry_shift`. Marlin has two 4-bit zero points to a byte.
constexpr int entry_shift(FormatInfo f, Table table) {
  return f.is_marlin() && f.bits == 4 && f.zeros == Zeros::kPoints && table.type == Element::kByte;
}

// Marlin keeps tables of one row in this order: each 32 channels are 4 x 4 pairs, transposed.
constexpr int marlin_row_entry(unsigned channel) {
  return (channel & ~0x1eu) + channel / 8 % 4 * 2 + channel / 2 % 4 * 8;
}

}  // namespace qops
