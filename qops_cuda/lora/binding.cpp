// The CUDA kernel of qops::lora. It takes the calls that the fused kernel suits and hands all others to
// qops/ops/lora.py, which serves those that are large or lie awkwardly, and explains those that are wrong.
#include <array>

#include "binding/torch_abi.h"
#include "gemm/linear.h"
#include "lora/lora.h"

namespace qops::lora {
namespace {

using Tensors = std::vector<Tensor>;
using Sizes = std::span<const int64_t>;

// Long jobs need Hopper's shared memory. Elsewhere, Triton's larger tiles read the factors less often.
constexpr int kMaxPortableRows = 1024;

// The length of a job and the size of a team decide the order in which k is summed.
constexpr Tuning kInvariantPlan{.rows = kShortJob, .cluster = 4};

thread_local Tuning forced_plan;

class Call {
 public:
  explicit Call(StableIValue* stack)
      : y_(to<Tensors>(stack[0])),
        x_(to<Tensor>(stack[1])),
        a_(to<Tensors>(stack[2])),
        b_(to<Tensors>(stack[3])),
        slots_(to<Tensor>(stack[4])),
        ranks_(to<Optional>(stack[5])),
        scales_(to<Optional>(stack[6])),
        starts_(to<Optional>(stack[7])),
        ends_(to<Optional>(stack[8])),
        device_(x_.get_device_index()) {}

  void run(StableIValue* stack) {
    if (launch()) return;
    call_python("_qops::lora_in_python", stack, y_, x_, a_, b_, slots_, ranks_, scales_, starts_, ends_);
    if (const std::string refusal = take_string(stack[0]); !refusal.empty())
      throw std::invalid_argument(refusal);
  }

 private:
  bool launch() {
    Problem p{};
    if (!describe_input(p) || !describe_routing(p.routing, p.m)) return false;
    for (int i = 0; i < p.output_count; ++i)
      if (!describe_output(p, i)) return false;

    const DeviceGuard guard(device_);
    const std::optional<Loop> loop = choose_loop(device_);
    if (!loop || (*loop != Loop::kWgmma && p.m > kMaxPortableRows && !batch_invariant)) return false;
    int sms, major;
    check(cudaSetDevice(device_));  // a new thread has no context yet
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device_));
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_));
    const Plan plan =
        make_plan(p, sms, *loop == Loop::kWgmma, batch_invariant ? kInvariantPlan : forced_plan);
    launch_fused(p, plan, major == 9, current_queue(device_));
    return true;
  }

  bool describe_input(Problem& p) {
    if (!x_.is_cuda() || x_.dim() == 0 || x_.numel() == 0) return false;
    if (y_.empty() || y_.size() > kMaxOutputs || a_.size() != y_.size() || b_.size() != y_.size())
      return false;
    const int64_t k = x_.sizes().back(), m = x_.numel() / k, slots = a_[0].dim() ? a_[0].size(0) : 0;
    if (!is_size(m) || !is_size(slots)) return false;
    p = {.type = element_of(x_),
         .m = int(m),
         .k = int(k),
         .slots = int(slots),
         .output_count = int(y_.size())};
    const std::array<int64_t, 2> table{p.output_count, slots};
    return size_of(p.type) == 2 && describe(p.x, x_, k) &&
           (!ranks_ || is_dense(*ranks_, ScalarType::Int, table)) &&
           (!scales_ || is_dense(*scales_, ScalarType::Float, table));
  }

  bool describe_routing(Routing& r, int m) {
    const int64_t entries = slots_.numel();
    if (!is_size(entries) || starts_.has_value() != ends_.has_value()) return false;
    r = {.slots = slots_.const_data_ptr(),
         .entries = int(entries),
         .rows_per_entry = int(m / entries),
         .is_int64 = slots_.scalar_type() == ScalarType::Long};
    const ScalarType type = r.is_int64 ? ScalarType::Long : ScalarType::Int;
    if (!starts_) return slots_.dim() < x_.dim() && is_dense(slots_, type, leading(x_).first(slots_.dim()));

    r.starts = static_cast<const int*>(starts_->const_data_ptr());
    r.ends = static_cast<const int*>(ends_->const_data_ptr());
    const std::array sizes{entries};
    return is_dense(slots_, type, sizes) && is_dense(*starts_, ScalarType::Int, sizes) &&
           is_dense(*ends_, ScalarType::Int, sizes);
  }

  bool describe_output(Problem& p, int i) {
    if (b_[i].dim() != 3 || y_[i].dim() == 0) return false;
    const int64_t n = b_[i].size(1), rank = b_[i].size(2);
    Output& out = p.outputs[i] = {.n = int(n), .max_rank = int(rank)};
    if (ranks_) out.ranks = static_cast<const int*>(ranks_->const_data_ptr()) + int64_t{i} * p.slots;
    if (scales_) out.scales = static_cast<const float*>(scales_->const_data_ptr()) + int64_t{i} * p.slots;
    return rank <= kMaxRank && describe(out.y, y_[i], n) && describe(out.a, a_[i], {p.slots, rank, p.k}) &&
           describe(out.b, b_[i], {p.slots, n, rank});
  }

  // An activation with the rows of x and that many columns.
  bool describe(Matrix& matrix, const Tensor& t, int64_t columns) const {
    if (t.sizes().back() != columns || !std::ranges::equal(leading(t), leading(x_))) return false;
    const std::optional<int64_t> stride = row_stride(t);
    return stride && describe_rows(matrix, t, *stride);
  }

  bool describe(Stack& stack, const Tensor& t, const std::array<int64_t, 3>& sizes) const {
    if (!std::ranges::equal(t.sizes(), sizes)) return false;
    stack.stride = t.stride(0);
    return t.stride(2) == 1 && stack.stride % kVector == 0 && describe_rows(stack.first, t, t.stride(1));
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

  Tensors y_;
  Tensor x_;
  Tensors a_, b_;
  Tensor slots_;
  Optional ranks_, scales_, starts_, ends_;
  int device_;
};

void lora(StableIValue* stack, uint64_t, uint64_t) { Call(stack).run(stack); }

STABLE_TORCH_LIBRARY_IMPL(qops, CUDA, library) { library.impl("lora", &lora); }

}  // namespace
}  // namespace qops::lora

// Overrides the plan in this thread, for tests and sweeps.
extern "C" [[gnu::visibility("default")]] void qops_force_lora_plan(int rows, int cluster, int teams) {
  qops::lora::forced_plan = {rows, cluster, teams};
}
