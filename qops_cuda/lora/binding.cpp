// The CUDA kernels of qops::lora and _qops::lora_at. They take the calls that the fused kernel suits and hand
// all others to qops/ops/lora.py, which serves those that are large or lie awkwardly, and explains those that
// are wrong.
#include <array>

#include "binding/torch_abi.h"
#include "gemm/linear.h"
#include "lora/lora.h"
#include "runtime/context.h"

namespace qops::lora {
namespace {

using Tensors = std::vector<Tensor>;
using Sizes = std::span<const int64_t>;

// Long jobs need Hopper's shared memory. Elsewhere, Triton's larger tiles read the factors less often.
constexpr int kMaxPortableRows = 1024;

// The length of a job and the size of a team decide the order in which k is summed.
constexpr Tuning kInvariantPlan{.rows = kShortJob, .cluster = 4};

thread_local Tuning forced_plan;

// What both ops share. A check that fails hands the call back.
class Rows {
 protected:
  Rows(StableIValue x, StableIValue starts, StableIValue ends)
      : x_(to<Tensor>(x)),
        starts_(to<Optional>(starts)),
        ends_(to<Optional>(ends)),
        device_(x_.get_device_index()) {}

  bool launch(const Problem& p, const Addresses* addresses, const Tuning& forced) const {
    const DeviceGuard guard(device_);
    const std::optional<Loop> loop = choose_loop(device_);
    if (!loop || (*loop != Loop::kWgmma && p.m > kMaxPortableRows && !batch_invariant)) return false;
    int sms, major;
    ensure_context(device_);
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device_));
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_));
    const Plan plan = make_plan(p, sms, *loop == Loop::kWgmma, batch_invariant ? kInvariantPlan : forced);
    launch_fused(p, addresses, plan, major == 9, current_queue(device_));
    return true;
  }

  bool describe_x(Problem& p, int64_t slots, int outputs) const {
    if (!x_.is_cuda() || x_.dim() == 0 || x_.numel() == 0) return false;
    const int64_t k = x_.sizes().back(), m = x_.numel() / k;
    if (!is_size(m) || !is_size(slots)) return false;
    p = {.type = element_of(x_), .m = int(m), .k = int(k), .slots = int(slots), .output_count = outputs};
    return size_of(p.type) == 2 && describe(p.x, x_, k);
  }

  bool describe_routing(Routing& r, int m, const Tensor& slots) const {
    const int64_t entries = slots.numel();
    if (!is_size(entries) || starts_.has_value() != ends_.has_value()) return false;
    r = {.slots = slots.const_data_ptr(),
         .entries = int(entries),
         .rows_per_entry = int(m / entries),
         .is_int64 = slots.scalar_type() == ScalarType::Long};
    const ScalarType type = r.is_int64 ? ScalarType::Long : ScalarType::Int;
    if (!starts_) return slots.dim() < x_.dim() && is_dense(slots, type, leading(x_).first(slots.dim()));

    r.starts = static_cast<const int*>(starts_->const_data_ptr());
    r.ends = static_cast<const int*>(ends_->const_data_ptr());
    const std::array sizes{entries};
    return is_dense(slots, type, sizes) && is_dense(*starts_, ScalarType::Int, sizes) &&
           is_dense(*ends_, ScalarType::Int, sizes);
  }

  // An activation with the rows of x and that many columns.
  bool describe(Matrix& matrix, const Tensor& t, int64_t columns) const {
    if (t.sizes().back() != columns || !std::ranges::equal(leading(t), leading(x_))) return false;
    const std::optional<int64_t> stride = row_stride(t);
    return stride && describe_rows(matrix, t, *stride);
  }

  bool describe_rows(Matrix& matrix, const Tensor& t, int64_t stride) const {
    const int64_t columns = t.sizes().back();
    matrix = {static_cast<uint16_t*>(const_cast<void*>(t.const_data_ptr())), int(stride)};
    return is_here(t, x_.scalar_type()) && is_size(columns) && is_size(stride) && is_aligned(matrix.data) &&
           (columns | stride) % kVector == 0;
  }

  bool is_dense(const Tensor& t, ScalarType type, Sizes sizes) const {
    return is_here(t, type) && std::ranges::equal(t.sizes(), sizes) && t.is_contiguous();
  }

  bool is_here(const Tensor& t, ScalarType type) const {
    return t.is_cuda() && t.get_device_index() == device_ && t.scalar_type() == type;
  }

  static bool is_size(int64_t size) { return 0 < size && size < kSizeLimit; }
  static Sizes leading(const Tensor& t) { return {t.sizes().data(), size_t(t.dim() - 1)}; }

  Tensor x_;
  Optional starts_, ends_;
  int device_;
};

class Call : Rows {
 public:
  explicit Call(StableIValue* stack)
      : Rows(stack[1], stack[7], stack[8]),
        y_(to<Tensors>(stack[0])),
        a_(to<Tensors>(stack[2])),
        b_(to<Tensors>(stack[3])),
        slots_(to<Tensor>(stack[4])),
        ranks_(to<Optional>(stack[5])),
        scales_(to<Optional>(stack[6])) {}

  void run(StableIValue* stack) {
    if (serve()) return;
    call_python("_qops::lora_in_python", stack, y_, x_, a_, b_, slots_, ranks_, scales_, starts_, ends_);
    if (const std::string refusal = take_string(stack[0]); !refusal.empty())
      throw std::invalid_argument(refusal);
  }

 private:
  bool serve() {
    Problem p{};
    if (!describe_input(p) || !describe_routing(p.routing, p.m, slots_)) return false;
    for (int i = 0; i < p.output_count; ++i)
      if (!describe_output(p, i)) return false;

    return launch(p, nullptr, forced_plan);
  }

  bool describe_input(Problem& p) {
    if (y_.empty() || y_.size() > kMaxOutputs || a_.size() != y_.size() || b_.size() != y_.size())
      return false;
    if (!describe_x(p, a_[0].dim() ? a_[0].size(0) : 0, y_.size())) return false;
    const std::array<int64_t, 2> table{p.output_count, p.slots};
    return (!ranks_ || is_dense(*ranks_, ScalarType::Int, table)) &&
           (!scales_ || is_dense(*scales_, ScalarType::Float, table));
  }

  bool describe_output(Problem& p, int i) {
    if (b_[i].dim() != 3 || y_[i].dim() == 0) return false;
    const int64_t n = b_[i].size(1), rank = b_[i].size(2);
    Output& out = p.outputs[i] = {.n = int(n), .max_rank = int(rank)};
    if (ranks_) out.ranks = static_cast<const int*>(ranks_->const_data_ptr()) + int64_t{i} * p.slots;
    if (scales_) out.scales = static_cast<const float*>(scales_->const_data_ptr()) + int64_t{i} * p.slots;
    return rank <= kMaxRank && describe(out.y, y_[i], n) &&
           describe_stack(out.a, a_[i], {p.slots, rank, p.k}) &&
           describe_stack(out.b, b_[i], {p.slots, n, rank});
  }

  bool describe_stack(Stack& stack, const Tensor& t, const std::array<int64_t, 3>& sizes) const {
    if (!std::ranges::equal(t.sizes(), sizes)) return false;
    stack.stride = t.stride(0);
    return t.stride(2) == 1 && stack.stride % kVector == 0 && describe_rows(stack.first, t, t.stride(1));
  }

  Tensors y_, a_, b_;
  Tensor slots_;
  Optional ranks_, scales_;
};

class AddressedCall : Rows {
 public:
  explicit AddressedCall(StableIValue* stack)
      : Rows(stack[1], stack[5], stack[6]),
        y_(to<Tensor>(stack[0])),
        a_(to<Optional>(stack[2])),
        b_(to<Optional>(stack[3])),
        slots_(to<Optional>(stack[4])),
        layer_(to<int64_t>(stack[7])),
        rank_(to<int64_t>(stack[8])),
        a_turned_(to<bool>(stack[9])),
        b_turned_(to<bool>(stack[10])) {}

  void run(StableIValue* stack) {
    if (serve()) return;
    call_python("_qops::lora_at_in_python", stack, y_, x_, a_, b_, slots_, starts_, ends_, layer_, rank_,
                a_turned_, b_turned_);
  }

 private:
  bool serve() const {
    if ((!a_ && !b_) || slots_.has_value() == starts_.has_value() || y_.dim() == 0 || layer_ < 0)
      return false;
    const Tensor& table = a_ ? *a_ : *b_;
    const std::array sizes{table.numel()};
    Problem p{};
    // With segments, the addresses stand in for the slots while those are checked.
    if (!describe_x(p, table.numel(), 1) || !describe_routing(p.routing, p.m, slots_ ? *slots_ : table))
      return false;
    if (slots_ && p.routing.entries != p.m) return false;
    if (!slots_) p.routing.slots = nullptr;

    const int64_t n = y_.sizes().back();
    Output& out = p.outputs[0] = {.n = int(n), .max_rank = int(rank_)};
    if (!is_size(rank_) || rank_ > kMaxRank || rank_ % kVector != 0 || !describe(out.y, y_, n)) return false;
    if (a_ ? !is_dense(*a_, ScalarType::Long, sizes) : p.k != rank_) return false;
    if (b_ ? !is_dense(*b_, ScalarType::Long, sizes) : n != rank_) return false;

    auto data = [](const Optional& t) {
      return t ? static_cast<const int64_t*>(t->const_data_ptr()) : nullptr;
    };
    const Addresses addresses{data(a_), data(b_), layer_, a_turned_, b_turned_};
    return launch(p, &addresses, a_ ? forced_plan : Tuning{.cluster = 1});  // only a shrink needs a team
  }

  Tensor y_;
  Optional a_, b_, slots_;
  int64_t layer_, rank_;
  bool a_turned_, b_turned_;
};

void lora(StableIValue* stack, uint64_t, uint64_t) { Call(stack).run(stack); }
void lora_at(StableIValue* stack, uint64_t, uint64_t) { AddressedCall(stack).run(stack); }

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) { library.impl("lora", &lora); }
STABLE_TORCH_LIBRARY_IMPL(_qops, CUDA, library) { library.impl("lora_at", &lora_at); }

}  // namespace
}  // namespace qops::lora

// Overrides the plan in this thread, for tests and sweeps.
extern "C" [[gnu::visibility("default")]] void qops_force_lora_plan(int rows, int cluster, int teams) {
  qops::lora::forced_plan = {rows, cluster, teams};
}
