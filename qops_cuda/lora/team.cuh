// The CTAs that share a job: a cluster, or one CTA where there are no clusters.
#pragma once

#include "lora/jobs.cuh"
#include "ptx/ptx_hopper.cuh"

namespace qops::lora {

// Of up to `kMost` terms, in order.
template <int kMost>
QOPS_DEVICE float4 sum_of(const float4* terms, int count, int stride) {
  float4 sum = terms[0];
#pragma unroll
  for (int i = 1; i < kMost; ++i) {
    const float4 term = i < count ? terms[i * stride] : float4{};
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  return sum;
}

// All threads must call each method. The cluster's barrier stands for "my inbox is free".
class Team {
 public:
  QOPS_DEVICE Team(ptx::Barrier& inbox_full, float4* inbox) : inbox_full_(inbox_full), inbox_(inbox) {
#if __CUDA_ARCH__ >= 900
    if (size() == 1) return;
    if (threadIdx.x == 0) {
      inbox_full_.init(1);
      ptx::publish_barriers();
    }
    ptx::cluster_arrive();
#endif
  }

  QOPS_DEVICE ~Team() {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) ptx::cluster_wait();
#endif
  }

  static QOPS_DEVICE int size() { return gridDim.y; }
  static QOPS_DEVICE int member() { return blockIdx.y; }

  // Calls `take(i, sum)` for each i below `count` with the team's sum of `share(i)`. Every member adds in the
  // same order, and so gets the same bits.
  template <class Share, class Take>
  QOPS_DEVICE void sum(int count, Share share, Take take) {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) {
      ptx::cluster_wait();
      if (threadIdx.x == 0) inbox_full_.arrive_expecting(size() * count * sizeof(float4));
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += kThreads) {
        const float4 value = share(i);
#pragma unroll 2
        for (int other = 0; other < size(); ++other)
          ptx::send(other, inbox_ + member() * count + i, reinterpret_cast<const uint4&>(value), inbox_full_);
      }
      inbox_full_.wait_for_cluster(parity_);
      parity_ ^= 1;
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += kThreads)
        take(i, sum_of<kMaxCluster>(inbox_ + i, size(), count));
      __syncthreads();
      ptx::cluster_arrive();
      return;
    }
#endif
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) take(i, share(i));
  }

 private:
  ptx::Barrier& inbox_full_;
  float4* inbox_;
  int parity_ = 0;
};

}  // namespace qops::lora
