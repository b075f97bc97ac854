// What all kernel launches share.
#pragma once

#include <atomic>
#include <utility>

#include "launch.h"
#include "ptx.cuh"

namespace qops {

struct Shape {
  dim3 ctas;
  int threads, shared_bytes = 0;
  int cluster = 1, pair = 1;  // the cluster's size along y, and along x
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
  if (shape.cluster * shape.pair > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.pair), unsigned(shape.cluster), 1};
  }
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

}  // namespace qops
