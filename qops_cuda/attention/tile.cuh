// A warp's walk over the cache, 16 positions at a time, from global memory straight into MMA operands.
//
// Both products are transposed, so that the few query heads are the 8 columns of an MMA and not its 16 rows:
// scores = K q^T, and sums = V^T weights. A dot product may take its dimensions in any order, and the sums
// may lie in any order too. So each lane loads 16 consecutive bytes, and nothing passes through shared
// memory.
#pragma once

#include "attention/softmax.cuh"

namespace qops::attention {

// The cached positions that a row sees, which lie in a ring.
struct Window {
  int first_slot, count, capacity;

  QOPS_DEVICE Window(int2 span, int capacity) : capacity(capacity) {
    const int last = max(span.y, 0), first = min(max(max(span.x, 0), last + 1 - capacity), last);
    first_slot = unsigned(first) % capacity, count = last - first;
  }

  // The slot after the last is the new token's.
  QOPS_DEVICE int slot(int i) const { return first_slot + i - (first_slot + i < capacity ? 0 : capacity); }

  // A tile's spare rows repeat the last position, since an unfilled slot may hold a NaN.
  QOPS_DEVICE int filled_slot(int i) const { return slot(min(i, count - 1)); }
};

// `kDim` is the head's size, rounded up to a multiple of 64.
template <class T, int kDim>
class Walk {
  static constexpr Element kType = kIsHalf<T> ? Element::kHalf : Element::kBFloat16;

 public:
  QOPS_DEVICE Walk(const uint4* keys, const uint4* values, int dim)
      : keys_(keys), values_(values), vectors_(dim / 8) {}

  QOPS_DEVICE void load_keys(Window window, int first) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint4* const row = keys_ + int64_t{window.filled_slot(first + 8 * r + g())} * vectors_ + t();
#pragma unroll
      for (int c = 0; c < kDim / 32; ++c) k_[c][r] = ptx::load_once_if(4 * c + t() < vectors_, row + 4 * c);
    }
  }

  QOPS_DEVICE void load_values(Window window, int first) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int i = first + r / 2 * 8 + 2 * t() + r % 2;
      const uint4* const row = values_ + int64_t{window.filled_slot(i)} * vectors_ + g();
#pragma unroll
      for (int c = 0; c < kDim / 64; ++c) v_[c][r] = ptx::load_once_if(8 * c + g() < vectors_, row + 8 * c);
    }
  }

  // Scores the keys that were loaded, of which `count` are real. `queries` has rows of `pitch` vectors.
  QOPS_DEVICE void weigh(const uint4* queries, int pitch, int count, const Step& step) {
    float4 products[2] = {};  // two chains of MMAs, for half the latency
#pragma unroll
    for (int c = 0; c < kDim / 32; ++c) {
      const uint4 q = ptx::load_shared(queries + g() * pitch + 4 * c + t()), a = k_[c][0], b = k_[c][1];
      ptx::mma<kType>(products[0], {a.x, b.x, a.y, b.y}, q.x, q.y);
      ptx::mma<kType>(products[1], {a.z, b.z, a.w, b.w}, q.z, q.w);
    }
    // The lane has positions g and g + 8, of heads 2t and 2t + 1.
    const auto [p, q] = products;
    float scores[2][2] = {{p.x + q.x, p.y + q.y}, {p.z + q.z, p.w + q.w}};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        scores[r][h] = 8 * r + g() < count ? score_of(scores[r][h], step) : kNoScore;
      float top = fmaxf(peaks_[h], fmaxf(scores[0][h], scores[1][h]));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
      decays_[h] = exp2f(peaks_[h] - top), peaks_[h] = top;
#pragma unroll
      for (int r = 0; r < 2; ++r) scores[r][h] = exp2f(scores[r][h] - top);
      totals_[h] = totals_[h] * decays_[h] + scores[0][h] + scores[1][h];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      weights_[r] = ptx::transpose(bits_of(round_pair<T>({scores[r][0], scores[r][1]})));
  }

  // Adds the values that were loaded. An operand holds one dimension of two positions.
  QOPS_DEVICE void accumulate() {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      auto pair = [&](int r, uint32_t halves) {
        return __byte_perm(word(v_[i / 4][r], i % 4), word(v_[i / 4][r + 1], i % 4), halves);
      };
      float4& s = sums_[i];
      s = {s.x * decays_[0], s.y * decays_[1], s.z * decays_[0], s.w * decays_[1]};
      ptx::mma<kType>(s, {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)}, weights_[0],
                      weights_[1]);
    }
  }

  // Leaves the warp's share of each of `heads` heads in `shares`, in the layout of `Share::at`.
  QOPS_DEVICE void store(float4* shares, int heads) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        totals_[h] += __shfl_xor_sync(~0u, totals_[h], distance);
      if (2 * t() + h >= heads) continue;
      float4* const head = shares + (2 * t() + h) * (2 * vectors_ + 1);
#pragma unroll
      for (int i = 0; i < kDim / 16; i += 2) {
        const float4 a = sums_[i], b = sums_[i + 1];
        if (const int vector = i / 4 * 8 + g(); vector < vectors_)
          head[2 * vector + i / 2 % 2] = h == 0 ? float4{a.x, a.z, b.x, b.z} : float4{a.y, a.w, b.y, b.w};
      }
      if (g() == 0) head[2 * vectors_] = {peaks_[h], totals_[h]};
    }
  }

 private:
  // A lane's row and column in a fragment, as the PTX manual names them.
  QOPS_DEVICE static int g() { return threadIdx.x % 32 / 4; }
  QOPS_DEVICE static int t() { return threadIdx.x % 4; }
  QOPS_DEVICE static uint32_t word(uint4 v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
  }

  const uint4 *keys_, *values_;
  int vectors_;  // of 16 bytes, in a head
  uint4 k_[kDim / 32][2], v_[kDim / 64][4];
  uint32_t weights_[2];
  float peaks_[2] = {kNoScore, kNoScore}, totals_[2] = {}, decays_[2];
  float4 sums_[kDim / 16] = {};
};

}  // namespace qops::attention
