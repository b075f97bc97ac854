// The second pass of split k where there are no clusters: adds the partial sums in the order of k.
#include "gemm/epilogue/epilogue.cuh"
#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kThreads = 256;

// A thread for each two channels; the grid is (pieces of n, m).
__global__ void __launch_bounds__(kThreads)
    add_partials(const float* partials, int split, const __grid_constant__ Gemm g) {
  const int m = g.m, n = g.n;
  const int channel = (blockIdx.x * kThreads + threadIdx.x) * 2, token = blockIdx.y;
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  if (channel >= n) return;

  // All loads are in flight before the first is used.
  float2 parts[kMaxSplit] = {};
#pragma unroll
  for (int rank = 0; rank < kMaxSplit; ++rank) {
    const float* const row = partials + (int64_t{rank} * m + token) * n;
    if (rank < split) parts[rank] = {row[channel], row[min(channel + 1, n - 1)]};
  }
  const ChannelPair pair(g, channel, 1);
  float2 total = {};
#pragma unroll
  for (const float2 part : parts) total = {total.x + part.x, total.y + part.y};
  pair.store(g, token, total.x, total.y);
}

}  // namespace

void sum_partials(const float* partials, int split, const Gemm& g, Queue queue) {
  const Shape shape{dim3(ceil_div(g.n, 2 * kThreads), g.m), kThreads};
  launch<add_partials>(shape, queue, partials, split, g);
}

}  // namespace qops
