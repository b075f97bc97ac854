// y += scale * (x A^T) B^T in one launch.
//
// A team (team.cuh) takes one job (jobs.cuh) at a time. Its CTAs split the inputs to shrink, exchange their
// shares of the rank vector v, and split the channels to expand (task.cuh). When jobs are few, several teams
// shrink the same one, and each expands a part of it.
#include "lora/task.cuh"
#include "runtime/launch.cuh"

namespace qops::lora {
namespace {

template <class T, int kRows>
QOPS_DEVICE void run_jobs(const Problem& p, const Plan& plan) {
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
    const int slot = read_index(p, row).slot(p);
    const int jobs = list.build(slot, read_rank(out, slot));
    const int parts = max(min(plan.teams / max(jobs, 1), max_parts(out.n, Team::size())), 1);
    int next = blockIdx.x / windows;

    auto confirm_during = [&](auto work) {
      Index index;
      int rank = 0;
      if (guessing) {
        ptx::wait_for_previous_kernel();
        ptx::release_next_kernel();
        index = read_index(p, row);
        rank = read_rank(out, list.own_slot());
      }
      work();
      return __syncthreads_and(!guessing || list.holds(index.slot(p), rank));
    };
    auto run = [&]<int kRanks>(const Job& job) {
      Task<T, kRows, kRanks> task(p, job, next % parts, parts, ring, v);
      const bool confirmed = confirm_during([&] { task.start(); });
      confirmed ? task.finish(team) : ptx::wait_for_copies<0>();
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

// The grid is (teams * windows, members of a team, outputs).
template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 2)
    fused(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
#if __CUDA_ARCH__ != 900
  if constexpr (kRows == kShortJob)  // no other GPU is given long jobs
#endif
    run_jobs<T, kRows>(p, plan);
}

template <class T>
void launch_as(const Problem& p, const Plan& plan, bool on_hopper, Queue queue) {
  constexpr int kHopper = kHopperSharedBytes - kStaticSharedBytes;
  constexpr int kAnyGpu = kPortableSharedBytes - kStaticSharedBytes;
  static_assert(sizeof(JobList<kLongJob>) + sizeof(ptx::Barrier) <= kStaticSharedBytes);
  const Shape shape{dim3(plan.teams * ceil_div(p.m, kWindow), plan.cluster, p.output_count), kThreads,
                    plan.shared_bytes, plan.cluster};
  if (plan.rows == kLongJob) return launch<fused<T, kLongJob>, kHopper>(shape, queue, p, plan);
  on_hopper ? launch<fused<T, kShortJob>, kHopper>(shape, queue, p, plan)
            : launch<fused<T, kShortJob>, kAnyGpu>(shape, queue, p, plan);
}

}  // namespace

void launch_fused(const Problem& p, const Plan& plan, bool on_hopper, Queue queue) {
  p.type == Element::kHalf ? launch_as<half>(p, plan, on_hopper, queue)
                           : launch_as<bfloat16>(p, plan, on_hopper, queue);
}

}  // namespace qops::lora
