// The main loop. A lane is a channel, so nothing is ever summed across lanes, and x needs no permutation.
//
// Every sum has one order, whatever the number of rows or the width of a vector. Within a block, input i adds
// to run i / 8 % 4; a run starts from zero and takes its 16 inputs in order; then the four runs join the
// total, in order. Four runs hide the latency of a multiply-add when there is a single row.
#include "tile.h"

#include "decode.h"

namespace qops::cpu {
namespace {

constexpr int kRuns = 4;
constexpr int kRows = 6;                                        // the most that `multiply` takes at once
constexpr int kWordsAhead = 2 * kChunkWords, kGroupsAhead = 4;  // how far to prefetch

using Panel = float[kBlockInputs][kTileChannels];

// The widest strip of channels whose sums, weights and one input fit in registers.
constexpr int vectors_for(int rows) {
  int vectors = kTileChannels / kLanes;
  while (vectors * (rows + 1) >= kRegisters) vectors /= 2;
  return vectors;
}

// Adds one run of a decoded block to the sums of kCount rows. Inlined, it would tempt the compiler to keep
// those in registers too, and to spill.
template <int kCount>
[[gnu::noinline]] void multiply(const Panel& panel, int run, const Block* x, Sums* sums) {
  constexpr int kVectors = vectors_for(kCount);
#pragma GCC unroll 1
  for (int channel = 0; channel < kTileChannels; channel += kVectors * kLanes) {
    Floats partial[kCount][kVectors] = {};
#pragma GCC unroll 1
    for (int part = 0; part < 2; ++part) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int input = 32 * part + 8 * run + i;
        Floats w[kVectors];
        for (int v = 0; v < kVectors; ++v) w[v] = load<Floats>(panel[input] + channel + v * kLanes);
        for (int row = 0; row < kCount; ++row)
          for (int v = 0; v < kVectors; ++v)
            partial[row][v] = multiply_add(w[v], splat(x[row][input]), partial[row][v]);
      }
    }
    for (int row = 0; row < kCount; ++row) {
      for (int v = 0; v < kVectors; ++v) {
        float* total = sums[row] + channel + v * kLanes;
        store(total, load<Floats>(total) + partial[row][v]);
      }
    }
  }
}

template <int kCount = kRows>
[[gnu::noinline]] void multiply_rows(const Panel& panel, const Block* x, int rows, Sums* sums) {
  for (; rows >= kCount; rows -= kCount, x += kCount, sums += kCount)
    for (int run = 0; run < kRuns; ++run) multiply<kCount>(panel, run, x, sums);
  if constexpr (kCount > 1) {
    if (rows > 0) multiply_rows<kCount - 1>(panel, x, rows, sums);
  }
}

// The processor follows the codes by itself, but too late for a small layer, and the tables not at all. A
// prefetch never faults, so these addresses may lie past the end.
inline void prefetch(const void* base, int64_t offset, int bytes) {
  for (int line = 0; line < bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + line));
}

// Reads the groups that begin in a block. Padding past the last group takes its tables.
[[gnu::noinline]] void read_groups(const Weight& w, int64_t tile, int64_t block, Group* groups) {
  const int64_t start = block * kBlockInputs, size = int64_t{1} << w.group_shift;
  if (start & (size - 1)) return;
  for (int64_t input = start; input < start + kBlockInputs; input += size, ++groups) {
    const int64_t group = input < w.groups * size ? input >> w.group_shift : w.groups - 1;
    // After this tile's last group comes the next tile's first.
    const int64_t later = group + kGroupsAhead;
    const int64_t ahead = later < w.groups ? later * w.tiles + tile : (later - w.groups) * w.tiles + tile + 1;
    auto read = [&](Array table, float (&values)[kTileChannels]) {
      if (!table.data) return;
      const int bytes = kTileChannels * size_of(table.type);
      prefetch(table.data, ahead * bytes, bytes);
      read_table(table, (group * w.tiles + tile) * kTileChannels, values);
    };
    read(w.scales, groups->scales);
    read(w.zeros.data ? w.zeros : w.offsets, groups->shifts);
  }
}

template <class Decoder>
void sum_tile(const Weight& w, int64_t tile, const Block* x, int rows, Sums* sums) {
  constexpr int kBlockWords = kChunkWords * Decoder::kBits / 4;
  constexpr int kVectorBytes = 4 * kBlockWords * kLanes / kTileChannels;
  const uint32_t* words = w.words + tile * w.blocks * kBlockWords;
  const int group_shift = w.group_shift;
  Group groups[kBlockInputs / Decoder::kMinGroupSize];
  alignas(64) Panel panel;
  std::memset(sums, 0, rows * sizeof(Sums));

  for (int64_t block = 0; block < w.blocks; ++block, words += kBlockWords, x += rows) {
    read_groups(w, tile, block, groups);
#pragma GCC unroll 1
    for (int channel = 0; channel < kTileChannels; channel += kLanes) {
      prefetch(words, 4 * kWordsAhead + channel / kLanes * kVectorBytes, kVectorBytes);
      if (rows == 1) {  // each weight is used once, straight from its register
        Floats partial[kRuns] = {}, total = load<Floats>(*sums + channel);
        decode_block<Decoder>(words, groups, group_shift, channel, [&](int run, int input, Floats weights) {
          partial[run] = multiply_add(weights, splat((*x)[input]), partial[run]);
        });
        for (int run = 0; run < kRuns; ++run) total += partial[run];
        store(*sums + channel, total);
      } else {
        decode_block<Decoder>(words, groups, group_shift, channel, [&](int, int input, Floats weights) {
          store(panel[input] + channel, weights);
        });
      }
    }
    if (rows > 1) multiply_rows(panel, x, rows, sums);
  }
}

template <int kBits>
TileKernel* for_integers(const Weight& w) {
  if (w.zeros.data) return sum_tile<Integers<kBits, Shift::kZeros>>;
  if (w.offsets.data) return sum_tile<Integers<kBits, Shift::kOffsets>>;
  return sum_tile<Integers<kBits, Shift::kMidpoint>>;
}

}  // namespace

void QOPS_SUM_TILE(const Weight& w, int64_t tile, const Block* x, int rows, Sums* sums) {
  switch (w.code) {
    case Code::kInt4: return for_integers<4>(w)(w, tile, x, rows, sums);
    case Code::kInt8: return for_integers<8>(w)(w, tile, x, rows, sums);
    case Code::kE4m3: return sum_tile<SmallFloats<4, 3>>(w, tile, x, rows, sums);
    case Code::kE2m1: return sum_tile<SmallFloats<2, 1>>(w, tile, x, rows, sums);
  }
}

}  // namespace qops::cpu
