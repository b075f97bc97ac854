// Copies activations into the form that the main loops read: 16 bits, rows aligned, k padded with zeros, and
// columns in the weight's order. This is the only code that knows of act-order, ragged groups or float32 x.
#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kMinThreads = 256, kMaxThreads = 1024;
constexpr int kWidth = 8;  // columns for each thread: one 16-byte store
constexpr int kRowLimit = 96 * 1024;

// The grid is (m, pieces of the row). Scattered reads of global memory cost a cycle for each lane, so with
// `kViaShared` a CTA first copies its whole row to shared memory.
template <class From, class To, bool kViaShared>
__global__ void __launch_bounds__(kMaxThreads) gather_columns(const Gather g) {
  extern __shared__ uint4 shared[];
  const int padded = round_up(g.columns, kBlockInputs),
            first = (blockIdx.y * blockDim.x + threadIdx.x) * kWidth;
  const From* row = static_cast<const From*>(g.x) + blockIdx.x * g.x_stride;
  if (g.order && first < g.columns) ptx::prefetch_line(g.order + first);
  // Only our own GEMM follows, which reads nothing before its wait, so it may start even before ours.
  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();

  if constexpr (kViaShared) {
    for (int i = threadIdx.x; i < g.k / kWidth; i += blockDim.x)
      ptx::copy_16_bytes_if(true, shared + i, row + i * kWidth);
    ptx::commit_copies();
    row = reinterpret_cast<const From*>(shared);
  }
  alignas(16) int inputs[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; i += 4) {
    const int column = first + i;
    reinterpret_cast<int4&>(inputs[i]) = g.order && column < g.columns
                                             ? *reinterpret_cast<const int4*>(g.order + column)
                                         : g.order ? int4{-1, -1, -1, -1}
                                                   : int4{column, column + 1, column + 2, column + 3};
  }
  if constexpr (kViaShared) {
    ptx::wait_for_copies<0>();
    __syncthreads();
  }
  if (first >= padded) return;

  alignas(16) To values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    values[i] = unsigned(inputs[i]) < unsigned(g.k) ? To(row[inputs[i]]) : To{};
  *reinterpret_cast<uint4*>(static_cast<To*>(g.out) + int64_t{blockIdx.x} * padded + first) =
      reinterpret_cast<uint4&>(values);
}

}  // namespace

void gather(const Gather& g, Queue queue) {
  // Each piece of a row copies all of it, so only few tokens can afford small pieces.
  const int needed = round_up(ceil_div(g.columns, kWidth), 32);
  const bool few = int64_t{g.m} * needed <= 128 * kMinThreads;
  const int threads = std::min(needed, few ? kMinThreads : kMaxThreads);
  Shape shape = pass_over_tokens(dim3(g.m, ceil_div(needed, threads)), threads);
  const bool aligned = (reinterpret_cast<uintptr_t>(g.x) / 2 | g.x_stride | g.k) % kWidth == 0;
  if (g.type == Element::kFloat) {
    launch<gather_columns<float, bfloat16, false>>(shape, queue, g);
  } else if (g.order && aligned && g.k * 2 <= kRowLimit) {
    shape.shared_bytes = g.k * 2;
    launch<gather_columns<uint16_t, uint16_t, true>, kRowLimit>(shape, queue, g);
  } else {
    launch<gather_columns<uint16_t, uint16_t, false>>(shape, queue, g);
  }
}

}  // namespace qops
