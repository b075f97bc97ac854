// The CUDA kernels of the GEMM ops. qops/ops.py defines the schemas, and explains bad input at more length
// than the checks here do. Copies and scratch may be freed as soon as the kernels are queued, because the
// caching allocator reuses memory in stream order.
#include <bit>
#include <string_view>

#include "linear.h"
#include "torch_abi.h"

namespace qops {
namespace {

// As PackedWeight.group_size: only one power of two cuts the columns into that many groups.
int group_shift_of(std::string_view weight_type, int64_t columns, int64_t groups) {
  if (weight_type == "nvfp4") return 4;
  if (weight_type == "mxfp4") return 5;
  if (groups <= 1) return kOneGroupShift;
  return std::clamp<int>(std::bit_width(uint64_t(ceil_div(columns, groups) - 1)), 5, kOneGroupShift);
}

// The arguments that the two GEMM ops share.
struct Operands {
  Tensor x, extent, codes, scales;
  Optional zeros, offsets, channel_scales, order;
  std::string weight_type;
  Optional bias, token_scales;

  int device() const { return x.get_device_index(); }
  int64_t columns() const { return order ? order->numel() : extent.size(1); }
  bool is_empty() const { return extent.size(0) == 0 || x.numel() == 0; }

  void check_dimensions(int k_multiple) const {
    require(x.is_cuda(), "x", "is not on the weight's device");
    require(extent.dim() == 3 && scales.dim() == 2, "extent or scales", "has the wrong number of dimensions");
    require(x.dim() > 0 && x.sizes().back() == round_up<int64_t>(extent.size(1), k_multiple), "x",
            "does not have the weight's number of inputs");
  }

  template <class T, class... Sizes>
  const T* data(const char* name, Tensor& t, bool must_align, Sizes... sizes) {
    return dense_data<T>(name, t, device(), std::array{int64_t{sizes}...}, must_align);
  }

  // Checks every tensor, and describes all of the call but its format, x and y.
  Gemm describe(const Tensor& like_y) {
    const int64_t m = x.numel() / x.sizes().back(), n = extent.size(0);
    require(std::max({m, n, x.sizes().back(), columns()}) < kSizeLimit && columns() > 0, "a size",
            "is not below 2^30");
    require(is_float(like_y), "the result", "must be float16, bfloat16 or float32");
    Gemm g{.m = int(m), .n = int(n), .k = int(round_up<int64_t>(columns(), kBlockInputs))};
    g.group_shift = group_shift_of(weight_type, columns(), scales.size(0));
    g.groups = ((columns() - 1) >> g.group_shift) + 1;

    require(codes.scalar_type() == ScalarType::Int, "codes", "must be int32");
    const int chunk_inputs = weight_type.ends_with("8") ? 32 : 64;
    g.codes = data<char>("codes", codes, true, g.tiles(), g.k / chunk_inputs, kChunkBytes / 4);
    auto table = [&](const char* name, Tensor& t, bool bytes) {
      require(bytes ? element_of(t) == Element::kByte : is_float(t), name, "has the wrong dtype");
      return Table{data<char>(name, t, true, g.groups, g.padded_n()), element_of(t)};
    };
    g.scales = table("scales", scales, weight_type.ends_with("fp4"));
    require(!zeros || !offsets, "zeros and offsets", "exclude each other");
    if (zeros) g.zeros = table("zeros", *zeros, true);
    if (offsets) g.zeros = table("offsets", *offsets, false);

    g.out.type = element_of(like_y);
    if (channel_scales) {
      require(element_of(*channel_scales) == Element::kFloat, "channel_scales", "must be float32");
      g.out.channel_scales = {data<char>("channel_scales", *channel_scales, false, g.padded_n()),
                              Element::kFloat};
    }
    if (token_scales) {
      require(element_of(*token_scales) == Element::kFloat, "token_scales", "must be float32");
      g.out.token_scales = dense_data<float>("token_scales", *token_scales, device(),
                                             {x.sizes().data(), x.sizes().size() - 1}, false);
    }
    if (bias) {
      require(element_of(*bias) == g.out.type, "bias", "must have the dtype of the result");
      g.out.bias = {data<char>("bias", *bias, false, n), g.out.type};
    }
    return g;
  }

  Tensor run(Loop loop, Gemm g, const Tensor& like_y, const Gather* source) const {
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes.back() = g.n;
    Tensor y = empty(sizes, dtype_of(like_y), device());
    g.out.y = y.data_ptr();
    std::vector<Tensor> scratch;
    run_linear(loop, g, source, current_queue(device()), [&](int64_t bytes) {
      return scratch.emplace_back(empty(std::array{bytes}, aoti_torch_dtype_uint8(), device())).data_ptr();
    });
    return y;
  }
};

// The fastest decoder that is exact for these tables. "qqq" has none for 16-bit activations.
std::optional<Format> format_for_16_bits(std::string_view weight_type, const Gemm& g) {
  using enum Format;
  const bool narrow = g.scales.type == g.activation, offsets = size_of(g.zeros.type) > 1;
  if (weight_type == "int4") {
    if (narrow && !offsets) return g.group_shift >= 7 ? kInt4 : kInt4Fine;
    return narrow && (g.zeros.type == g.activation || g.zeros.type == Element::kFloat) ? kInt4Offset
                                                                                       : kInt4Wide;
  }
  if (weight_type == "int8") return narrow && !offsets ? kInt8 : kInt8Wide;
  if (weight_type == "qqq") return {};
  require(weight_type == "fp8" || weight_type == "nvfp4" || weight_type == "mxfp4", "weight_type",
          "is unknown");
  require(!g.zeros.data, "zeros and offsets", "need integer weights");
  return weight_type == "nvfp4" ? kNvfp4 : weight_type == "mxfp4" ? kMxfp4 : narrow ? kFp8 : kFp8Wide;
}

void linear(StableIValue* stack, uint64_t, uint64_t) {
  Operands a{to<Tensor>(stack[0]),   to<Tensor>(stack[1]),   to<Tensor>(stack[2]),   to<Tensor>(stack[3]),
             to<Optional>(stack[4]), to<Optional>(stack[5]), to<Optional>(stack[6]), to<Optional>(stack[7]),
             take_string(stack[8]),  to<Optional>(stack[9]), to<Optional>(stack[10])};
  auto in_python = [&] {
    call_python("_qops::linear_in_python", stack, a.x, a.extent, a.codes, a.scales, a.zeros, a.offsets,
                a.channel_scales, a.order, a.weight_type, a.bias, a.token_scales);
  };
  a.check_dimensions(1);
  require(is_float(a.x), "x", "must be float16, bfloat16 or float32");
  const DeviceGuard guard(a.device());
  const std::optional<Loop> loop = choose_loop(a.device());
  if (!loop || a.is_empty()) return in_python();

  Gemm g = a.describe(a.x);
  g.activation = element_of(a.x) == Element::kHalf ? Element::kHalf : Element::kBFloat16;
  const std::optional<Format> format = format_for_16_bits(a.weight_type, g);
  if (!format) return in_python();
  g.format = *format;

  if (!row_stride(a.x)) a.x = torch::stable::contiguous(a.x);
  Gather source{a.x.const_data_ptr(),  element_of(a.x), *row_stride(a.x), g.m,
                int(a.extent.size(1)), nullptr,         int(a.columns())};
  if (a.order) {
    require(a.order->scalar_type() == ScalarType::Int && a.columns() % 4 == 0, "order",
            "must be whole groups of int32");
    source.order = a.data<int>("order", *a.order, true, a.columns());
  }
  stack[0] = from(a.run(*loop, g, a.x, &source));
}

// Also moves scales that need not be applied group by group to the epilogue, which keeps the sums exact.
std::optional<Format> format_for_8_bits(std::string_view weight_type, Loop loop, Gemm& g) {
  using enum Format;
  const bool integers = g.activation == Element::kInt8;
  if (weight_type == "qqq" && integers && g.scales.type == Element::kHalf) return kQqq;
  if (weight_type != "int4") return {};
  if (integers && g.groups == 1 && !g.out.channel_scales.data) {
    std::swap(g.scales, g.out.channel_scales);
    return kChannelA8;
  }
  if (loop != Loop::kWgmma || g.group_shift < 7) return {};
  return integers ? kGroupA8 : kGroupFp8;
}

void linear_a8(StableIValue* stack, uint64_t, uint64_t) {
  Operands a{.x = to<Tensor>(stack[0]),
             .extent = to<Tensor>(stack[2]),
             .codes = to<Tensor>(stack[3]),
             .scales = to<Tensor>(stack[4]),
             .channel_scales = to<Optional>(stack[5]),
             .weight_type = take_string(stack[6]),
             .bias = to<Optional>(stack[7]),
             .token_scales = to<Tensor>(stack[1])};
  auto in_python = [&] {
    call_python("_qops::linear_a8_in_python", stack, a.x, *a.token_scales, a.extent, a.codes, a.scales,
                a.channel_scales, a.weight_type, a.bias);
  };
  a.check_dimensions(kRowBytes);
  const Element type = element_of(a.x);
  require(type == Element::kInt8 || type == Element::kE4m3, "x", "must be int8 or float8_e4m3fn");
  const DeviceGuard guard(a.device());
  const std::optional<Loop> loop = choose_loop(a.device());
  if (!loop || a.is_empty()) return in_python();

  Gemm g = a.describe(a.extent);
  g.activation = type;
  const std::optional<Format> format = format_for_8_bits(a.weight_type, *loop, g);
  if (!format) return in_python();
  g.format = *format;
  require(info(g.format).scales_sums || a.columns() < kExactInputs, "the weight",
          "has too many inputs for exact int32 sums");

  const std::vector<int64_t> sizes = a.x.sizes().vec();
  g.x = dense_data<char>("x", a.x, a.device(), sizes);
  g.x_stride = sizes.back();
  stack[0] = from(a.run(*loop, g, a.extent, nullptr));
}

void quantize_tokens_op(StableIValue* stack, uint64_t, uint64_t) {
  Tensor x = to<Tensor>(stack[0]);
  const auto dtype = to<ScalarType>(stack[1]);
  require(x.dim() > 0 && is_float(x), "x", "must be [..., K] of float16, bfloat16 or float32");
  const bool integers = dtype == ScalarType::Char;
  require(integers || dtype == ScalarType::Float8_e4m3fn, "dtype", "must be int8 or float8_e4m3fn");
  const int device = x.get_device_index();
  const DeviceGuard guard(device);
  if (!choose_loop(device) || x.numel() == 0)
    return call_python("_qops::quantize_tokens_in_python", stack, x, dtype);

  std::vector<int64_t> sizes = x.sizes().vec();
  const int64_t k = sizes.back(), m = x.numel() / k;
  require(std::max(m, k) < kSizeLimit, "a size", "is not below 2^30");
  const std::optional<int64_t> stride = row_stride(x);
  if (!stride || *stride % 8 != 0 || k % 8 != 0 || !is_aligned(x.const_data_ptr())) {
    x = torch::stable::contiguous(torch::stable::pad(x, {0, round_up<int64_t>(k, 8) - k}));
  }
  sizes.back() = round_up<int64_t>(k, kRowBytes);
  const Tensor codes =
      empty(sizes, integers ? aoti_torch_dtype_int8() : aoti_torch_dtype_float8_e4m3fn(), device);
  const Tensor scales = empty({sizes.data(), sizes.size() - 1}, aoti_torch_dtype_float32(), device);
  quantize_tokens({x.const_data_ptr(), element_of(x), *row_stride(x), int(m), int(x.sizes().back()),
                   element_of(codes), codes.data_ptr(), static_cast<float*>(scales.data_ptr())},
                  current_queue(device));
  stack[0] = from(codes);
  stack[1] = from(scales);
}

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) {
  library.impl("linear", &linear);
  library.impl("linear_a8", &linear_a8);
  library.impl("quantize_tokens", &quantize_tokens_op);
}

}  // namespace
}  // namespace qops

// What qops/backends/cuda.py calls through ctypes.
#pragma GCC visibility push(default)
extern "C" {

int qops_loop_runs(int loop, int device) {
  const qops::DeviceGuard guard(device);
  return qops::loop_runs(qops::Loop(loop), device);
}

void qops_force_loop(int loop) { qops::forced_loop = loop; }

void qops_set_tuning(const qops::Tuning* tuning) { qops::tuning = *tuning; }

// Returns null past the end of the loop's list.
const qops::Tile* qops_tile(int loop, size_t index) {
  const auto tiles = qops::tiles_of(qops::Loop(loop));
  return index < tiles.size() ? &tiles[index] : nullptr;
}

void qops_describe_gpu(int device, qops::Gpu* gpu) {
  const qops::DeviceGuard guard(device);
  *gpu = qops::probe_device(device).value().gpu;
}

// Writes the choices that a call would make over `tuning`. Returns 0 if what was forced there cannot run.
int qops_plan(const qops::Workload* work, qops::Tuning* tuning) {
  const auto plan = qops::make_plan(*work, *tuning);
  if (plan) *tuning = {plan->tile, plan->split, plan->stages, tuning->prefetch, plan->pair};
  return plan.has_value();
}

}  // extern "C"
#pragma GCC visibility pop
