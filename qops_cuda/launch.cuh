// What all kernel launches share.
#pragma once

#include <atomic>
#include <utility>

#include "launch.h"
#include "ptx.cuh"

namespace qops {

struct Shape {
  dim3 ctas;
  int threads, shared_bytes = 0, cluster = 1;  // clusters lie along y
};

// Launches a kernel that may use up to `kSharedLimit` bytes, letting it start before its predecessor ends.
template <auto kKernel, int kSharedLimit = 0, class... Args>
void launch(Shape shape, Queue queue, const Args&... args) {
  // The architecture that the device's code was compiled for. Only from sm_90 on does it hold the wait.
  static std::atomic<int> architectures[kMaxDevices];
  std::atomic<int>& architecture = architectures[queue.device];
  if (architecture == 0) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kKernel));
    if (kSharedLimit > 0)
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedLimit));
    architecture = compiled.ptxVersion;
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.ctas,   dim3(shape.threads), size_t(shape.shared_bytes),
                            queue.stream, attributes,          0};
  if (architecture >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {1, unsigned(shape.cluster), 1};
  }
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

// Turns a run-time activation type and index below kCount into `f(T{}, integral_constant)`.
template <int kCount, class F>
void with_variant(Element activation, int index, F f) {
  auto with_index = [&](auto t) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      ((index == kIndex ? f(t, std::integral_constant<int, kIndex>{}) : void()), ...);
    }(std::make_integer_sequence<int, kCount>{});
  };
#ifdef QOPS_BF16_ONLY
  with_index(bfloat16{});
#else
  activation == Element::kHalf ? with_index(half{}) : with_index(bfloat16{});
#endif
}

}  // namespace qops
