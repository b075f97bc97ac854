// Quantizes activations to int8 or E4M3 with a scale for each token or group, as `round_tokens` of
// qops/scheme.py does.
//
// The packed weights give a lane pairs of inputs, and 8-bit MMAs want runs of four. A dot product does not
// mind the order, so x absorbs the difference: each run of 32 is written as 0, 16, 1, 17, ... 15, 31.
#include <cuda_fp8.h>

#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kPieceInputs = 16;         // one 16-byte store
constexpr float kStaticReach = 0x1p60f;  // as in qops/scheme.py

template <bool kIntegers>
constexpr float kLargestCode = kIntegers ? 127 : 448;

// The inputs of one store: two runs of eight.
template <class From>
class Piece {
 public:
  QOPS_DEVICE void load(const From* row, int index, int k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = index / 2 * 32 + half * 16 + index % 2 * 8;
      Run& run = runs_[half];
      run = {};
      if (first < k) run = *reinterpret_cast<const Run*>(row + first);
    }
  }

  // In the order of the store.
  QOPS_DEVICE float operator[](int i) const {
    const uint32_t* const words = runs_[i % 2].words;
    if constexpr (sizeof(From) == 4) {
      return __uint_as_float(words[i / 2]);
    } else if constexpr (kIsHalf<From>) {
      return __ushort_as_half(words[i / 4] >> i / 2 % 2 * 16);
    } else {
      return __uint_as_float(i / 2 % 2 ? words[i / 4] & 0xffff0000 : words[i / 4] << 16);
    }
  }

  // Magnitudes are compared as integers, so that NaN is the largest and reaches the scale.
  QOPS_DEVICE uint32_t largest_bits(uint32_t largest) const {
    if constexpr (sizeof(From) == 4) {
#pragma unroll
      for (int i = 0; i < kPieceInputs; ++i) largest = max(largest, __float_as_uint((*this)[i]) & 0x7fffffff);
      return largest;
    } else {
      uint32_t pair = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) pair = __vmaxu2(pair, runs_[i / 4].words[i % 4] & 0x7fff7fff);
      const uint16_t bits = max(pair & 0xffff, pair >> 16);
      return max(largest, __float_as_uint(reinterpret_cast<const From&>(bits)));
    }
  }

 private:
  struct alignas(16) Run {
    uint32_t words[2 * sizeof(From)];
  } runs_[2];
};

// Correctly rounded division by one number, at four instructions each: the product with the reciprocal, and
// one correction. Both sides are first moved well away from the ends of float32.
class Divisor {
 public:
  QOPS_DEVICE explicit Divisor(float d)
      : boost_(d < 0x1p-60f  ? 0x1p64f
               : d > 0x1p60f ? 0x1p-64f
                             : 1),
        divisor_(d * boost_),
        reciprocal_(1 / divisor_) {}

  QOPS_DEVICE float divide(float x) const {
    x *= boost_;
    const float estimate = x * reciprocal_;
    return fmaf(-fmaf(estimate, divisor_, -x), reciprocal_, estimate);
  }

 private:
  float boost_, divisor_, reciprocal_;
};

template <bool kIntegers, class From>
QOPS_DEVICE uint4 quantize(const Piece<From>& piece, Divisor scale) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kPieceInputs; i += 2) {
    const float2 v = {scale.divide(piece[i]), scale.divide(piece[i + 1])};
    const uint32_t pair = kIntegers ? ptx::round_to_int8(v.x) | ptx::round_to_int8(v.y) << 8
                                    : __nv_cvt_float2_to_fp8x2(v, __NV_SATFINITE, __NV_E4M3);
    words[i / 4] |= pair << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// A CTA for each token. A thread keeps its first pieces in registers between the two passes.
template <class From, bool kIntegers>
__global__ void __launch_bounds__(kMaxThreads, 1) quantize_rows(const TokenQuantization q) {
  constexpr int kHeld = 8 / sizeof(From);
  __shared__ uint32_t largest_of_warp[kMaxThreads / 32];
  const From* const row = static_cast<const From*>(q.x) + blockIdx.x * q.x_stride;
  const int pieces = round_up(q.k, kRowBytes) / kPieceInputs, lane = threadIdx.x % 32;
  auto index = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();

  Piece<From> held[kHeld], extra;
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i].load(row, index(i), q.k);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (index(i) < pieces) largest = held[i].largest_bits(largest);
  }
#pragma unroll 1
  for (int i = kHeld; index(i) < pieces; ++i)
    extra.load(row, index(i), q.k), largest = extra.largest_bits(largest);

  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) largest_of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = __reduce_max_sync(~0u, lane < blockDim.x / 32 ? largest_of_warp[lane] : 0);
  const float peak = __uint_as_float(largest);
  float scale = peak / kLargestCode<kIntegers>;
  if (q.static_scale > 0) scale = peak < q.static_scale * kStaticReach ? q.static_scale : NAN;
  if (threadIdx.x == 0) q.scales[blockIdx.x] = scale;

  const Divisor divisor(scale == 0 ? 1 : scale);
  uint4* const out = static_cast<uint4*>(q.codes) + int64_t{blockIdx.x} * pieces;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (index(i) < pieces) out[index(i)] = quantize<kIntegers>(held[i], divisor);
  }
#pragma unroll 1
  for (int i = kHeld; index(i) < pieces; ++i)
    extra.load(row, index(i), q.k), out[index(i)] = quantize<kIntegers>(extra, divisor);
}

// A CTA for each token, and eight neighbouring lanes for each of its groups.
template <class From, bool kIntegers>
__global__ void __launch_bounds__(kMaxThreads, 1) quantize_groups(const TokenQuantization q) {
  constexpr int kLanes = kRowBytes / kPieceInputs;
  const From* const row = static_cast<const From*>(q.x) + blockIdx.x * q.x_stride;
  const int pieces = round_up(q.k, kRowBytes) / kPieceInputs;
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();

#pragma unroll 1
  for (int index = threadIdx.x; index < round_up(pieces, 32); index += blockDim.x) {
    Piece<From> piece;
    piece.load(row, index, q.k);
    uint32_t largest = piece.largest_bits(0);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, step));
    if (index >= pieces) return;
    const float scale = __uint_as_float(largest) / kLargestCode<kIntegers>;
    const int64_t at = int64_t{blockIdx.x} * pieces + index;
    if (index % kLanes == 0) q.scales[at / kLanes] = scale;
    static_cast<uint4*>(q.codes)[at] = quantize<kIntegers>(piece, Divisor(scale == 0 ? 1 : scale));
  }
}

template <class From, bool kIntegers>
void launch_for(const TokenQuantization& q, Queue queue) {
  // CTAs that start early crowd onto the first SMs that the last kernel leaves, unless they are large. So a
  // thread takes several pieces only where a large GPU has too few threads for one each.
  constexpr int64_t kThreadsAtOnce = 128 * kMaxThreads;
  const int pieces = ceil_div(q.k, kPieceInputs);
  const int per_thread = std::min<int64_t>(ceil_div(int64_t{q.m} * pieces, kThreadsAtOnce), 8 / sizeof(From));
  const int threads = std::min(round_up(ceil_div(pieces, per_thread), 32), kMaxThreads);
  const Shape shape = pass_over_tokens(q.m, threads);
  q.in_groups ? launch<quantize_groups<From, kIntegers>>(shape, queue, q)
              : launch<quantize_rows<From, kIntegers>>(shape, queue, q);
}

template <class From>
void launch_from(const TokenQuantization& q, Queue queue) {
  (q.code_type == Element::kInt8 ? launch_for<From, true> : launch_for<From, false>)(q, queue);
}

}  // namespace

void quantize_tokens(const TokenQuantization& q, Queue queue) {
  (q.type == Element::kFloat  ? launch_from<float>
   : q.type == Element::kHalf ? launch_from<half>
                              : launch_from<bfloat16>)(q, queue);
}

}  // namespace qops
