// The tensors of one GEMM, checked and turned into the kernels' description of it. qops/ops/ explains bad
// input at more length; the checks here are what keeps a kernel inside its memory.
#pragma once

#include <algorithm>
#include <bit>
#include <string_view>

#include "binding/torch_abi.h"
#include "formats/choice.h"

namespace qops {

inline const WeightType& weight_type_named(std::string_view name) {
  const WeightType* const found = std::ranges::find(kWeightTypes, name, &WeightType::name);
  require(found != std::end(kWeightTypes), "weight_type", "is unknown");
  return *found;
}

// As PackedWeight.group_size: only one power of two cuts the columns into that many groups.
inline int group_shift_of(const WeightType& type, int64_t columns, int64_t groups) {
  if (type.group_inputs) return std::countr_zero(unsigned(type.group_inputs));
  if (groups <= 1) return kOneGroupShift;
  return std::clamp<int>(std::bit_width(uint64_t(ceil_div(columns, groups) - 1)), 5, kOneGroupShift);
}

// A tensor that lies awkwardly is replaced by a copy, which may be freed as soon as the kernels are queued:
// the caching allocator reuses memory in stream order.
struct Operands {
  Tensor x, extent, codes, scales;
  Optional zeros, offsets, channel_scales, order;
  std::string weight_type;
  Optional bias, token_scales;
  bool packed_tokens = false;  // x has 8 bits, as quantize_tokens returns it
  int experts = 0;             // if there are any, the first axis of the bias and of all the weight's tensors

  int device() const { return x.get_device_index(); }
  int64_t inputs() const { return extent.size(extent.dim() - 2); }
  int64_t columns() const { return order ? order->numel() / std::max(experts, 1) : inputs(); }
  const Tensor& like_y() const { return packed_tokens ? extent : x; }

  // All but y, and a 16-bit x. Empty if no kernel of that loop serves the call.
  std::optional<Gemm> describe(Loop loop) {
    require(extent.dim() == 3 && scales.dim() == 2, "extent or scales", "has the wrong number of dimensions");
    const int64_t n = extent.size(0),
                  width = round_up<int64_t>(extent.size(1), packed_tokens ? kRowBytes : 1);
    require(x.dim() > 0 && x.sizes().back() == width, "x", "does not have the weight's number of inputs");
    const Element type = element_of(x), result = packed_tokens ? element_of(extent) : type;
    require(size_of(result) > 1, "the result", "must be float16, bfloat16 or float32");
    require(!packed_tokens || type == Element::kInt8 || type == Element::kE4m3, "x",
            "must be int8 or float8_e4m3fn");
    if (n == 0 || x.numel() == 0 || columns() == 0) return {};

    const int64_t m = x.numel() / width;
    require(std::max({m, n, width, columns()}) < kSizeLimit, "a size", "is not below 2^30");
    Gemm g{.m = int(m), .n = int(n), .k = int(round_up<int64_t>(columns(), kBlockInputs))};
    g.activation = type == Element::kFloat ? Element::kBFloat16 : type;
    const WeightType& kind = weight_type_named(weight_type);
    describe_weight(g, kind);
    describe_output(g, result);
    const std::optional<Format> format = choose_format(kind, Layout::kPacked, g, loop);
    if (!format || (format == Format::kQqq && !channel_scales)) return {};
    g.format = *format;
    if (info(g.format).scales == Scales::kChannel) {
      if (channel_scales) return {};  // the epilogue has room for one table
      std::swap(g.scales, g.out.channel_scales);
    }
    if (info(g.format).scales_x_groups()) std::swap(g.x_scales, g.out.token_scales);
    if (packed_tokens) {
      require(type != Element::kInt8 || info(g.format).scales_sums || columns() < kExactInputs, "the weight",
              "has too many inputs for exact int32 sums");
      g.x = dense_data<char>("x", x, device(), x.sizes().vec());
      g.x_stride = width;
    }
    return g;
  }

  // A stack of experts, without m, x and y. Their results go only to scratch, so n can be whole tiles.
  std::optional<Gemm> describe_stack(Loop loop) {
    require(extent.dim() == 4 && extent.size(0) == experts && scales.dim() == 3, "extent or scales",
            "is not that of a stack of these experts");
    const int64_t n = extent.size(1), padded = round_up<int64_t>(n, kTileChannels);
    if (n == 0 || columns() == 0 || std::max(experts * padded, columns()) >= kSizeLimit) return {};
    Gemm g{
        .n = int(padded), .k = int(round_up<int64_t>(columns(), kBlockInputs)), .activation = element_of(x)};
    if (bias && padded > n) bias = torch::stable::pad(*bias, {0, padded - n});
    const WeightType& kind = weight_type_named(weight_type);
    describe_weight(g, kind);
    describe_output(g, g.activation);
    const std::optional<Format> format = choose_format(kind, Layout::kPacked, g, loop);
    if (!format) return {};
    g.format = *format;
    return g;
  }

  const int* order_data() {
    if (!order) return nullptr;
    require(order->scalar_type() == ScalarType::Int && columns() % 4 == 0, "order",
            "must be whole groups of int32");
    return data<int>("order", *order, true, columns());
  }

  // A 16-bit or float32 x.
  Gather describe_source(const Gemm& g) {
    if (!row_stride(x)) x = torch::stable::contiguous(x);
    return {x.const_data_ptr(), element_of(x), *row_stride(x), g.m,
            int(inputs()),      order_data(),  int(columns())};
  }

  Tensor allocate_y(Gemm& g) const {
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes.back() = g.n;
    Tensor y = empty(sizes, dtype_of(like_y()), device());
    g.out.y = y.data_ptr();
    return y;
  }

 private:
  template <class T, class... Sizes>
  const T* data(const char* name, Tensor& t, bool must_align, Sizes... sizes) {
    const std::array<int64_t, 1 + sizeof...(Sizes)> stacked{experts, sizes...};
    return dense_data<T>(name, t, device(), std::span(stacked).subspan(experts == 0), must_align);
  }

  void describe_weight(Gemm& g, const WeightType& kind) {
    g.group_shift = group_shift_of(kind, columns(), scales.size(experts > 0));
    g.groups = ((columns() - 1) >> g.group_shift) + 1;
    require(codes.scalar_type() == ScalarType::Int, "codes", "must be int32");
    const int chunk_inputs = 256 / kind.bits;
    g.codes = data<char>("codes", codes, true, g.tiles(), g.k / chunk_inputs, kChunkBytes / 4);

    auto table = [&](const char* name, Tensor& t, bool bytes) {
      const Element type = element_of(t);
      require(bytes ? type == Element::kByte : size_of(type) > 1, name, "has the wrong dtype");
      return Table{data<char>(name, t, true, g.groups, g.padded_n()), type};
    };
    g.scales = table("scales", scales, kind.group_inputs > 0);
    require(!zeros || !offsets, "zeros and offsets", "exclude each other");
    require(kind.has_zeros || !(zeros || offsets), "zeros and offsets", "need integer weights");
    if (zeros) g.zeros = table("zeros", *zeros, true);
    if (offsets) g.zeros = table("offsets", *offsets, false);
  }

  void describe_output(Gemm& g, Element type) {
    g.out.type = type;
    if (channel_scales) {
      require(element_of(*channel_scales) == Element::kFloat, "channel_scales", "must be float32");
      g.out.channel_scales = {data<char>("channel_scales", *channel_scales, false, g.padded_n()),
                              Element::kFloat};
    }
    if (token_scales) {
      require(element_of(*token_scales) == Element::kFloat, "token_scales", "must be float32");
      std::vector<int64_t> sizes = x.sizes().vec();
      if (packed_tokens && token_scales->dim() == x.dim()) {
        g.x_groups = sizes.back() /= kRowBytes;
      } else {
        sizes.pop_back();
      }
      g.out.token_scales = dense_data<float>("token_scales", *token_scales, device(), sizes, false);
    }
    if (bias) {
      require(element_of(*bias) == type, "bias", "must have the dtype of the result");
      g.out.bias = {data<char>("bias", *bias, false, g.n), type};
    }
  }
};

}  // namespace qops
