// What the bindings need of PyTorch's stable ABI. Only they include this; the kernels see no torch header.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "runtime/launch.h"

namespace qops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;
using torch::stable::detail::from;
using torch::stable::detail::to;
using Optional = std::optional<Tensor>;

constexpr int64_t kSizeLimit = 1 << 30;

// Python sees a ValueError.
inline void require(bool ok, const char* name, const char* complaint) {
  if (!ok) throw std::invalid_argument(std::string("qops: ") + name + " " + complaint);
}

inline Element element_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case ScalarType::Byte: return Element::kByte;
    case ScalarType::Char: return Element::kInt8;
    case ScalarType::Float8_e4m3fn: return Element::kE4m3;
    case ScalarType::Half: return Element::kHalf;
    case ScalarType::BFloat16: return Element::kBFloat16;
    case ScalarType::Float: return Element::kFloat;
    default: return Element::kNone;
  }
}

// Of fp16, bf16 or float32.
inline bool is_float(const Tensor& t) { return size_of(element_of(t)) > 1; }

inline bool is_aligned(const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; }

// The header's conversion to std::string leaks a copy on every call.
inline std::string take_string(StableIValue value) {
  const auto handle = to<StringHandle>(value);
  const char* text;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
  std::string copy = text;
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return copy;
}

inline int32_t dtype_of(const Tensor& t) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(t.get(), &dtype));
  return dtype;
}

// Whether this thread's last allocation failed. No exception's type crosses the stable ABI, so Python asks.
inline thread_local bool out_of_memory = false;

inline Tensor empty(std::span<const int64_t> sizes, int32_t dtype, int device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int i = std::ssize(sizes) - 2; i >= 0; --i)
    strides[i] = strides[i + 1] * std::max<int64_t>(sizes[i + 1], 1);
  AtenTensorHandle handle;
  out_of_memory = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                           aoti_torch_device_type_cuda(), device, &handle) != 0;
  // The stable ABI logs the exception and drops it. Callers that retry with less look for these first words.
  if (out_of_memory)
    throw std::runtime_error("CUDA out of memory. qops could not allocate a result; PyTorch has logged why");
  return Tensor(handle);
}

// Hands out bytes that live as long as it does. That may end once the kernels are queued, because the caching
// allocator reuses memory in stream order.
struct Scratch {
  int device;
  std::vector<Tensor> tensors = {};

  void* operator()(int64_t bytes) {
    return tensors.emplace_back(empty(std::array{bytes}, aoti_torch_dtype_uint8(), device)).data_ptr();
  }
};

inline Queue current_queue(int device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return {device, static_cast<cudaStream_t>(stream)};
}

// The distance between the rows of x as a matrix, if it is one with adjacent columns.
inline std::optional<int64_t> row_stride(const Tensor& x) {
  const auto sizes = x.sizes(), strides = x.strides();
  const int64_t k = sizes.back();
  if (k > 1 && strides.back() != 1) return {};
  int64_t stride = k, rows = 1;
  for (int i = sizes.size() - 2; i >= 0; rows *= sizes[i--]) {
    if (sizes[i] == 1) continue;
    if (rows == 1) stride = strides[i];
    if (strides[i] != stride * rows) return {};
  }
  return stride;
}

// The data of an input that must be on `device` with these sizes. If it lies awkwardly, `t` becomes a copy.
template <class T>
const T* dense_data(const char* name, Tensor& t, int device, std::span<const int64_t> sizes,
                    bool must_align = true) {
  require(t.is_cuda() && t.get_device_index() == device, name, "is not on the device of x");
  require(std::ranges::equal(t.sizes(), sizes), name, "has the wrong shape");
  if (!t.is_contiguous()) t = torch::stable::contiguous(t);
  if (must_align && !is_aligned(t.const_data_ptr())) t = torch::stable::clone(t);
  return static_cast<const T*>(t.const_data_ptr());
}

// Hands a call that no kernel here serves to its Python twin, which leaves the results on `stack`.
template <class... Args>
void call_python(const char* op, StableIValue* stack, const Args&... args) {
  int i = 0;
  ((stack[i++] = from(args)), ...);
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION));
}

}  // namespace qops
