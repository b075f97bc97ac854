// The CUDA kernel of _qops::attend. It hands the calls that it cannot serve to qops/ops/attention.py, which
// runs those that are right and explains those that are wrong.
#include <array>

#include "attention/attention.h"
#include "binding/torch_abi.h"
#include "gemm/linear.h"

namespace qops::attention {
namespace {

// The warps and the split decide the order in which the positions are summed.
constexpr Tuning kInvariantPlan{.warps = 4, .split = 4};

thread_local Tuning forced_plan;

struct Call {
  Tensor q, k, v, keys, values, spans;
  Optional sinks, cos, sin, q_norm, k_norm;
  double scale, softcap, epsilon, offset;

  std::optional<Step> describe() const {
    if (q.dim() != 4 || keys.dim() != 4 || size_of(element_of(q)) != 2) return {};
    const int64_t rows = q.size(0), heads = q.size(1), dim = q.size(3), kv_heads = keys.size(1),
                  capacity = keys.size(2);
    if (std::min({rows, heads, dim, kv_heads, capacity}) < 1 ||
        std::max(rows * heads, capacity) >= kSizeLimit)
      return {};
    if (dim % 16 != 0 || dim > kMaxDim || heads % kv_heads != 0) return {};

    bool fits = true;
    // A tensor like q whose last dimension is whole vectors.
    auto vectors = [&](const Optional& t, std::initializer_list<int64_t> sizes) -> uint4* {
      if (!t) return nullptr;
      fits &= is_here(*t) && t->scalar_type() == q.scalar_type() && std::ranges::equal(t->sizes(), sizes) &&
              t->strides().back() == 1 && is_aligned(t->const_data_ptr());
      for (int i = 0; fits && i + 1 < t->dim(); ++i) fits &= t->size(i) == 1 || t->stride(i) % 8 == 0;
      return static_cast<uint4*>(const_cast<void*>(t->const_data_ptr()));
    };
    auto heads_of = [&](const Tensor& t, int64_t count, const Optional& norm) {
      const uint4* const data = vectors(t, {rows, count, 1, dim});
      return fits ? Heads{data, t.stride(0) / 8, t.stride(1) / 8, vectors(norm, {dim})} : Heads{};
    };
    const int64_t angle_rows = cos && cos->dim() == 4 && cos->size(0) == 1 ? 1 : rows;
    Step step{.type = element_of(q),
              .rows = int(rows),
              .kv_heads = int(kv_heads),
              .group = int(heads / kv_heads),
              .dim = int(dim),
              .capacity = int(capacity),
              .q = heads_of(q, heads, q_norm),
              .k = heads_of(k, kv_heads, k_norm),
              .v = heads_of(v, kv_heads, {}),
              .keys = vectors(keys, {rows, kv_heads, capacity, dim}),
              .values = vectors(values, {rows, kv_heads, capacity, dim}),
              .spans = static_cast<const int2*>(spans.const_data_ptr()),
              .cos = vectors(cos, {angle_rows, 1, 1, dim}),
              .sin = vectors(sin, {angle_rows, 1, 1, dim}),
              .scale = float(scale),
              .softcap = float(softcap),
              .epsilon = float(epsilon),
              .offset = float(offset)};
    fits &= keys.is_contiguous() && values.is_contiguous() && cos.has_value() == sin.has_value();
    fits &= is_dense(spans, {rows, 2}) && spans.scalar_type() == ScalarType::Int && is_aligned(step.spans);
    if (fits && cos && angle_rows > 1) {
      step.angle_stride = cos->stride(0) / 8;
      fits = sin->stride(0) == cos->stride(0);
    }
    if (sinks) {
      step.sinks = {static_cast<const char*>(sinks->const_data_ptr()), element_of(*sinks)};
      fits &=
          is_dense(*sinks, {heads}) && (step.sinks.type == step.type || step.sinks.type == Element::kFloat);
    }
    return fits ? std::optional(step) : std::nullopt;
  }

  bool is_here(const Tensor& t) const { return t.is_cuda() && t.get_device_index() == q.get_device_index(); }

  bool is_dense(const Tensor& t, std::initializer_list<int64_t> sizes) const {
    return is_here(t) && std::ranges::equal(t.sizes(), sizes) && t.is_contiguous();
  }
};

void attend(StableIValue* stack, uint64_t, uint64_t) {
  const Call c{to<Tensor>(stack[0]),   to<Tensor>(stack[1]),    to<Tensor>(stack[2]),
               to<Tensor>(stack[3]),   to<Tensor>(stack[4]),    to<Tensor>(stack[5]),
               to<Optional>(stack[6]), to<Optional>(stack[7]),  to<Optional>(stack[8]),
               to<Optional>(stack[9]), to<Optional>(stack[10]), to<double>(stack[11]),
               to<double>(stack[12]),  to<double>(stack[13]),   to<double>(stack[14])};
  if (std::optional<Step> step = c.describe()) {
    const int device = c.q.get_device_index();
    const DeviceGuard guard(device);
    if (const std::optional<Loop> loop = choose_loop(device)) {
      const int64_t heads = c.q.size(1);
      const Tensor y = empty(std::array<int64_t, 4>{step->rows, 1, heads, step->dim}, dtype_of(c.q), device);
      step->y = static_cast<uint2*>(y.data_ptr());
      Plan plan = make_plan(*step, device_at(device)->gpu.sms(), loop == Loop::kWgmma,
                            batch_invariant ? kInvariantPlan : forced_plan);
      Optional shares;
      if (plan.split > 1 && !plan.clustered) {
        const int64_t floats = step->rows * heads * plan.split * step->share_size() * 4;
        shares = empty(std::array{floats}, aoti_torch_dtype_float32(), device);
        plan.shares = static_cast<float4*>(shares->data_ptr());
      }
      launch_step(*step, plan, current_queue(device));
      stack[0] = from(y);
      return;
    }
  }
  call_python("_qops::attend_in_python", stack, c.q, c.k, c.v, c.keys, c.values, c.spans, c.sinks, c.cos,
              c.sin, c.q_norm, c.k_norm, c.scale, c.softcap, c.epsilon, c.offset);
}

STABLE_TORCH_LIBRARY_IMPL(_qops, CUDA, library) { library.impl("attend", &attend); }

}  // namespace
}  // namespace qops::attention

// Overrides the plan in this thread, for tests and sweeps.
extern "C" [[gnu::visibility("default")]] void qops_force_attention_plan(int warps, int split) {
  qops::attention::forced_plan = {warps, split};
}
