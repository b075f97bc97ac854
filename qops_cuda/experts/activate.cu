// The experts' activation where their first GEMM does not apply it. It also puts the result in the order of
// the second GEMM's columns, and pads it with zeros, which every activation leaves as they are.
#include "experts/pieces.cuh"

namespace qops {
namespace {

QOPS_DEVICE float activated(float v, const Experts& e) {
  v = at_most(v, e.gate.limit);
  if (e.activation == Activation::kSigmoid) return gated(v, 1, Gate(e.gate));
  if (e.activation == Activation::kGelu) return v * normcdff(v);
  v = v < 0 ? 0 : v;
  return e.activation == Activation::kRelu ? v : v * v;
}

// The grid is (pairs, pieces of a row).
template <class T>
__global__ void __launch_bounds__(kPieceThreads) activate(const __grid_constant__ Experts e) {
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();  // no earlier: the next GEMM looks at the list of tiles as soon as it starts
  const int row = e.routing.rows[blockIdx.x], expert = expert_of(e.routing, blockIdx.x),
            first = first_own_column();
  if (row < 0 || first >= e.down.k) return;

  const T* const both = static_cast<const T*>(e.gate_up.out.y) + int64_t{row} * e.gate_up.n;
  const auto gate = Piece<T>::gather(both, e.down_columns, expert, first);
  const auto up =
      e.has_gate ? Piece<T>::gather(both + e.down_columns.inputs, e.down_columns, expert, first) : gate;
  const auto hidden = Piece<T>::of(
      [&](int i) { return activated(gate[i], e) * (e.has_gate ? clamped_up(up[i], e.gate) : 1); });
  hidden.store(e.down, row, first);
}

}  // namespace

void activate_rows(const Experts& e, Queue queue) {
  const Shape shape = thread_for_each_piece(e.routing.pairs, e.down.k);
  e.type == Element::kHalf ? launch<activate<half>>(shape, queue, e)
                           : launch<activate<bfloat16>>(shape, queue, e);
}

}  // namespace qops
