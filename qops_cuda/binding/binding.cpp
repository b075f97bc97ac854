// The CUDA kernels of the GEMM ops, whose schemas are in qops/ops/. Each hands what it cannot serve to its
// twin in Python.
#include <utility>

#include "binding/operands.h"
#include "gemm/linear.h"

namespace qops {
namespace {

// Runs weights that share x in one launch. Returns their results, or nothing if that cannot be done.
std::vector<Tensor> run(std::span<Operands> weights, Gate gate = {}) {
  Operands& first = weights.front();
  require(first.x.is_cuda(), "x", "is not on the weight's device");
  const int device = first.device();
  const DeviceGuard guard(device);
  const std::optional<Loop> loop = choose_loop(device);
  if (!loop || (weights.size() > 1 && loop != Loop::kWgmma)) return {};

  Gemms all{.count = int(weights.size()), .gate = gate};
  auto kind = [](const Gemm& g) {
    return std::tuple(g.format, g.k, g.groups, g.group_shift, g.scales.type, g.zeros.type, g.out.type);
  };
  for (int part = 0; part < all.count; ++part) {
    const std::optional<Gemm> g = weights[part].describe(*loop);
    if (!g || (g->activation == Element::kE4m3 && !device_at(device)->multiplies_e4m3)) return {};
    all.parts[part] = *g;
    if (kind(*g) != kind(all.parts[0]) || (gate.is_on() && g->n != all.parts[0].n)) return {};
  }

  const Gather source = first.packed_tokens ? Gather{} : first.describe_source(all.parts[0]);
  std::vector<Tensor> results;
  for (int part = 0; part < (gate.is_on() ? 1 : all.count); ++part)
    results.push_back(weights[part].allocate_y(all.parts[part]));
  if (run_linear(*loop, all, first.packed_tokens ? nullptr : &source, current_queue(device), Scratch{device}))
    return results;
  require(all.count > 1, "no tile", "fits this call, or not the forced one");
  return {};
}

void linear(StableIValue* stack, uint64_t, uint64_t) {
  Operands a{to<Tensor>(stack[0]),   to<Tensor>(stack[1]),   to<Tensor>(stack[2]),   to<Tensor>(stack[3]),
             to<Optional>(stack[4]), to<Optional>(stack[5]), to<Optional>(stack[6]), to<Optional>(stack[7]),
             take_string(stack[8]),  to<Optional>(stack[9]), to<Optional>(stack[10])};
  if (const auto y = run({&a, 1}); !y.empty()) {
    stack[0] = from(y[0]);
  } else {
    call_python("_qops::linear_in_python", stack, a.x, a.extent, a.codes, a.scales, a.zeros, a.offsets,
                a.channel_scales, a.order, a.weight_type, a.bias, a.token_scales);
  }
}

void linear_a8(StableIValue* stack, uint64_t, uint64_t) {
  Operands a{.x = to<Tensor>(stack[0]),
             .extent = to<Tensor>(stack[2]),
             .codes = to<Tensor>(stack[3]),
             .scales = to<Tensor>(stack[4]),
             .channel_scales = to<Optional>(stack[5]),
             .weight_type = take_string(stack[6]),
             .bias = to<Optional>(stack[7]),
             .token_scales = to<Tensor>(stack[1]),
             .packed_tokens = true};
  if (const auto y = run({&a, 1}); !y.empty()) {
    stack[0] = from(y[0]);
  } else {
    call_python("_qops::linear_a8_in_python", stack, a.x, *a.token_scales, a.extent, a.codes, a.scales,
                a.channel_scales, a.weight_type, a.bias);
  }
}

Gate gate_named(std::string_view name) {
  if (name == "silu") return kSilu;
  if (name == "gelu_tanh") return kGeluTanh;
  require(name.empty(), "gate", "is unknown");
  return {};
}

void linear_many(StableIValue* stack, uint64_t, uint64_t) {
  using List = std::vector<Tensor>;
  const auto x = to<Tensor>(stack[0]);
  const auto token_scales = to<Optional>(stack[1]);
  const List extents = to<List>(stack[2]), codes = to<List>(stack[3]), scales = to<List>(stack[4]);
  const List zeros = to<List>(stack[5]), channel_scales = to<List>(stack[6]), biases = to<List>(stack[7]);
  const std::string weight_type = take_string(stack[8]), gate = take_string(stack[9]);
  const size_t count = extents.size();
  require(count >= 2 && count <= (gate.empty() ? kMaxParts : 2), "extents",
          "must name two or three weights, and two for a gate");

  std::vector<Operands> weights;
  for (size_t i = 0; i < count; ++i) {
    auto entry = [&](const List& list) { return list.empty() ? Optional{} : list.at(i); };
    Operands& a = weights.emplace_back(Operands{x,
                                                extents[i],
                                                codes.at(i),
                                                scales.at(i),
                                                entry(zeros),
                                                {},
                                                entry(channel_scales),
                                                {},
                                                weight_type,
                                                entry(biases),
                                                token_scales,
                                                token_scales.has_value()});
    if (a.zeros && is_float(*a.zeros)) std::swap(a.zeros, a.offsets);
  }
  if (const List results = run(weights, gate_named(gate)); !results.empty()) {
    stack[0] = from(results);
  } else {
    call_python("_qops::linear_many_in_python", stack, x, token_scales, extents, codes, scales, zeros,
                channel_scales, biases, weight_type, gate);
  }
}

// Leaves the values and the scales on the stack. Returns false if the library cannot serve the call.
bool quantize(StableIValue* stack, Tensor x, ScalarType dtype, float static_scale = 0,
              bool in_groups = false) {
  require(x.dim() > 0 && is_float(x), "x", "must be [..., K] of float16, bfloat16 or float32");
  const bool integers = dtype == ScalarType::Char;
  require(integers || dtype == ScalarType::Float8_e4m3fn, "dtype", "must be int8 or float8_e4m3fn");
  const int device = x.get_device_index();
  const DeviceGuard guard(device);
  if (!choose_loop(device) || x.numel() == 0) return false;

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
  sizes.back() /= kRowBytes;
  const Tensor scales = empty({sizes.data(), sizes.size() - !in_groups}, aoti_torch_dtype_float32(), device);
  quantize_tokens(
      {x.const_data_ptr(), element_of(x), *row_stride(x), int(m), int(x.sizes().back()), element_of(codes),
       codes.data_ptr(), static_cast<float*>(scales.data_ptr()), static_scale, in_groups},
      current_queue(device));
  stack[0] = from(codes);
  stack[1] = from(scales);
  return true;
}

void quantize_tokens_op(StableIValue* stack, uint64_t, uint64_t) {
  const auto x = to<Tensor>(stack[0]);
  const auto dtype = to<ScalarType>(stack[1]);
  if (!quantize(stack, x, dtype)) call_python("_qops::quantize_tokens_in_python", stack, x, dtype);
}

void quantize_scaled_op(StableIValue* stack, uint64_t, uint64_t) {
  const auto x = to<Tensor>(stack[0]);
  const auto dtype = to<ScalarType>(stack[1]);
  const std::string scaling = take_string(stack[2]);
  const auto scale = to<double>(stack[3]);
  const bool is_static = scaling == "static" && scale >= 0x1p-60 && scale <= 0x1p60;
  const bool in_groups = scaling == "group";
  if (!(is_static || in_groups) || !quantize(stack, x, dtype, is_static ? scale : 0, in_groups))
    call_python("_qops::quantize_scaled_in_python", stack, x, dtype, scaling, scale);
}

void rms_norm_op(StableIValue* stack, uint64_t, uint64_t) {
  Tensor x = to<Tensor>(stack[0]), weight = to<Tensor>(stack[2]);
  Optional residual = to<Optional>(stack[1]);
  const double epsilon = to<double>(stack[3]), offset = to<double>(stack[4]);
  require(x.is_cuda() && x.dim() > 0, "x", "must be [..., K] on the weight's device");
  const std::vector<int64_t> sizes = x.sizes().vec();
  const int64_t k = sizes.back();
  const int device = x.get_device_index();
  const DeviceGuard guard(device);
  const Element type = element_of(x);
  const bool alike = element_of(weight) == type && (!residual || element_of(*residual) == type);
  const bool fits = x.numel() > 0 && x.numel() / k < kSizeLimit && k % 8 == 0 && k <= kMaxNormInputs;
  if (!choose_loop(device) || size_of(type) != 2 || !alike || !fits)
    return call_python("_qops::rms_norm_in_python", stack, x, residual, weight, epsilon, offset);

  std::vector<Tensor> results{empty(sizes, dtype_of(x), device)};
  if (residual) results.push_back(empty(sizes, dtype_of(x), device));
  rms_norm({dense_data<char>("x", x, device, sizes),
            residual ? dense_data<char>("residual", *residual, device, sizes) : nullptr,
            dense_data<char>("weight", weight, device, std::array{k}), results[0].data_ptr(),
            residual ? results[1].data_ptr() : nullptr, type, int(x.numel() / k), int(k), float(epsilon),
            float(offset)},
           current_queue(device));
  stack[0] = from(results);
}

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) {
  library.impl("linear", &linear);
  library.impl("linear_a8", &linear_a8);
  library.impl("quantize_tokens", &quantize_tokens_op);
  library.impl("quantize_scaled", &quantize_scaled_op);
}

STABLE_TORCH_LIBRARY_IMPL(_qops, CUDA, library) {
  library.impl("linear", &linear);
  library.impl("linear_a8", &linear_a8);
  library.impl("linear_many", &linear_many);
  library.impl("rms_norm", &rms_norm_op);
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

int qops_take_out_of_memory() { return std::exchange(qops::out_of_memory, false); }

void qops_force_loop(int loop) { qops::forced_loop = loop; }

void qops_set_batch_invariant(int on) { qops::batch_invariant = on; }

void qops_set_tuning(const qops::Tuning* tuning) { qops::tuning = *tuning; }

// Returns 0 past the end of the loop's list.
int qops_describe_tile(int loop, int index, int (*sizes)[3]) {
  const auto tiles = qops::tiles_of(qops::Loop(loop));
  if (index >= std::ssize(tiles)) return 0;
  std::ranges::copy(std::array{tiles[index].tokens, tiles[index].channels(), tiles[index].inputs()}, *sizes);
  return 1;
}

// Of the gate and up GEMM or of the down GEMM, for `pairs` rows of a block with these sizes.
void qops_plan_experts(int loop, int pairs, const int (*sizes)[3], const qops::Gpu* gpu, int is_down,
                       qops::Tuning* choice) {
  const auto [experts, size, width] = *sizes;
  const bool gated = qops::Loop(loop) == qops::Loop::kWgmma;
  qops::Workload down{qops::Loop(loop), qops::Format::kInt4, pairs, {size}, width, false, true, *gpu};
  down.experts = experts;
  qops::Workload gate_up = down;
  gate_up.n[0] = gated ? width : 2 * width, gate_up.n[1] = gated ? width : 0, gate_up.k = size;
  gate_up.gated = gated, gate_up.follows_pass = true;
  const qops::Plan plan = qops::plan_experts({gate_up, down}, {}).value()[is_down];
  *choice = {plan.tile, plan.split, plan.stages};
}

// Describes the head or the tail. Returns 0 if there is no such launch.
int qops_plan(int loop, int m, int n, int k, const qops::Gpu* gpu, int is_tail, qops::Tuning* choice) {
  const auto [head, tail] =
      qops::make_schedule({qops::Loop(loop), qops::Format::kInt4, m, {n}, k, false, true, *gpu}, {}).value();
  const auto plan = is_tail ? tail : head;
  if (plan)
    *choice = {plan->tile, plan->split,         plan->stages, plan->prefetch,
               plan->pair, plan->channel_tiles, plan->mail};
  return plan.has_value();
}

}  // extern "C"
#pragma GCC visibility pop
