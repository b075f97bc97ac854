// Asks the current device what it can run.
#include "runtime/context.h"

namespace qops {
namespace {

__global__ void nothing() {}

int clusters_at_once(unsigned size) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {size, 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), kWgmmaSharedBytes, nullptr, &cluster, 1};
  int count;
  check(cudaOccupancyMaxActiveClusters(&count, nothing, &config));
  return count;
}

}  // namespace

std::optional<Device> probe_device(int index) {
  auto fails = [](cudaError_t error) { return error != cudaSuccess && (cudaGetLastError(), true); };
  Device device{};
  // This fails where the driver is too old for our runtime.
  if (fails(cudaDeviceGetAttribute(&device.gpu.clusters[1], cudaDevAttrMultiProcessorCount, index)))
    return {};

  // The answers serve the whole process, so they come from the primary context, which has every SM.
  const ContextGuard callers;
  cudaFuncAttributes compiled;  // there are none where the library has no code for the device
  if (fails(cudaSetDevice(index)) || fails(cudaFuncGetAttributes(&compiled, nothing))) return {};
  device.is_hopper = compiled.binaryVersion == 90;
  device.multiplies_e4m3 = compiled.ptxVersion >= 89;
  check(cudaDeviceGetAttribute(&device.gpu.sm_shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                               index));
  check(cudaDeviceGetAttribute(&device.gpu.cta_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
  if (device.is_hopper) {
    check(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, kWgmmaSharedBytes));
    for (int size = 2; size <= kMaxSplit; ++size) device.gpu.clusters[size] = clusters_at_once(size);
  }
  return device;
}

}  // namespace qops
