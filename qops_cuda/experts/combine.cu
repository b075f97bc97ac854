// Adds up each token's rows, times their routing weights: in float32, and in the order of its slots.
#include "experts/pieces.cuh"

namespace qops {
namespace {

constexpr int kSlotsAtOnce = 8;

// The grid is (tokens, pieces of a row).
template <class T>
__global__ void __launch_bounds__(kPieceThreads) combine(const __grid_constant__ Experts e) {
  const Routing& r = e.routing;
  const int first = first_own_column(), end = (blockIdx.x + 1) * r.slots;
  int rows[kSlotsAtOnce];
  auto load_rows = [&](int pair) {
#pragma unroll
    for (int slot = 0; slot < kSlotsAtOnce; ++slot)
      rows[slot] = pair + slot < end ? __ldcg(r.rows + pair + slot) : -1;
  };
  load_rows(end - r.slots);  // they are older than the previous kernel, which has waited for them
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  if (first >= e.channels) return;

  float sums[kPieceColumns] = {};
#pragma unroll 1
  for (int pair = end - r.slots; pair < end; load_rows(pair += kSlotsAtOnce)) {
    float weights[kSlotsAtOnce];
    Piece<T> pieces[kSlotsAtOnce];
#pragma unroll
    for (int slot = 0; slot < kSlotsAtOnce; ++slot) {
      weights[slot] = element_or(1, r.weighs_input ? Table{} : r.weights, min(pair + slot, end - 1));
      const T* const row = static_cast<const T*>(e.down.out.y) + int64_t{rows[slot]} * e.down.n;
      pieces[slot] = {ptx::load_once_if(rows[slot] >= 0, row + first)};
    }
#pragma unroll
    for (int slot = 0; slot < kSlotsAtOnce; ++slot) {
      const float weight = rows[slot] < 0 ? 0 : weights[slot];  // which may be NaN where there is no expert
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) sums[i] = fmaf(pieces[slot][i], weight, sums[i]);
    }
  }

  T* const y = static_cast<T*>(e.y) + int64_t{blockIdx.x} * e.channels + first;
  if (e.channels % kPieceColumns == 0) {
    *reinterpret_cast<uint4*>(y) = Piece<T>::of([&](int i) { return sums[i]; }).words;
  } else {
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      if (first + i < e.channels) y[i] = T(sums[i]);
    }
  }
}

}  // namespace

void combine_rows(const Experts& e, Queue queue) {
  const Shape shape = thread_for_each_piece(e.routing.pairs / e.routing.slots, e.channels);
  e.type == Element::kHalf ? launch<combine<half>>(shape, queue, e)
                           : launch<combine<bfloat16>>(shape, queue, e);
}

}  // namespace qops
