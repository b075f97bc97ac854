// The CUDA kernel of _qops::marlin_linear, whose contract is in qops/ops/marlin.py. What it refuses goes
// back to Python, which either explains the mistake or converts the weight.
#include "binding/operands.h"
#include "gemm/layouts/addresses.h"
#include "gemm/linear.h"

namespace qops {
namespace {

int64_t element_bytes(const Tensor& t) { return aoti_torch_dtype_element_size(dtype_of(t)); }

// As with Operands, a tensor that lies awkwardly is replaced by a copy.
struct MarlinOperands {
  Tensor y, x;
  Optional token_scales;
  std::string weight_type;
  Tensor codes;
  Optional scales, zeros, outer_scales, order, group_index, bias;
  bool paired_rows, whole_groups;

  void run() {
    require(x.is_cuda() && x.dim() > 0 && codes.dim() == 2, "x or the codes",
            "have the wrong shape or device");
    const DeviceGuard guard(device());
    if (x.numel() == 0 && y.numel() == 0) return;
    const std::optional<Loop> loop = choose_loop(device());
    require(loop.has_value(), "the back end", "is none of the CUDA loops");

    Gemm g = describe(*loop);
    const Gather source = describe_x(g);
    // The loops write whole aligned rows, and some while others still read x.
    const bool in_place = element_of(y) == g.out.type && y.is_contiguous() &&
                          is_aligned(y.const_data_ptr()) && !overlaps_x(g, source);
    const int32_t dtype = token_scales ? aoti_torch_dtype_float16() : dtype_of(x);
    Tensor result = in_place ? y : empty(y.sizes().vec(), dtype, device());
    g.out.y = result.data_ptr();
    const int* const groups = order && group_index && g.groups > 1
                                  ? integers("g_idx", *group_index, std::array{int64_t{g.k}})
                                  : nullptr;

    std::vector<Tensor> scratch;
    auto allocate = [&](int64_t bytes) {
      return scratch.emplace_back(empty(std::array{bytes}, aoti_torch_dtype_uint8(), device())).data_ptr();
    };
    const Queue queue = current_queue(device());
    require(run_linear(*loop, {.parts = {g}}, token_scales ? nullptr : &source, queue, allocate), "no tile",
            "fits this call, or not the forced one");
    if (groups) redo_if_ragged(g, source, groups, queue);
    if (!in_place) torch::stable::copy_(y, result);
  }

 private:
  int device() const { return x.get_device_index(); }

  const int* integers(const char* name, Tensor& t, std::span<const int64_t> sizes) {
    require(t.scalar_type() == ScalarType::Int, name, "is not int32");
    return dense_data<int>(name, t, device(), sizes);
  }

  // Of any shape that has that many elements.
  Table vector(const char* name, Tensor& t, int64_t size) {
    const std::vector<int64_t> sizes = t.sizes().vec();
    require(is_float(t) && t.numel() == size, name, "has the wrong dtype or size");
    return {dense_data<char>(name, t, device(), sizes, false), element_of(t)};
  }

  Gemm describe(Loop loop) {
    const WeightType& kind =
        weight_type_named(weight_type == "fp4"              ? (outer_scales ? "nvfp4" : "mxfp4")
                          : weight_type == "qqq" && !scales ? "int4"
                                                            : std::string_view(weight_type));
    const int64_t k = codes.size(0) * kMarlinSlabInputs, n = codes.size(1) * 2 / kind.bits;
    require(k > 0 && n > 0 && k % kBlockInputs == 0 && n % kTileChannels == 0, "K or N",
            "is no multiple of 64");
    const int64_t m = x.numel() / k;
    require(x.sizes().back() == k && m > 0 && std::max({m, n, k}) < kSizeLimit, "x", "has the wrong shape");
    Gemm g{.m = int(m), .n = int(n), .k = int(k), .activation = element_of(x)};
    require(token_scales ? g.activation == Element::kInt8 : size_of(g.activation) == 2, "x",
            "is neither float16 nor bfloat16");
    g.codes = reinterpret_cast<const char*>(
        integers("the weight", codes, std::array{k / kMarlinSlabInputs, n * kind.bits / 2}));
    require(!order || whole_groups, "the act-order groups", "are ragged, as is_k_full says");
    describe_tables(g, kind);
    describe_output(g);

    const std::optional<Format> format = choose_format(kind, Layout::kMarlin, g, loop);
    require(format.has_value(), "no kernel", "takes scales of this dtype beside this x");
    g.format = *format;
    const FormatInfo f = info(g.format);
    require(scales.has_value() == (f.scale_bytes > 0), "the scales", "are missing");
    require(f.scale_bytes != 1 || g.groups * f.group_inputs == g.k, "byte scales",
            "have the wrong group size");
    require(outer_scales.has_value() == (f.x_bytes == 1 || g.format == Format::kMarlinNvfp4),
            "a global scale", "goes with NVFP4 alone");
    require(!order || (f.zeros == Zeros::kPoints && !bias), "act-order", "goes with integer weights alone");
    require(f.x_bytes == 2 || k < kExactInputs, "the weight", "has too many inputs for exact int32 sums");
    if (paired_rows && kind.group_inputs) {  // see MarlinReader::rows_at_once
      g.scales.type = Element::kHalf;
      g.groups /= 2, g.group_shift += 1;
    }
    return g;
  }

  void describe_tables(Gemm& g, const WeightType& kind) {
    require(!scales || scales->dim() == 2, "the scales", "are no matrix");
    g.group_shift = group_shift_of(kind, g.k, scales ? scales->size(0) : 1);
    g.groups = ((g.k - 1) >> g.group_shift) + 1;
    if (scales) {
      require(scales->size(0) == g.groups, "the group size", "is not a power of two from 32 up");
      // The stable ABI of torch 2.10 has no name for E8M0.
      const bool is_e4m3 = dtype_of(*scales) == aoti_torch_dtype_float8_e4m3fn();
      const bool bytes = element_bytes(*scales) == 1 && (!is_e4m3 || kind.group_inputs);
      g.scales = {dense_data<char>("the scales", *scales, device(), std::array<int64_t, 2>{g.groups, g.n}),
                  bytes ? Element::kByte : element_of(*scales)};
    }
    if (zeros) {
      require(!is_float(*zeros), "the zero points", "are floats");
      const int* const words =
          integers("the zero points", *zeros, std::array<int64_t, 2>{g.groups, g.n / 32 * kind.bits});
      g.zeros = {reinterpret_cast<const char*>(words), Element::kByte};
    }
  }

  void describe_output(Gemm& g) {
    std::vector<int64_t> sizes = x.sizes().vec();
    sizes.back() = g.n;
    require(y.is_cuda() && y.get_device_index() == device() && std::ranges::equal(y.sizes(), sizes), "y",
            "has the wrong shape or device");
    require(is_float(y), "y", "has the wrong dtype");
    g.out.type = token_scales ? Element::kHalf : g.activation;
    if (bias) g.out.bias = vector("the bias", *bias, g.n);
    if (outer_scales) g.out.channel_scales = vector("a scale", *outer_scales, token_scales ? g.n : 1);
    // A global scale of 16 bits has been multiplied to suit activations of its own type.
    const Element outer = g.out.channel_scales.type;
    require(token_scales || size_of(outer) != 2 || outer == g.activation, "the global scale",
            "is for another dtype than x has");
    if (token_scales) {
      const Table table = vector("the tokens' scales", *token_scales, g.m);
      require(table.type == Element::kFloat, "the tokens' scales", "are not float32");
      g.out.token_scales = reinterpret_cast<const float*>(table.data);
    }
  }

  // A 16-bit x is left to run_linear. An 8-bit one is in the natural order, and only needs whole rows.
  Gather describe_x(Gemm& g) {
    if (token_scales) {
      g.x_stride = round_up(g.k, kRowBytes);
      if (g.x_stride > g.k) x = torch::stable::pad(x, {0, g.x_stride - g.k});
      g.x = dense_data<char>("x", x, device(), x.sizes().vec());
    }
    if (!row_stride(x)) x = torch::stable::contiguous(x);
    const int* const inputs = order ? integers("perm", *order, std::array{int64_t{g.k}}) : nullptr;
    return {x.const_data_ptr(), g.activation, *row_stride(x), g.m, g.k, inputs, g.k};
  }

  bool overlaps_x(const Gemm& g, const Gather& source) const {
    const auto x_begin = reinterpret_cast<intptr_t>(source.x),
               y_begin = reinterpret_cast<intptr_t>(y.const_data_ptr());
    const int64_t x_bytes = ((g.m - 1) * source.x_stride + g.k) * size_of(g.activation);
    return x_begin < y_begin + int64_t{g.m} * g.n * 2 && y_begin < x_begin + x_bytes;
  }
};

void marlin_linear(StableIValue* stack, uint64_t, uint64_t) {
  MarlinOperands a{to<Tensor>(stack[0]),   to<Tensor>(stack[1]),    to<Optional>(stack[2]),
                   take_string(stack[3]),  to<Tensor>(stack[4]),    to<Optional>(stack[5]),
                   to<Optional>(stack[6]), to<Optional>(stack[7]),  to<Optional>(stack[8]),
                   to<Optional>(stack[9]), to<Optional>(stack[10]), to<bool>(stack[11]),
                   to<bool>(stack[12])};
  try {
    MarlinOperands{a}.run();
  } catch (const std::invalid_argument& refusal) {
    StableIValue longer[14];
    call_python("_qops::marlin_linear_in_python", longer, a.y, a.x, a.token_scales, a.weight_type, a.codes,
                a.scales, a.zeros, a.outer_scales, a.order, a.group_index, a.bias, a.paired_rows,
                a.whole_groups, std::string(refusal.what()));
  }
}

STABLE_TORCH_LIBRARY_IMPL(_qops, CUDA, library) { library.impl("marlin_linear", &marlin_linear); }

}  // namespace
}  // namespace qops
