// The calling thread's CUDA context. cudaSetDevice puts the primary one in its place, and so would throw a
// thread out of a green context.
#pragma once

#include <cuda.h>

#include "runtime/launch.h"

namespace qops {

// Looked up at run time, so that the library loads on a machine with no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr));
  return reinterpret_cast<Function*>(address);
}

// Null if the thread has none.
inline CUcontext current_context() {
  static const auto get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context;
  return get(&context) == CUDA_SUCCESS ? context : nullptr;
}

// A new thread has no context yet, and tensor maps need one. `device` must be PyTorch's current one.
inline void ensure_context(int device) {
  if (!current_context()) check(cudaSetDevice(device));
}

// Gives the thread back the context that it has now, if it has one.
class ContextGuard {
 public:
  ContextGuard() = default;
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    if (context_) set_(context_);
  }

 private:
  decltype(&cuCtxSetCurrent) set_ = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  CUcontext context_ = current_context();
};

}  // namespace qops
