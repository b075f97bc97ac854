// The CPU kernel of qops::linear, on PyTorch's stable ABI. qops/ops/ explains bad input at more length; the
// checks here are what keeps the kernel inside its memory.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>
#include <optional>
#include <string_view>

#include "linear.h"

namespace qops::cpu {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::detail::from;
using torch::stable::detail::to;
using Optional = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr int64_t kMaxFeatures = 1 << 24;  // as in qops/limits.py

// Set from Python, which serves every call while there is none.
std::atomic<TileKernel*> chosen_kernel = nullptr;

// Null unless this processor runs it. The checks cover the operating system's support too.
TileKernel* kernel_named(std::string_view name) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx512" && avx2 && __builtin_cpu_supports("avx512f")) return sum_tile_avx512;
  if (name == "avx2" && avx2) return sum_tile_avx2;
#endif
  return name == "portable" ? sum_tile_portable : nullptr;
}

// Python sees a ValueError.
[[noreturn]] void refuse(const char* name, const char* complaint) {
  throw std::invalid_argument(std::string("qops: ") + name + " " + complaint);
}

// If `t` is not dense, it becomes a copy.
template <class T>
const T* data_of(const char* name, Tensor& t, ScalarType type, Sizes sizes) {
  if (!t.is_cpu()) refuse(name, "is not on the CPU");
  if (t.scalar_type() != type) refuse(name, "has the wrong dtype");
  if (!t.sizes().equals(sizes)) refuse(name, "has the wrong shape");
  if (!t.is_contiguous()) t = torch::stable::contiguous(t);
  return static_cast<const T*>(t.const_data_ptr());
}

template <class T>
const T* data_of(const char* name, Optional& t, ScalarType type, Sizes sizes) {
  return t ? data_of<T>(name, *t, type, sizes) : nullptr;
}

Array floats_of(const char* name, Tensor& t, Sizes sizes) {
  const ScalarType type = t.scalar_type();
  if (type == ScalarType::Half) return {data_of<void>(name, t, type, sizes), Element::kHalf};
  if (type == ScalarType::BFloat16) return {data_of<void>(name, t, type, sizes), Element::kBFloat16};
  return {data_of<void>(name, t, ScalarType::Float, sizes), Element::kFloat};
}

struct WeightType {
  std::string_view name;
  Code code;
  int chunks_per_block;
  unsigned group_inputs;  // 0 unless the type fixes them, and then its scales are bytes
  Element scales;
};

constexpr WeightType kWeightTypes[] = {
#define WEIGHT_TYPE(name, bits, codes, group, scales) \
  {#name, Code::k##codes, bits / 4, group, Element::k##scales},
#include "../../weight_types.def"
};

// The header's conversion to std::string leaks a copy on every call.
const WeightType* take_weight_type(StableIValue value) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> name(to<StringHandle>(value),
                                                                           torch_delete_string);
  const char* text;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(name.get(), &text));
  const auto found = std::ranges::find(kWeightTypes, text, &WeightType::name);
  return found == std::end(kWeightTypes) ? nullptr : found;
}

struct Operands {
  Tensor x, extent, codes, scales;
  Optional zeros, offsets, channel_scales, order;
  const WeightType* type;
  Optional bias, token_scales;

  // All but y.
  Linear describe() {
    if (!type) refuse("weight_type", "is unknown");
    if (type->name == "qqq") refuse("qqq weights", "take int8 activations");
    if (extent.dim() != 3 || scales.dim() != 2)
      refuse("extent or scales", "has the wrong number of dimensions");
    Linear call{};
    call.n = extent.size(0), call.k = extent.size(1), call.columns = order ? order->numel() : call.k;
    if (std::max(call.n, call.columns) > kMaxFeatures) refuse("the weight", "is too large");
    if (call.columns < call.k) refuse("order", "has too few columns");
    if (x.dim() == 0 || x.sizes().back() != call.k)
      refuse("x", "does not have the weight's number of inputs");

    const Sizes tokens = x.sizes().slice(0, x.dim() - 1);
    call.m = std::accumulate(tokens.begin(), tokens.end(), int64_t{1}, std::multiplies());
    call.token_scales = data_of<float>("token_scales", token_scales, ScalarType::Float, tokens);
    call.x = floats_of("x", x, x.sizes());
    call.weight = describe_weight(call.n, call.columns);
    call.order = data_of<int32_t>("order", order, ScalarType::Int, {call.columns});
    call.channel_scales = data_of<float>("channel_scales", channel_scales, ScalarType::Float,
                                         {call.weight.tiles * kTileChannels});
    call.bias = data_of<void>("bias", bias, x.scalar_type(), {call.n});
    return call;
  }

  Weight describe_weight(int64_t n, int64_t columns) {
    Weight w{};
    w.code = type->code, w.tiles = ceil_div(n, kTileChannels), w.blocks = ceil_div(columns, kBlockInputs);
    w.words = data_of<uint32_t>("codes", codes, ScalarType::Int,
                                {w.tiles, w.blocks * type->chunks_per_block, kChunkWords});
    // As PackedWeight.group_size: the least power of two, from 32 up, for which the groups suffice.
    const uint64_t size = std::max<int64_t>(ceil_div(columns, std::max<int64_t>(scales.size(0), 1)), 32);
    w.group_shift = std::bit_width((type->group_inputs ? type->group_inputs : size) - 1);
    w.groups = columns ? ceil_div(columns, 1 << w.group_shift) : scales.size(0);

    const int64_t table[] = {w.groups, w.tiles * kTileChannels};
    w.scales = type->group_inputs
                   ? Array{data_of<void>("scales", scales, ScalarType::Byte, table), type->scales}
                   : floats_of("scales", scales, table);
    const bool integers = w.code == Code::kInt4 || w.code == Code::kInt8;
    if (zeros.has_value() + offsets.has_value() > integers)
      refuse("zeros and offsets", "exclude each other, and need integer weights");
    w.zeros = {data_of<void>("zeros", zeros, ScalarType::Byte, table), Element::kByte};
    if (offsets) w.offsets = floats_of("offsets", *offsets, table);
    return w;
  }

  Tensor allocate_y(int64_t n) const {
    std::vector<int64_t> sizes = x.sizes().vec(), strides(sizes.size(), 1);
    sizes.back() = n;
    for (size_t i = sizes.size() - 1; i > 0; --i)
      strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
    int32_t dtype;
    AtenTensorHandle y;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                    aoti_torch_device_type_cpu(), 0, &y));
    return Tensor(y);
  }
};

void linear(StableIValue* stack, uint64_t, uint64_t) {
  TileKernel* const kernel = chosen_kernel;
  if (!kernel) {
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("_qops::linear_in_python", "", stack, TORCH_ABI_VERSION));
    return;
  }
  Operands a{to<Tensor>(stack[0]),   to<Tensor>(stack[1]),   to<Tensor>(stack[2]),
             to<Tensor>(stack[3]),   to<Optional>(stack[4]), to<Optional>(stack[5]),
             to<Optional>(stack[6]), to<Optional>(stack[7]), take_weight_type(stack[8]),
             to<Optional>(stack[9]), to<Optional>(stack[10])};
  Linear call = a.describe();
  const Tensor y = a.allocate_y(call.n);
  call.y = y.data_ptr();
  run(call, kernel);
  stack[0] = from(y);
}

STABLE_TORCH_LIBRARY_IMPL(qops, CPU, library) { library.impl("linear", &linear); }

}  // namespace
}  // namespace qops::cpu

// What __init__.py calls through ctypes.
#pragma GCC visibility push(default)
extern "C" {

int qops_cpu_runs(const char* path) { return qops::cpu::kernel_named(path) != nullptr; }

void qops_cpu_use(const char* path) { qops::cpu::chosen_kernel = qops::cpu::kernel_named(path); }

}  // extern "C"
#pragma GCC visibility pop
