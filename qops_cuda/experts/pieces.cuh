// What the passes around the experts' GEMMs share: moving a row 16 bytes at a time.
#pragma once

#include "experts/experts.h"
#include "experts/routing.cuh"
#include "gemm/epilogue/epilogue.cuh"
#include "runtime/launch.cuh"

namespace qops {

constexpr int kPieceColumns = 8;

template <class T>
struct Piece {
  uint4 words;

  QOPS_DEVICE float operator[](int i) const {
    const float2 both = widen(as_pair<T>(i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w));
    return i % 2 == 0 ? both.x : both.y;
  }

  // Of `value(i)` for each column, rounded.
  template <class F>
  QOPS_DEVICE static Piece of(F value) {
    auto word = [&](int i) { return bits_of(round_pair<T>({value(i), value(i + 1)})); };
    return {{word(0), word(2), word(4), word(6)}};
  }

  // The columns from `first` on, as `expert` takes them from `row`. Padding reads as zero.
  QOPS_DEVICE static Piece gather(const T* row, Columns c, int expert, int first) {
    if (!c.order && first + kPieceColumns <= c.inputs && reinterpret_cast<uintptr_t>(row) % 16 == 0)
      return {*reinterpret_cast<const uint4*>(row + first)};
    return of([&](int i) {
      const int column = first + i;
      const int input =
          c.order && column < c.columns ? c.order[int64_t{expert} * c.columns + column] : column;
      return unsigned(input) < unsigned(c.inputs) ? float(row[input]) : 0.f;
    });
  }

  // Into the x of a GEMM.
  QOPS_DEVICE void store(const Gemm& g, int row, int first) const {
    *reinterpret_cast<uint4*>(const_cast<char*>(g.x) + row * g.x_stride + first * sizeof(T)) = words;
  }
};

// A pass with a thread for each piece. Its CTAs are small, so that few rows still reach many SMs.
constexpr int kPieceThreads = 128;

inline Shape thread_for_each_piece(int rows, int columns) {
  return pass_over_tokens(dim3(rows, ceil_div(columns, kPieceThreads * kPieceColumns)), kPieceThreads);
}

QOPS_DEVICE int first_own_column() { return (blockIdx.y * kPieceThreads + threadIdx.x) * kPieceColumns; }

}  // namespace qops
