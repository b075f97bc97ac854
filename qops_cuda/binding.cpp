// The CUDA kernel of qops::linear, on PyTorch's stable ABI. It is the only file that sees torch headers.
// qops/ops.py defines the schema, and explains bad input at more length than the checks here do.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <string_view>
#include <vector>

#include "linear.h"

namespace qops {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::detail::from;
using torch::stable::detail::to;
using Optional = std::optional<Tensor>;

// The positions of the op's arguments on the stack.
enum {
  kX,
  kExtent,
  kCodes,
  kScales,
  kZeros,
  kOffsets,
  kChannelScales,
  kOrder,
  kWeightType,
  kBias,
  kTokenScales
};

constexpr int64_t kSizeLimit = 1 << 30;

void require(bool ok, const char* name, const char* complaint) {
  if (!ok) throw std::invalid_argument(std::string("qops::linear: ") + name + " " + complaint);
}

Element element_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case ScalarType::Byte: return Element::kByte;
    case ScalarType::Half: return Element::kHalf;
    case ScalarType::BFloat16: return Element::kBFloat16;
    case ScalarType::Float: return Element::kFloat;
    default: return Element::kNone;
  }
}

bool is_float(const Tensor& t) { return size_of(element_of(t)) > 1; }

bool is_aligned(const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; }

// The header's conversion to std::string leaks a copy on every call.
std::string take_string(StableIValue value) {
  const auto handle = to<StringHandle>(value);
  const char* text;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
  std::string copy = text;
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return copy;
}

Tensor empty(std::span<const int64_t> sizes, int32_t dtype, int device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int i = std::ssize(sizes) - 2; i >= 0; --i)
    strides[i] = strides[i + 1] * std::max<int64_t>(sizes[i + 1], 1);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cuda(), device, &handle));
  return Tensor(handle);
}

// The distance between the rows of x as a matrix, if it is one with adjacent columns.
std::optional<int64_t> row_stride(const Tensor& x) {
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

// The fastest decoder that is exact for these tables.
Format format_of(std::string_view weight_type, const Gemm& g) {
  using enum Format;
  const bool narrow = g.scales.type == g.activation, offsets = size_of(g.zeros.type) > 1;
  if (weight_type == "int4") {
    if (narrow && !offsets) return g.group_shift >= 7 ? kInt4 : kInt4Fine;
    return narrow && (g.zeros.type == g.activation || g.zeros.type == Element::kFloat) ? kInt4Offset
                                                                                       : kInt4Wide;
  }
  if (weight_type == "int8") return narrow && !offsets ? kInt8 : kInt8Wide;
  require(!g.zeros.data, "zeros and offsets", "need integer weights");
  if (weight_type == "fp8") return narrow ? kFp8 : kFp8Wide;
  require(weight_type == "nvfp4" || weight_type == "mxfp4", "weight_type", "is unknown");
  return weight_type == "nvfp4" ? kNvfp4 : kMxfp4;
}

// As PackedWeight.group_size: only one power of two cuts the columns into that many groups.
int group_shift_of(std::string_view weight_type, int64_t columns, int64_t groups) {
  if (weight_type == "nvfp4") return 4;
  if (weight_type == "mxfp4") return 5;
  return groups <= 1
             ? kOneGroupShift
             : std::clamp<int>(std::bit_width(uint64_t(ceil_div(columns, groups) - 1)), 5, kOneGroupShift);
}

// One call. It keeps alive whatever it allocates or copies until the kernels are queued, after which the
// caching allocator's stream order protects them.
class Call {
 public:
  explicit Call(StableIValue* stack)
      : x_(to<Tensor>(stack[kX])),
        extent_(to<Tensor>(stack[kExtent])),
        codes_(to<Tensor>(stack[kCodes])),
        scales_(to<Tensor>(stack[kScales])),
        zeros_(to<Optional>(stack[kZeros])),
        offsets_(to<Optional>(stack[kOffsets])),
        channel_scales_(to<Optional>(stack[kChannelScales])),
        order_(to<Optional>(stack[kOrder])),
        weight_type_(take_string(stack[kWeightType])),
        bias_(to<Optional>(stack[kBias])),
        token_scales_(to<Optional>(stack[kTokenScales])),
        device_(x_.get_device_index()) {}

  Tensor run() {
    require(x_.is_cuda(), "x", "is not on the weight's device");
    require(is_float(x_), "x", "must be float16, bfloat16 or float32");
    require(extent_.dim() == 3 && scales_.dim() == 2, "extent or scales",
            "has the wrong number of dimensions");
    const int64_t n = extent_.size(0), k = extent_.size(1);
    require(x_.dim() > 0 && x_.sizes().back() == k, "x", "does not have the weight's number of inputs");
    const torch::stable::accelerator::DeviceGuard guard(device_);
    const std::optional<Loop> loop = choose_loop(device_);
    if (!loop || n == 0 || x_.numel() == 0) return in_python();

    const int64_t m = x_.numel() / k, columns = order_ ? order_->numel() : k;
    require(std::max({m, n, k, columns}) < kSizeLimit && columns > 0, "a size", "is not below 2^30");
    Gemm g = describe_weight(n, columns);
    g.m = m;

    std::vector<int64_t> y_sizes = x_.sizes().vec();
    if (token_scales_) {
      require(token_scales_->scalar_type() == ScalarType::Float, "token_scales", "must be float32");
      g.out.token_scales =
          data<float>("token_scales", *token_scales_, {y_sizes.data(), y_sizes.size() - 1}, false);
    }
    if (bias_) {
      require(bias_->scalar_type() == x_.scalar_type(), "bias", "must have the dtype of x");
      g.out.bias = data<void>("bias", *bias_, std::array{n}, false);
    }
    if (order_) {
      require(order_->scalar_type() == ScalarType::Int && columns % 4 == 0, "order",
              "must be whole groups of int32");
    }
    if (!row_stride(x_)) x_ = torch::stable::contiguous(x_);
    const Gather source{x_.const_data_ptr(),
                        element_of(x_),
                        *row_stride(x_),
                        g.m,
                        int(k),
                        order_ ? data<int>("order", *order_, std::array{columns}) : nullptr,
                        int(columns)};

    int32_t dtype;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x_.get(), &dtype));
    y_sizes.back() = n;
    Tensor y = empty(y_sizes, dtype, device_);
    g.out.y = y.data_ptr();
    g.out.type = source.type;

    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream));
    std::vector<Tensor> scratch;
    run_linear(*loop, g, source, Queue{device_, static_cast<cudaStream_t>(stream)}, [&](int64_t bytes) {
      return scratch.emplace_back(empty(std::array{bytes}, aoti_torch_dtype_uint8(), device_)).data_ptr();
    });
    return y;
  }

 private:
  Gemm describe_weight(int64_t n, int64_t columns) {
    Gemm g{.n = int(n), .k = int(round_up<int64_t>(columns, kBlockInputs))};
    g.group_shift = group_shift_of(weight_type_, columns, scales_.size(0));
    g.groups = ((columns - 1) >> g.group_shift) + 1;
    g.activation = element_of(x_) == Element::kHalf ? Element::kHalf : Element::kBFloat16;

    auto table = [&](const char* name, Tensor& t, bool bytes) {
      require(bytes ? element_of(t) == Element::kByte : is_float(t), name, "has the wrong dtype");
      return Table{data<char>(name, t, std::array<int64_t, 2>{g.groups, g.padded_n()}), element_of(t)};
    };
    g.scales = table("scales", scales_, weight_type_.ends_with("fp4"));
    require(!zeros_ || !offsets_, "zeros and offsets", "exclude each other");
    if (zeros_) g.zeros = table("zeros", *zeros_, true);
    if (offsets_) g.zeros = table("offsets", *offsets_, false);
    g.format = format_of(weight_type_, g);

    require(codes_.scalar_type() == ScalarType::Int, "codes", "must be int32");
    g.codes =
        data<char>("codes", codes_,
                   std::array<int64_t, 3>{g.tiles(), g.k / info(g.format).chunk_inputs(), kChunkBytes / 4});
    if (channel_scales_) {
      require(element_of(*channel_scales_) == Element::kFloat, "channel_scales", "must be float32");
      g.out.channel_scales =
          data<float>("channel_scales", *channel_scales_, std::array<int64_t, 1>{g.padded_n()}, false);
    }
    return g;
  }

  // The data of a tensor that must have these sizes. One that lies awkwardly is replaced by a copy.
  template <class T>
  const T* data(const char* name, Tensor& t, std::span<const int64_t> sizes, bool must_align = true) {
    require(t.is_cuda() && t.get_device_index() == device_, name, "is not on the device of x");
    require(std::ranges::equal(t.sizes(), sizes), name, "has the wrong shape");
    if (!t.is_contiguous()) t = torch::stable::contiguous(t);
    if (must_align && !is_aligned(t.const_data_ptr())) t = torch::stable::clone(t);
    return static_cast<const T*>(t.const_data_ptr());
  }

  Tensor in_python() const {
    StableIValue stack[] = {from(x_),           from(extent_),  from(codes_),          from(scales_),
                            from(zeros_),       from(offsets_), from(channel_scales_), from(order_),
                            from(weight_type_), from(bias_),    from(token_scales_)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("_qops::linear_in_python", "", stack, TORCH_ABI_VERSION));
    return to<Tensor>(stack[0]);
  }

  Tensor x_, extent_, codes_, scales_;
  Optional zeros_, offsets_, channel_scales_, order_;
  std::string weight_type_;
  Optional bias_, token_scales_;
  int device_;
};

void linear(StableIValue* stack, uint64_t, uint64_t) { stack[0] = from(Call(stack).run()); }

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) { library.impl("linear", &linear); }

}  // namespace
}  // namespace qops

// What qops/backends/cuda.py calls through ctypes.
#pragma GCC visibility push(default)
extern "C" {

int qops_loop_runs(int loop, int device) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  return qops::loop_runs(qops::Loop(loop), device);
}

void qops_force_loop(int loop) { qops::forced_loop = loop; }

void qops_set_tuning(const qops::Tuning* tuning) { qops::tuning = *tuning; }

// Returns null past the end of the loop's list.
const qops::Tile* qops_tile(int loop, size_t index) {
  const auto tiles = qops::tiles_of(qops::Loop(loop));
  return index < tiles.size() ? &tiles[index] : nullptr;
}

// Writes the choices that a call would make over `tuning`. Returns 0 if what was forced there cannot run.
int qops_plan(const qops::Workload* work, qops::Tuning* tuning) {
  const auto plan = qops::make_plan(*work, *tuning);
  if (plan) *tuning = {plan->tile, plan->split, plan->stages, plan->prefetch, plan->flags};
  return plan.has_value();
}

}  // extern "C"
#pragma GCC visibility pop
