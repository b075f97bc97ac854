// Asks the current device what it can run.
#include "runtime/launch.h"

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
  // This fails where the library has no code for the device, or the driver is too old for our runtime.
  cudaFuncAttributes compiled;
  if (cudaSetDevice(index) != cudaSuccess || cudaFuncGetAttributes(&compiled, nothing) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  Device device{.is_hopper = compiled.binaryVersion == 90};
  check(cudaDeviceGetAttribute(&device.gpu.clusters[1], cudaDevAttrMultiProcessorCount, index));
  if (device.is_hopper) {
    check(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, kWgmmaSharedBytes));
    for (int size = 2; size <= kMaxSplit; ++size) device.gpu.clusters[size] = clusters_at_once(size);
  }
  return device;
}

}  // namespace qops
