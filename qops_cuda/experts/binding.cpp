// The CUDA kernel of qops::experts, whose schema is in qops/ops/experts.py. It hands what it cannot serve to
// its twin in Python.
#include "binding/operands.h"
#include "experts/experts.h"

namespace qops {
namespace {

// From the eight arguments of a weight, and its bias.
Operands take_stack(const Tensor& x, StableIValue* arguments) {
  return {x,
          to<Tensor>(arguments[0]),
          to<Tensor>(arguments[1]),
          to<Tensor>(arguments[2]),
          to<Optional>(arguments[3]),
          to<Optional>(arguments[4]),
          to<Optional>(arguments[5]),
          to<Optional>(arguments[6]),
          take_string(arguments[7]),
          to<Optional>(arguments[8])};
}

struct Call {
  Tensor x, ids, weights;
  Operands gate_up, down;
  std::string activation;
  double alpha, limit, up_offset;
  bool weighs_input;

  // Empty if no kernel serves the call.
  Optional run() {
    require(x.is_cuda() && x.dim() > 0 && ids.dim() == x.dim(), "x",
            "must be [..., H] beside ids of [..., k]");
    require(gate_up.extent.dim() == 4 && down.extent.dim() == 4, "the weights", "must be stacks");
    const int device = x.get_device_index();
    const DeviceGuard guard(device);
    const std::optional<Loop> loop = choose_loop(device);
    const int64_t experts = down.extent.size(0), size = down.extent.size(1), width = down.inputs();
    const bool has_gate = gate_up.extent.size(1) == 2 * width;
    require(
        x.sizes().back() == size && gate_up.inputs() == size && (has_gate || gate_up.extent.size(1) == width),
        "x and the weights", "do not fit together");
    const bool fits = experts > 0 && experts <= kMaxExperts && ids.numel() > 0 && ids.numel() < kSizeLimit;
    if (!loop || !fits || size_of(element_of(x)) != 2 || !is_float(weights)) return {};

    gate_up.experts = down.experts = experts;
    const std::optional<Gemm> first = gate_up.describe_stack(*loop), second = down.describe_stack(*loop);
    if (!first || !second) return {};
    if (!row_stride(x)) x = torch::stable::contiguous(x);
    const Tensor y = empty(x.sizes().vec(), dtype_of(x), device);
    Experts e{.routing = describe_routing(device),
              .type = element_of(x),
              .x = x.const_data_ptr(),
              .x_stride = *row_stride(x),
              .y = y.data_ptr(),
              .channels = int(size),
              .gate_up = *first,
              .down = *second,
              .gate_up_columns = {gate_up.order_data(), int(size), int(gate_up.columns())},
              .down_columns = {down.order_data(), int(width), int(down.columns())},
              .has_gate = has_gate};
    describe_activation(e);
    require(run_experts(*loop, e, current_queue(device), Scratch{device}), "no tile",
            "fits this call, or not the forced one");
    return y;
  }

  Routing describe_routing(int device) {
    const bool is_long = ids.scalar_type() == ScalarType::Long;
    require(is_long || ids.scalar_type() == ScalarType::Int, "topk_ids", "must be int32 or int64");
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes.back() = ids.sizes().back();
    return {.ids = dense_data<int>("topk_ids", ids, device, sizes, false),
            .id_words = is_long ? 2 : 1,
            .weights = {dense_data<char>("topk_weights", weights, device, sizes, false), element_of(weights)},
            .pairs = int(ids.numel()),
            .slots = int(sizes.back()),
            .experts = down.experts,
            .weighs_input = weighs_input};
  }

  void describe_activation(Experts& e) const {
    require(limit > 0, "limit", "must be positive");
    e.gate = {activation == "silu" ? Gate{float(alpha)} : kGeluTanh, float(limit), float(up_offset)};
    e.activation = activation == "gelu"    ? Activation::kGelu
                   : activation == "relu"  ? Activation::kRelu
                   : activation == "relu2" ? Activation::kSquaredRelu
                                           : Activation::kSigmoid;
    require(e.activation != Activation::kSigmoid || activation == "silu" || activation == "gelu_tanh",
            "activation", "is unknown");
  }
};

void experts(StableIValue* stack, uint64_t, uint64_t) {
  const auto x = to<Tensor>(stack[0]);
  Call call{x,
            to<Tensor>(stack[1]),
            to<Tensor>(stack[2]),
            take_stack(x, stack + 3),
            take_stack(x, stack + 12),
            take_string(stack[21]),
            to<double>(stack[22]),
            to<double>(stack[23]),
            to<double>(stack[24]),
            to<bool>(stack[25])};
  const Optional first_bias = call.gate_up.bias, second_bias = call.down.bias;  // `run` may pad them
  if (const Optional y = call.run()) {
    stack[0] = from(*y);
    return;
  }
  const Operands &a = call.gate_up, &b = call.down;
  call_python("_qops::experts_in_python", stack, x, call.ids, call.weights,  //
              a.extent, a.codes, a.scales, a.zeros, a.offsets, a.channel_scales, a.order, a.weight_type,
              first_bias, b.extent, b.codes, b.scales, b.zeros, b.offsets, b.channel_scales, b.order,
              b.weight_type, second_bias, call.activation, call.alpha, call.limit, call.up_offset,
              call.weighs_input);
}

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) { library.impl("experts", &experts); }

STABLE_TORCH_LIBRARY_IMPL(_qops, CUDA, library) { library.impl("experts", &experts); }

}  // namespace
}  // namespace qops
