// The residual add and RMSNorm between two GEMMs, as _qops::rms_norm defines them.
//
// Any compiler could write this kernel, but not its part in dependent launch. It is in place before the last
// GEMM ends, and the next one starts and prefetches its weights while it runs.
#include "formats/pairs.cuh"
#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kWidth = 8;  // inputs in 16 bytes
constexpr int kHeld = kMaxNormInputs / kMaxThreads / kWidth;

template <class T>
struct alignas(16) Vector {
  Pair<T> pairs[kWidth / 2];
};

QOPS_DEVICE float warp_sum(float v) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) v += __shfl_xor_sync(~0u, v, distance);
  return v;
}

// A CTA for each token, which it keeps in registers.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) normalize_rows(const RmsNorm n) {
  __shared__ float squares_of_warp[kMaxThreads / 32];
  const int vectors = n.k / kWidth, lane = threadIdx.x % 32;
  const int64_t row = int64_t{blockIdx.x} * vectors;
  auto index = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  auto at = [](const void* data) { return static_cast<Vector<T>*>(const_cast<void*>(data)); };
  if (threadIdx.x * 8 < vectors) ptx::prefetch_line(at(n.weight) + threadIdx.x * 8);
  ptx::wait_for_previous_kernel();
  // Any earlier, and the next GEMM would crowd onto the few SMs that the last one leaves idle.
  ptx::release_next_kernel();

  Vector<T> x[kHeld] = {}, residual[kHeld] = {}, weight[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (index(i) >= vectors) continue;
    x[i] = at(n.x)[row + index(i)];
    if (n.residual) residual[i] = at(n.residual)[row + index(i)];
    weight[i] = at(n.weight)[index(i)];
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
#pragma unroll
    for (int j = 0; j < kWidth / 2; ++j) {
      if (n.residual) x[i].pairs[j] = __hadd2_rn(x[i].pairs[j], residual[i].pairs[j]);
      const float2 v = widen(x[i].pairs[j]);
      squares = fmaf(v.x, v.x, fmaf(v.y, v.y, squares));
    }
    if (n.residual && index(i) < vectors) at(n.sum)[row + index(i)] = x[i];
  }

  squares = warp_sum(squares);
  if (lane == 0) squares_of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = warp_sum(lane < blockDim.x / 32 ? squares_of_warp[lane] : 0);
  const float scale = rsqrtf(__fdividef(squares, n.k) + n.epsilon);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (index(i) >= vectors) continue;
#pragma unroll
    for (int j = 0; j < kWidth / 2; ++j) {
      const float2 v = widen(x[i].pairs[j]), w = widen(weight[i].pairs[j]);
      x[i].pairs[j] = round_pair<T>({v.x * scale * (w.x + n.offset), v.y * scale * (w.y + n.offset)});
    }
    at(n.y)[row + index(i)] = x[i];
  }
}

}  // namespace

void rms_norm(const RmsNorm& n, Queue queue) {
  const Shape shape = pass_over_tokens(n.m, round_up(ceil_div(n.k, kWidth * kHeld), 32));
  n.type == Element::kHalf ? launch<normalize_rows<half>>(shape, queue, n)
                           : launch<normalize_rows<bfloat16>>(shape, queue, n);
}

}  // namespace qops
