// y += scale * (x A^T) B^T for a small batch, in one launch.
//
// A team, which is a cluster where the GPU has them, takes one job of jobs.cuh at a time. Its CTAs split the
// inputs to shrink, exchange their shares of the rank vector v, and split the channels to expand. When jobs are
// few, several teams shrink the same one and each expands a part of it.
//
// Each weight is used once, so it goes straight from global memory into an MMA operand. An MMA sums over its
// 16 columns in any order, which lets a lane take 16 adjacent bytes of a row. Lane 4g + t holds piece t of
// rows g and g + 8.
#include <algorithm>

#include "../launch.cuh"
#include "../pairs.cuh"
#include "../ptx_hopper.cuh"
#include "jobs.cuh"

namespace qops::lora {
namespace {

constexpr int kRankTile = 16;  // rows of A that a warp takes
constexpr int kStep = 32;      // inputs that it takes from each with one load
constexpr int kStrip = 32;     // channels that a warp expands at once
constexpr int kWideRanks = 64;
constexpr int kMaxCluster = 8;
constexpr int kInboxLimit = 64 * 1024;

// The padding of the rows avoids bank conflicts.
struct Shared {
  alignas(16) float partials[kJobRows][kMaxRank + 4];
  alignas(16) uint16_t v[kJobRows][kMaxRank + 32];
  JobList jobs;
  ptx::Barrier inbox_full;
  // The inbox follows: float4 [CTA of the team][four ranks][row], of a size that depends on the launch.
};

// Zeros if not wanted. It stays where it is written, so that a batch of loads is in flight together.
QOPS_DEVICE void load_if(bool wanted, uint32_t (&r)[4], const void* p) {
  r[0] = r[1] = r[2] = r[3] = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])
               : "l"(p), "r"(int{wanted})
               : "memory");
}

QOPS_DEVICE void load_if(bool wanted, uint32_t (&r)[2], const void* p) {
  r[0] = r[1] = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(r[0]), "+r"(r[1])
               : "l"(p), "r"(int{wanted})
               : "memory");
}

// Left to itself, the compiler would store the words one by one.
QOPS_DEVICE void store_if(bool wanted, void* p, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w), "l"(p), "r"(int{wanted})
               : "memory");
}

template <class T>
QOPS_DEVICE uint32_t pack(float low, float high) {
  return bits_of(round_pair<T>({low, high}));
}

template <class T>
QOPS_DEVICE uint32_t add_scaled(uint32_t pair, float scale, float low, float high) {
  const float2 old = widen(as_pair<T>(pair));
  return pack<T>(fmaf(scale, low, old.x), fmaf(scale, high, old.y));
}

// Of up to 8 terms, in order.
QOPS_DEVICE float4 sum_of(const float4* terms, int count, int stride) {
  float4 sum = terms[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) {
    const float4 term = i < count ? terms[i * stride] : float4{};
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  return sum;
}

// d[16 rows, 8 columns] += the rows' words times the columns' words.
template <class T, int kWords>
QOPS_DEVICE void multiply(float4& d, const uint32_t (&rows)[2][kWords], const uint32_t (&columns)[kWords]) {
  constexpr Element kType = kIsHalf<T> ? Element::kHalf : Element::kBFloat16;
#pragma unroll
  for (int i = 0; i < kWords; i += 2)
    ptx::mma<kType>(d, {rows[0][i], rows[1][i], rows[0][i + 1], rows[1][i + 1]}, columns[i], columns[i + 1]);
}

struct Range {
  int begin, end;
};

// One of `parts` nearly equal pieces of a range, cut at multiples of `unit`. The last ones may be empty.
QOPS_DEVICE Range piece_of(Range whole, int part, int parts, int unit) {
  const int size = ceil_div<unsigned>(whole.end - whole.begin, parts * unit) * unit;
  return {min(whole.begin + part * size, whole.end), min(whole.begin + (part + 1) * size, whole.end)};
}

// The CTAs of a cluster. Without clusters a team is one CTA, and all of this vanishes.
class Team {
 public:
  QOPS_DEVICE explicit Team(Shared& shared) : shared_(shared) {
#if __CUDA_ARCH__ >= 900
    if (size() == 1) return;
    if (threadIdx.x == 0) {
      shared_.inbox_full.init(1);
      ptx::publish_barriers();
    }
    ptx::cluster_arrive();
#endif
  }

  QOPS_DEVICE ~Team() {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) ptx::cluster_wait();
#endif
  }

  static QOPS_DEVICE int size() { return gridDim.y; }
  static QOPS_DEVICE int member() { return blockIdx.y; }

  // Calls `take(i, sum)`, for each i below `count` that is one of the job's rows, with the team's sum of
  // `share(i)`. Every member adds in the same order, and so gets the same bits.
  template <class Share, class Take>
  QOPS_DEVICE void sum(int count, int row_count, Share share, Take take) {
    const int first = threadIdx.x % kJobRows < row_count ? threadIdx.x : count;
#if __CUDA_ARCH__ >= 900
    if (size() > 1) {
      float4* inbox = reinterpret_cast<float4*>(&shared_ + 1);
      ptx::cluster_wait();  // every inbox is free
      if (threadIdx.x == 0)
        shared_.inbox_full.arrive_expecting(size() * (count / kJobRows) * row_count * sizeof(float4));
#pragma unroll 1
      for (int i = first; i < count; i += kThreads) {
        const float4 value = share(i);
#pragma unroll 1
        for (int other = 0; other < size(); ++other)
          ptx::send(other, inbox + member() * count + i, reinterpret_cast<const uint4&>(value), shared_.inbox_full);
      }
      shared_.inbox_full.wait_for_cluster(parity_);
      parity_ ^= 1;
#pragma unroll 1
      for (int i = first; i < count; i += kThreads) take(i, sum_of(inbox + i, size(), count));
      __syncthreads();
      ptx::cluster_arrive();
      return;
    }
#endif
#pragma unroll 1
    for (int i = first; i < count; i += kThreads) take(i, share(i));
    __syncthreads();
  }

 private:
  Shared& shared_;
  int parity_ = 0;
};

// A CTA's share of one job.
template <class T>
class Task {
 public:
  QOPS_DEVICE Task(const Problem& p, const Plan& plan, Shared& shared, Job job, int part, int parts)
      : p_(p),
        out_(p.outputs[blockIdx.z]),
        shared_(shared),
        job_{job.slot, min(job.rank, out_.max_rank), job.row_count},
        channels_(piece_of({0, out_.n}, part * Team::size() + Team::member(), parts * Team::size(), kStrip)),
        warp_inputs_(piece_of(inputs(), warp() & (warps_per_tile() - 1), warps_per_tile(), kStep)),
        lookahead_(ceil_div<unsigned>(plan.prefetch_bytes, kStrip * job_.rank * sizeof(T)) * kWarps * kStrip) {}

  QOPS_DEVICE void prefetch() const {
    const Range k = inputs();
    if (lane() == 0 && k.begin < k.end) {
#pragma unroll 1
      for (int r = warp(); r < job_.rank; r += kWarps)
        ptx::prefetch_bytes(out_.a[job_.slot].row(r) + k.begin, (k.end - k.begin) * sizeof(T));
    }
    const int end = min(channels_.begin + lookahead_, channels_.end);
#pragma unroll 1
    for (int strip = channels_.begin + warp() * kStrip; strip < end; strip += kWarps * kStrip)
      prefetch_strip(strip);
  }

  // Leaves each warp's sums in `partials`, with those of one rank tile side by side. A barrier must follow.
  QOPS_DEVICE void shrink() const {
    constexpr int kBatch = 4;
    const int ways = warps_per_tile();
    const Range k = warp_inputs_;
#pragma unroll 1
    for (int unit = warp(); unit < rank_tiles() * ways; unit += kWarps) {
      const int rank = (unit >> (__ffs(ways) - 1)) * kRankTile + g();
      const uint16_t* x_rows[] = {p_.x.row(row(0)), p_.x.row(row(1))};
      const uint16_t* a_rows[] = {out_.a[job_.slot].row(rank), out_.a[job_.slot].row(rank + 8)};
      float4 sums[2] = {};
#pragma unroll 1
      for (int first = k.begin; first < k.end; first += kBatch * kStep) {
        uint32_t x[kBatch][2][4], a[kBatch][2][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int input = first + t() * kVector + i * kStep;
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            load_if(input < k.end && rank + 8 * half < job_.rank, a[i][half], a_rows[half] + input);
            load_if(input < k.end && has_row(half), x[i][half], x_rows[half] + input);
          }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
#pragma unroll
          for (int half = 0; half < 2; ++half) multiply<T>(sums[half], x[i], a[i][half]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = unit * kRankTile + 8 * half + 2 * t();
        reinterpret_cast<float2&>(shared_.partials[g()][column]) = {sums[half].x, sums[half].y};
        reinterpret_cast<float2&>(shared_.partials[g() + 8][column]) = {sums[half].z, sums[half].w};
      }
    }
  }

  QOPS_DEVICE void expand(Team& team) const {
    job_.rank <= kRankTile ? expand<2, 1, 4>(team) : expand<4, 2, 1>(team);
  }

 private:
  static QOPS_DEVICE int warp() { return threadIdx.x / 32; }
  static QOPS_DEVICE int lane() { return threadIdx.x % 32; }
  static QOPS_DEVICE int g() { return lane() / 4; }
  static QOPS_DEVICE int t() { return lane() % 4; }

  QOPS_DEVICE Range inputs() const { return piece_of({0, p_.k}, Team::member(), Team::size(), kStep); }
  QOPS_DEVICE int rank_tiles() const { return ceil_div(job_.rank, kRankTile); }
  // Warps that no rank tile needs split the inputs further.
  QOPS_DEVICE int warps_per_tile() const { return max(kWarps >> (32 - __clz(rank_tiles() - 1)), 1); }
  QOPS_DEVICE bool has_row(int half) const { return g() + 8 * half < job_.row_count; }
  QOPS_DEVICE int row(int half) const { return has_row(half) ? shared_.jobs.row(g() + 8 * half) : 0; }

  QOPS_DEVICE void prefetch_strip(int strip) const {
    const Matrix b = out_.b[job_.slot];
    const int rows = min(kStrip, channels_.end - strip);
    if (b.stride == round_up(job_.rank, kVector)) {
      if (lane() == 0 && rows > 0) ptx::prefetch_bytes(b.row(strip), rows * b.stride * sizeof(T));
    } else if (lane() < rows) {
      ptx::prefetch_line(b.row(strip + lane()));
    }
  }

  // Sums the partials of the whole team into v, which is zero from the rank to the next multiple of 64.
  QOPS_DEVICE void gather_v(Team& team) const {
    const int ways = warps_per_tile(), count = rank_tiles() * kRankTile / 4 * kJobRows;
    auto store = [&](unsigned i, float4 sum) {
      reinterpret_cast<uint2&>(shared_.v[i % kJobRows][i / kJobRows * 4]) = {pack<T>(sum.x, sum.y),
                                                                             pack<T>(sum.z, sum.w)};
    };
    auto share = [&](unsigned i) {
      const unsigned rank = i / kJobRows * 4;
      const float* partial = &shared_.partials[i % kJobRows][rank / kRankTile * ways * kRankTile + rank % 16];
      return sum_of(reinterpret_cast<const float4*>(partial), ways, kRankTile / 4);
    };
    if (count + threadIdx.x < round_up(count, kWideRanks / 4 * kJobRows)) store(count + threadIdx.x, {});
    team.sum(count, job_.row_count, share, store);
  }

  // A warp has `kBatch` strips in flight. A lane takes `kLoads` pieces of `kWords` from a row of B at a time.
  template <int kWords, int kLoads, int kBatch>
  QOPS_DEVICE void expand(Team& team) const {
    constexpr int kLoadRanks = 4 * 2 * kWords, kRound = kWarps * kStrip;
    // Column c of MMA j is channel 8 (c / 2) + 2 j + c % 2, so that a lane ends with 8 adjacent channels.
    const int own_channel = g() / 2 * 8 + g() % 2, own_rank = t() * 2 * kWords;
    const Matrix b_rows = out_.b[job_.slot];
    uint16_t* y_rows[] = {out_.y.row(row(0)) + t() * kVector, out_.y.row(row(1)) + t() * kVector};
    const float scale = out_.scales ? load_fresh(out_.scales + job_.slot) : 1;
    uint32_t b[kBatch][kLoads][4][kWords], y[kBatch][2][4];

    auto has_y = [&](int strip, int half) { return has_row(half) && strip + t() * kVector < channels_.end; };
    auto load_b = [&](int i, int strip, int first_rank) {
      const uint16_t* from = b_rows.row(strip + own_channel) + first_rank + own_rank;
#pragma unroll
      for (int j = 0; j < 4; ++j, from += 2 * b_rows.stride) {
#pragma unroll
        for (int l = 0; l < kLoads; ++l) {
          load_if(strip + own_channel < channels_.end && first_rank + own_rank + l * kLoadRanks < job_.rank,
                  b[i][l][j], from + l * kLoadRanks);
        }
      }
    };
    auto load_batch = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int strip = first + i * kRound;
        load_b(i, strip, 0);
#pragma unroll
        for (int half = 0; half < 2; ++half) load_if(has_y(strip, half), y[i][half], y_rows[half] + strip);
      }
    };
    auto accumulate = [&](float4(&sums)[4], uint32_t(&columns)[4][kWords], int rank) {
      using Words = std::conditional_t<kWords == 2, uint2, uint4>;
      alignas(16) uint32_t v[2][kWords];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        reinterpret_cast<Words&>(v[half]) = reinterpret_cast<const Words&>(shared_.v[g() + 8 * half][rank]);
      if (job_.rank % (2 * kWords)) {  // a load took in what lies past the rank, which may be NaN
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          const int live = job_.rank - rank - 2 * w;
#pragma unroll
          for (int j = 0; j < 4; ++j) columns[j][w] &= live > 1 ? ~0u : live > 0 ? 0xffffu : 0;
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) multiply<T>(sums[j], v, columns[j]);
    };

    int first = channels_.begin + warp() * kStrip;
    load_batch(first);  // its latency hides behind the exchange
    gather_v(team);
    while (first < channels_.end) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int strip = first + i * kRound;
        if (strip >= channels_.end) break;
        if (strip + lookahead_ < channels_.end) prefetch_strip(strip + lookahead_);
        float4 sums[4] = {};
        for (int rank = 0;;) {
#pragma unroll
          for (int l = 0; l < kLoads; ++l, rank += kLoadRanks) accumulate(sums, b[i][l], rank + own_rank);
          if (kLoads == 1 || rank >= job_.rank) break;
          load_b(i, strip, rank);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          auto word = [&](int j) {
            const float4& s = sums[j];
            return add_scaled<T>(y[i][half][j], scale, half ? s.z : s.x, half ? s.w : s.y);
          };
          store_if(has_y(strip, half), y_rows[half] + strip, {word(0), word(1), word(2), word(3)});
        }
      }
      first += kBatch * kRound;
      if (first < channels_.end) load_batch(first);
    }
  }

  const Problem& p_;
  const Output& out_;
  Shared& shared_;
  Job job_;
  Range channels_, warp_inputs_;
  int lookahead_;  // channels
};

// More teams on one job would leave warps without a strip.
constexpr int max_parts(int n, int cluster) { return ceil_div(n, cluster * kWarps * kStrip); }

// The grid is (windows * teams, members of a team, outputs).
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    fused(const __grid_constant__ Problem p, const __grid_constant__ Plan plan) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const Output& out = p.outputs[blockIdx.z];
  const int row = blockIdx.x / plan.teams * kWindow + threadIdx.x;
  Team team(shared);

  // Routing is first read while the previous kernel, which might be writing it, still runs. Until that guess is
  // confirmed it steers only loads, so a wrong one costs time alone. A right one hides the sort and DRAM.
  for (bool guessing = true;; guessing = false) {
    const int slot = read_index(p, row).slot(p);
    const int jobs = shared.jobs.build(slot, read_rank(out, slot));
    const int parts = max(min(plan.busy_teams / max(jobs, 1), max_parts(out.n, Team::size())), 1);
    auto confirm_during = [&](auto work) {
      Index index;
      int rank = 0;
      if (guessing) {
        ptx::wait_for_previous_kernel();
        ptx::release_next_kernel();
        index = read_index(p, row);
        rank = read_rank(out, shared.jobs.own_slot());
      }
      work();
      return __syncthreads_and(!guessing || shared.jobs.holds(index.slot(p), rank));
    };

    int next = blockIdx.x % plan.teams;
    if (next >= jobs * parts && confirm_during([] {})) return;
    for (; next < jobs * parts; guessing = false) {
      const Task<T> task(p, plan, shared, shared.jobs.select(next / parts, row), next % parts, parts);
      task.prefetch();
      if (!confirm_during([&] { task.shrink(); })) break;
      task.expand(team);
      if ((next += plan.teams) >= jobs * parts) return;
    }
  }
}

constexpr int inbox_bytes(int cluster, int rank) {
  return cluster > 1 ? cluster * round_up(rank, kRankTile) * kJobRows * sizeof(float) : 0;
}

}  // namespace

void launch_fused(const Problem& p, int sms, bool has_clusters, const Plan& forced, Queue queue) {
  int n = 0, rank = 0;
  for (int i = 0; i < p.output_count; ++i) {
    n = std::max(n, p.outputs[i].n);
    rank = std::max(rank, p.outputs[i].max_rank);
  }
  // The host never sees the routing, so it plans for as many adapters as there could be.
  const int windows = ceil_div(p.m, kWindow), rows = std::min(p.m, kWindow);
  const int adapters = std::min({p.slots, p.routing.entries, rows});
  const int likely_jobs = std::max(adapters, ceil_div(rows, kJobRows));
  const int most_jobs = adapters + (rows - adapters) / kJobRows;
  const int ctas = std::max(sms / (windows * p.output_count), 1);

  Plan plan;
  plan.cluster = has_clusters ? kMaxCluster : 1;
  auto is_too_large = [&](int cluster) {
    return inbox_bytes(cluster, rank) > kInboxLimit ||
           (forced.cluster ? cluster > forced.cluster : likely_jobs * cluster > ctas);
  };
  while (plan.cluster > 1 && is_too_large(plan.cluster)) plan.cluster /= 2;
  const int useful_teams = most_jobs * max_parts(n, plan.cluster);
  plan.busy_teams = std::min(forced.busy_teams ? forced.busy_teams : ctas / plan.cluster, useful_teams);
  plan.teams = forced.teams ? forced.teams : std::max(plan.busy_teams, most_jobs);
  plan.prefetch_bytes = forced.prefetch_bytes ? forced.prefetch_bytes : 8192;

  const Shape shape{dim3(windows * plan.teams, plan.cluster, p.output_count), kThreads,
                    int(sizeof(Shared)) + inbox_bytes(plan.cluster, rank), plan.cluster};
  constexpr int kSharedLimit = sizeof(Shared) + kInboxLimit;
  p.type == Element::kHalf ? launch<fused<half>, kSharedLimit>(shape, queue, p, plan)
                           : launch<fused<bfloat16>, kSharedLimit>(shape, queue, p, plan);
}

}  // namespace qops::lora
