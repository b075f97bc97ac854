// y += scale * (x A^T) B^T in one launch.
//
// A team (team.cuh) takes one job (jobs.cuh) at a time. Its CTAs split the inputs to shrink, exchange their
// shares of the rank vector v, and split the channels to expand (task.cuh). When jobs are few, several teams
// shrink the same one, and each expands a part of it.
#include "lora/task.cuh"
#include "runtime/launch.cuh"

namespace qops::lora {
namespace {

template <class T, int kRows, Source kSource>
QOPS_DEVICE void run_jobs(const Problem& p, const Plan& plan, const Addresses& at) {
  constexpr bool kAddressed = kSource != Source::kStacks;
  __shared__ JobList<kRows> list;
  __shared__ ptx::Barrier inbox_full;
  char* const shared = ptx::shared_memory();
  uint4* const ring = reinterpret_cast<uint4*>(shared);
  const Matrix v{reinterpret_cast<uint16_t*>(shared + plan.v_offset), plan.v_stride};
  Team team(inbox_full, reinterpret_cast<float4*>(shared + plan.inbox_offset));

  const Output& out = p.outputs[blockIdx.z];
  const int windows = ceil_div(p.m, kWindow), row = blockIdx.x % windows * kWindow + threadIdx.x;

  // Routing is first read while the previous kernel, which might be writing it, still runs. Until that guess
  // is confirmed it steers only loads, so a wrong one costs time alone. A right one hides the sort.
  for (bool guessing = true;; guessing = false) {
    const int slot = read_index<kAddressed>(p, row).slot(p);
    const int jobs = list.build(slot, read_entry<kAddressed>(out, at, slot).rank());
    const int parts = max(min(plan.teams / max(jobs, 1), max_parts(out.n, Team::size())), 1);
    int next = blockIdx.x / windows;

    // The index comes last, because finding a row's segment waits for its loads.
    auto confirm_during = [&](auto work, int job_slot = kNoSlot, Entry guess = {}) {
      Index index;
      Entry own = {}, of_job = guess;
      if (guessing) {
        ptx::wait_for_previous_kernel();
        ptx::release_next_kernel();
        own = read_entry<kAddressed>(out, at, list.own_slot());
        if (job_slot != kNoSlot) of_job = read_entry<kAddressed>(out, at, job_slot);
        index = read_index<kAddressed>(p, row);
      }
      work();
      const bool holds =
          !guessing || (list.holds(index.slot(p), own.rank()) & of_job.has_addresses_of(guess));
      return __syncthreads_and(holds);
    };
    auto run = [&]<int kRanks>(const Job& job) {
      const Entry entry = kAddressed ? read_entry<true>(out, at, job.slot) : Entry{};
      const Factors factors =
          kAddressed ? factors_at(p, at, entry) : Factors{out.a[job.slot], out.b[job.slot]};
      Task<T, kRows, kRanks, kSource> task(p, at, job, factors, next % parts, parts, ring, v);
      bool confirmed;
      if constexpr (kAddressed) {  // a stale address may steer a prefetch, but not even a load
        if (guessing) task.prefetch();
        confirmed = confirm_during([] {}, job.slot, entry);
        if (confirmed) task.start(), task.finish(team);
      } else {
        confirmed = confirm_during([&] { task.start(); });
        confirmed ? task.finish(team) : ptx::wait_for_copies<0>();
      }
      __syncthreads();
      return confirmed;
    };

    if (next >= jobs * parts && confirm_during([] {})) return;
    for (; next < jobs * parts; guessing = false) {
      const Job job = list.select(next / parts, out, row);
      if (!(job.rank <= kLowRanks ? run.template operator()<kLowRanks>(job)
                                  : run.template operator()<kHighRanks>(job)))
        break;
      if ((next += plan.teams) >= jobs * parts) return;
    }
  }
}

// The grid is (teams * windows, members of a team, outputs). Long jobs need more than half the
// registers, which costs nothing: the ranks that get long jobs need more than half the shared memory too.
template <class T, int kRows, Source kSource>
__global__ void __launch_bounds__(kThreads, kRows == kLongJob ? 1 : 2)
    fused(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
          const __grid_constant__ Addresses at) {
#if __CUDA_ARCH__ != 900
  if constexpr (kRows == kShortJob)  // no other GPU is given long jobs
#endif
    run_jobs<T, kRows, kSource>(p, plan, at);
}

template <class T, Source kSource>
void launch_as(const Problem& p, const Addresses& at, const Plan& plan, bool on_hopper, Queue queue) {
  constexpr int kHopper = kHopperSharedBytes - kStaticSharedBytes;
  constexpr int kAnyGpu = kPortableSharedBytes - kStaticSharedBytes;
  static_assert(sizeof(JobList<kLongJob>) + sizeof(ptx::Barrier) <= kStaticSharedBytes);
  const Shape shape{dim3(plan.teams * ceil_div(p.m, kWindow), plan.cluster, p.output_count), kThreads,
                    plan.shared_bytes, plan.cluster};
  if (plan.rows == kLongJob) return launch<fused<T, kLongJob, kSource>, kHopper>(shape, queue, p, plan, at);
  on_hopper ? launch<fused<T, kShortJob, kSource>, kHopper>(shape, queue, p, plan, at)
            : launch<fused<T, kShortJob, kSource>, kAnyGpu>(shape, queue, p, plan, at);
}

template <class T>
auto launcher_for(const Addresses* at) {
  if (!at) return launch_as<T, Source::kStacks>;
  const bool is_sgmv = at->a && at->b && !at->a_turned && at->b_turned;
  return is_sgmv ? launch_as<T, Source::kSgmv> : launch_as<T, Source::kAddresses>;
}

}  // namespace

void launch_fused(const Problem& p, const Addresses* addresses, const Plan& plan, bool on_hopper,
                  Queue queue) {
  const auto chosen =
      p.type == Element::kHalf ? launcher_for<half>(addresses) : launcher_for<bfloat16>(addresses);
  chosen(p, addresses ? *addresses : Addresses{}, plan, on_hopper, queue);
}

}  // namespace qops::lora
