// A softmax-weighted sum of values that is built in pieces, which can be joined in any grouping.
#pragma once

#include "attention/attention.h"
#include "formats/pairs.cuh"

namespace qops::attention {

constexpr float kLog2e = 1.44269504f;
constexpr float kNoScore = -1e30f;  // finite, so that two empty pieces join without a NaN

// A score in units of log 2.
QOPS_DEVICE float score_of(float product, const Step& step) {
  const float s = product * step.scale;
  if (step.softcap == 0) return s * kLog2e;
  return step.softcap * kLog2e * (1 - __fdividef(2, __expf(__fdividef(2 * s, step.softcap)) + 1));
}

// Four dimensions of one head. Weights are relative to the highest score so far.
struct Share {
  float4 sums = {};
  float peak = kNoScore, total = 0;

  QOPS_DEVICE static Share at(const float4* head, int quad, int dim) {
    const float4 tail = head[dim / 4];
    return {head[quad], tail.x, tail.y};
  }

  QOPS_DEVICE void join(const Share& other) {
    const float top = fmaxf(peak, other.peak), a = exp2f(peak - top), b = exp2f(other.peak - top);
    const float4 s = sums, t = other.sums;
    sums = {s.x * a + t.x * b, s.y * a + t.y * b, s.z * a + t.z * b, s.w * a + t.w * b};
    peak = top, total = total * a + other.total * b;
  }

  // Of `count` heads that lie `stride` apart.
  QOPS_DEVICE void join(const float4* first, int count, int stride, int quad, int dim) {
#pragma unroll 4
    for (int i = 0; i < count; ++i) join(at(first + i * stride, quad, dim));
  }

  template <class T>
  QOPS_DEVICE uint2 result() const {
    const float r = __fdividef(1, total);
    return {bits_of(round_pair<T>({sums.x * r, sums.y * r})),
            bits_of(round_pair<T>({sums.z * r, sums.w * r}))};
  }
};

}  // namespace qops::attention
