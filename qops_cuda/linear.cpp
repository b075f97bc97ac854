#include "linear.h"

#include <mutex>
#include <utility>

namespace qops {
namespace {

struct Device {
  int major, sms;
  bool has_code;
};

const Device& device_at(int index) {
  static Device devices[kMaxDevices];
  static std::once_flag asked[kMaxDevices];
  std::call_once(asked[index], [&] {
    // A driver too old for this runtime fails here, and the call goes to another back end.
    Device& d = devices[index];
    d.has_code = cudaSetDevice(index) == cudaSuccess && has_code_for_device();
    cudaDeviceGetAttribute(&d.major, cudaDevAttrComputeCapabilityMajor, index);
    cudaDeviceGetAttribute(&d.sms, cudaDevAttrMultiProcessorCount, index);
  });
  return devices[index];
}

template <int... kFormats>
void launch_loop(Loop loop, const Gemm& g, const Plan& plan, Queue queue,
                 std::integer_sequence<int, kFormats...>) {
  if (loop == Loop::kMma) {
    std::array{&launch_mma<Format(kFormats)>...}[int(g.format)](g, plan, queue);
  } else if constexpr (QOPS_WITH_WGMMA) {
    std::array{&launch_wgmma<Format(kFormats)>...}[int(g.format)](g, plan, queue);
  }
}

void launch_loop(Loop loop, const Gemm& g, const Plan& plan, Queue queue) {
  launch_loop(loop, g, plan, queue, std::make_integer_sequence<int, int(Format::kCount)>{});
}

bool is_readable_in_place(const Gather& s) {
  const bool aligned = reinterpret_cast<uintptr_t>(s.x) % 16 == 0 && s.x_stride % 8 == 0;
  return aligned && !s.order && size_of(s.type) == 2 && s.k % kBlockInputs == 0 && s.x_stride >= s.k;
}

}  // namespace

bool loop_runs(Loop loop, int index) {
  const Device& device = device_at(index);
  return device.has_code && (loop == Loop::kMma || (QOPS_WITH_WGMMA && device.major == 9));
}

std::optional<Loop> choose_loop(int device) {
  const int forced = forced_loop;
  for (const Loop loop : {Loop::kWgmma, Loop::kMma}) {
    if ((forced == -1 || forced == int(loop)) && loop_runs(loop, device)) return loop;
  }
  return {};
}

void run_linear(Loop loop, Gemm g, Gather source, Queue queue, const Allocate& allocate) {
  const auto plan = make_plan({loop, g.format, g.m, g.n, g.k, device_at(queue.device).sms}, tuning);
  if (!plan) throw std::invalid_argument("qops::linear: no tile fits this call, or not the forced one");
  check(cudaSetDevice(queue.device));  // a new thread has no context yet, and tensor maps need one

  if (is_readable_in_place(source)) {
    g.x = static_cast<const char*>(source.x);
    g.x_stride = source.x_stride * 2;
  } else {
    g.x_stride = int64_t{g.k} * 2;
    source.out = allocate(g.m * g.x_stride);
    g.x = static_cast<const char*>(source.out);
    gather(source, queue);
  }

  if (loop == Loop::kMma && plan->split > 1) {
    Gemm first_pass = g;
    first_pass.out = {allocate(sizeof(float) * plan->split * g.m * g.n), Element::kFloat};
    launch_loop(loop, first_pass, *plan, queue);
    sum_partials(static_cast<const float*>(first_pass.out.y), plan->split, g, queue);
  } else {
    launch_loop(loop, g, *plan, queue);
  }
}

}  // namespace qops
