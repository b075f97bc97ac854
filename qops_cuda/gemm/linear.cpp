#include "gemm/linear.h"

#include <mutex>
#include <utility>

#include "runtime/context.h"

namespace qops {
namespace {

struct Launchers {
  void (*mma)(const Gemm&, const Plan&, const Groups&, Queue);
  void (*wgmma)(const Gemms&, const Plan&, const Groups&, Queue);
};

// By format. Null for those that the build left out.
template <Format... kBuilt>
constexpr auto launchers_of() {
  std::array<Launchers, std::size(kFormats)> all{};
  ((all[int(kBuilt)].mma = launch_mma<kBuilt>), ...);
  if constexpr (QOPS_WITH_WGMMA) ((all[int(kBuilt)].wgmma = launch_wgmma<kBuilt>), ...);
  return all;
}

const Launchers& launchers_for(Format format) {
  static constexpr auto kLaunchers = launchers_of<QOPS_BUILT_FORMATS>();
  if (!kLaunchers[int(format)].mma) {
    throw std::runtime_error("qops: this call needs the format " + std::string(kFormats[int(format)].name) +
                             ", which QOPS_FORMATS left out of the CUDA library");
  }
  return kLaunchers[int(format)];
}

// The search takes longer than a launch, and a model repeats a few shapes.
std::optional<Schedule> schedule_for(const Workload& work) {
  if (tuning != Tuning{}) return make_schedule(work, tuning);
  thread_local std::pair<Workload, std::optional<Schedule>> recent[32];
  thread_local unsigned misses = 0;
  for (const auto& [seen, schedule] : recent) {
    if (seen == work) return schedule;
  }
  return (recent[misses++ % std::size(recent)] = {work, make_schedule(work, tuning)}).second;
}

}  // namespace

bool is_readable_in_place(const Gather& s) {
  const bool aligned = reinterpret_cast<uintptr_t>(s.x) % 16 == 0 && s.x_stride % 8 == 0;
  return aligned && !s.order && size_of(s.type) == 2 && s.k % kBlockInputs == 0 && s.x_stride >= s.k;
}

const std::optional<Device>& device_at(int index) {
  static std::optional<Device> devices[kMaxDevices];
  static std::once_flag asked[kMaxDevices];
  std::call_once(asked[index], [&] { devices[index] = probe_device(index); });
  return devices[index];
}

bool loop_runs(Loop loop, int index) {
  const std::optional<Device>& device = device_at(index);
  return device && (loop == Loop::kMma || (QOPS_WITH_WGMMA && device->is_hopper));
}

std::optional<Loop> choose_loop(int device) {
  const int forced = forced_loop;
  for (const Loop loop : {Loop::kWgmma, Loop::kMma}) {
    if ((forced == -1 || forced == int(loop)) && loop_runs(loop, device)) return loop;
  }
  return {};
}

Workload workload_of(Loop loop, const Gemms& all, bool follows_pass, int device) {
  const Gemm& g = all.parts[0];
  Workload work{.loop = loop,
                .format = g.format,
                .m = g.m,
                .k = g.k,
                .gated = all.gate.is_on(),
                .plain_output = true,
                .gpu = device_at(device)->gpu,
                .follows_pass = follows_pass,
                .batch_invariant = batch_invariant};
  for (int part = 0; part < all.count; ++part) {
    work.n[part] = all.parts[part].n;
    work.plain_output &= all.parts[part].has_plain_output();
  }
  return work;
}

void launch_gemm(Loop loop, const Gemms& all, const Plan& plan, const Groups& groups, Queue queue) {
  const Launchers& launchers = launchers_for(all.parts[0].format);
  loop == Loop::kMma ? launchers.mma(all.parts[0], plan, groups, queue)
                     : launchers.wgmma(all, plan, groups, queue);
}

bool run_linear(Loop loop, Gemms all, const Gather* source, Queue queue, const Allocate& allocate) {
  const bool in_place = source && is_readable_in_place(*source);
  const auto schedule = schedule_for(workload_of(loop, all, !in_place, queue.device));
  if (!schedule) return false;
  const auto& [head, tail] = *schedule;
  ensure_context(queue.device);

  Gemm& g = all.parts[0];
  if (in_place) {
    g.x = static_cast<const char*>(source->x);
    g.x_stride = source->x_stride * 2;
  } else if (source) {
    g.x_stride = int64_t{g.k} * 2;
    Gather copy = *source;
    copy.out = allocate(g.m * g.x_stride);
    g.x = static_cast<const char*>(copy.out);
    gather(copy, queue);
  }

  Gemm whole = g;
  const bool two_passes = loop == Loop::kMma && head.split > 1;
  if (two_passes) g.out = {allocate(sizeof(float) * head.split * g.m * g.n), Element::kFloat};
  if (two_passes && info(g.format).is_marlin()) {  // see ChannelPair::of_marlin
    std::swap(g.out.bias, whole.out.bias);
    std::swap(g.out.channel_scales, whole.out.channel_scales);
  }
  auto mail_bytes = [](const Plan& plan) { return int64_t{plan.mailbox_bytes} * plan.clusters * plan.split; };
  if (const int64_t bytes = mail_bytes(head)) all.mail = static_cast<char*>(allocate(bytes));
  launch_gemm(loop, all, head, {}, queue);
  if (tail) launch_gemm(loop, all, *tail, {}, queue);
  if (two_passes) sum_partials(static_cast<const float*>(g.out.y), head.split, whole, queue);
  return true;
}

}  // namespace qops
