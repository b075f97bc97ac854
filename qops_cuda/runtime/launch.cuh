// What all kernel launches share.
#pragma once

#include <atomic>
#include <utility>

#include "ptx/ptx.cuh"
#include "runtime/launch.h"

namespace qops {

struct Shape {
  dim3 ctas;
  int threads, shared_bytes = 0;
  int cluster = 1, pair = 1;  // the cluster's size along y, and along x
  bool between_gemms = false;
};

// For a pass over x, with a row of CTAs for each token. An SM divides its memory between L1 and shared only
// while it is empty. So a short pass asks for a GEMM's division, or it would shut the next GEMM out of its
// SMs.
inline Shape pass_over_tokens(dim3 ctas, int threads) {
  static const bool driver_knows_how = [] {
    int version;
    check(cudaDriverGetVersion(&version));
    return version >= 12050;
  }();
  return {.ctas = ctas, .threads = threads, .between_gemms = ctas.x <= 256 && driver_knows_how};
}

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

  cudaLaunchAttribute attributes[3];
  cudaLaunchConfig_t config{shape.ctas,   dim3(shape.threads), size_t(shape.shared_bytes),
                            queue.stream, attributes,          0};
  if (architecture >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (architecture >= 90 && shape.between_gemms) {
    attributes[config.numAttrs].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[config.numAttrs++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  if (shape.cluster * shape.pair > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.pair), unsigned(shape.cluster), 1};
  }
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

}  // namespace qops
