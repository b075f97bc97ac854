// All that lies between the q, k and v layers and the output layer in a decode step, as one kernel: the
// heads' norms, the rotary embedding, the write to the cache, and attention over what the cache has.
//
// A CTA has one key head of one row, with up to 8 of the query heads that share it. Its warps, and the CTAs
// of a split, take the positions in turn. The new token never travels through the cache: it joins the softmax
// as a share of its own, and so does a sink.
#include "attention/tile.cuh"
#include "ptx/ptx_hopper.cuh"
#include "runtime/launch.cuh"

namespace qops::attention {
namespace {

constexpr int kPrefetchTiles = 2;  // for each warp

// The new token's heads, ready for use. Dimensions past the head's are zeros.
template <int kDim>
struct Token {
  static constexpr int kPitch = kDim / 8 + 4;  // two rows, which the lanes read together, share no bank
  uint4 k[kPitch], v[kPitch], q[kHeadTile][kPitch];
  float own_scores[kHeadTile];
  ptx::Barrier inbox_full;
};

// The grid is (rows * key heads * head tiles, split).
struct Seat {
  int row, kv_head, first_head, heads;
  bool leads;   // it adds the new token, and in a cluster the other CTAs' shares
  bool writes;  // to the cache

  QOPS_DEVICE explicit Seat(const Step& step) {
    const unsigned tiles = step.head_tiles(), unit = blockIdx.x / tiles,
                   in_group = blockIdx.x % tiles * kHeadTile;
    row = unit / step.kv_heads, kv_head = unit % step.kv_heads;
    first_head = kv_head * step.group + in_group, heads = min(kHeadTile, step.group - int(in_group));
    leads = blockIdx.y == 0, writes = leads && in_group == 0;
  }

  QOPS_DEVICE int64_t head_of_y(const Step& step, int h) const {
    return int64_t{row} * step.kv_heads * step.group + first_head + h;
  }
};

template <class T>
QOPS_DEVICE void widen_vector(float (&out)[8], uint4 v) {
  const uint32_t words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen(as_pair<T>(words[i]));
    out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
  }
}

// A sum over `kLanes` neighbouring lanes.
template <int kLanes>
QOPS_DEVICE float sum_over_head(float v) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) v += __shfl_xor_sync(~0u, v, distance);
  return v;
}

// Vector `vector` of a head, normalized and rotated. The lanes that hold a head must call it together.
template <class T, int kLanes>
QOPS_DEVICE uint4 prepare(const Step& step, const Heads& from, int row, int head, int vector, bool rotates) {
  const int half = step.dim / 16;
  const bool real = vector < 2 * half;
  const int64_t angle = row * step.angle_stride + vector;
  const uint4 raw = ptx::load_if(real, from.data + row * from.row_stride + head * from.head_stride + vector);
  const uint4 norm = ptx::load_if(real && from.norm, from.norm + vector);
  const uint4 cos = ptx::load_if(real && rotates, step.cos + angle);
  const uint4 sin = ptx::load_if(real && rotates, step.sin + angle);

  float x[8], a[8], b[8], squares = 0;
  widen_vector<T>(x, raw), widen_vector<T>(a, norm);
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
  const float scale = rsqrtf(__fdividef(sum_over_head<kLanes>(squares), step.dim) + step.epsilon);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = from.norm && real ? x[i] * scale * (a[i] + step.offset) : x[i];

  widen_vector<T>(a, cos), widen_vector<T>(b, sin);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float partner = __shfl_sync(~0u, x[i], vector < half ? vector + half : vector - half, kLanes);
    if (rotates && real) x[i] = x[i] * a[i] + (vector < half ? -partner : partner) * b[i];
  }
  auto pair = [&](int i) { return bits_of(round_pair<T>({x[i], x[i + 1]})); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <class T, int kDim>
QOPS_DEVICE void read_token(Token<kDim>& token, const Step& step, const Seat& seat, int64_t new_slot) {
  constexpr int kLanes = kDim / 8;
  const int vector = threadIdx.x % kLanes;
#pragma unroll 1
  for (int i = threadIdx.x; i < round_up((2 + seat.heads) * kLanes, 32); i += blockDim.x) {
    // The key, the value, and then the queries. Lanes that only fill up a warp repeat the last one.
    const int job = i / kLanes, h = min(job - 2, seat.heads - 1);
    const Heads& from = job == 0 ? step.k : job == 1 ? step.v : step.q;
    const int head = job < 2 ? seat.kv_head : seat.first_head + h;
    const uint4 ready = prepare<T, kLanes>(step, from, seat.row, head, vector, step.cos && job != 1);
    if (job < 2 + seat.heads) (job == 0 ? token.k : job == 1 ? token.v : token.q[h])[vector] = ready;
    if (job < 2 && seat.writes && vector < step.dim / 8)
      (job == 0 ? step.keys : step.values)[new_slot + vector] = ready;
  }
}

template <class T, int kDim>
QOPS_DEVICE void score_own_key(Token<kDim>& token, const Step& step, int heads) {
  constexpr int kLanes = kDim / 8;
  // From the last thread down, since the last warps have the fewest positions.
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < round_up(heads * kLanes, 32); i += blockDim.x) {
    float q[8], k[8], product = 0;
    widen_vector<T>(q, token.q[i / kLanes][i % kLanes]), widen_vector<T>(k, token.k[i % kLanes]);
#pragma unroll
    for (int j = 0; j < 8; ++j) product += q[j] * k[j];
    product = sum_over_head<kLanes>(product);
    if (i % kLanes == 0) token.own_scores[i / kLanes] = score_of(product, step);
  }
}

template <class T, int kDim>
QOPS_DEVICE Share own_share(const Token<kDim>& token, const Step& step, const Seat& seat, int h, int quad) {
  const uint2 v = reinterpret_cast<const uint2*>(token.v)[quad];
  const float2 low = widen(as_pair<T>(v.x)), high = widen(as_pair<T>(v.y));
  Share share{{low.x, low.y, high.x, high.y}, token.own_scores[h], 1};
  if (const char* const sinks = step.sinks.data) {
    const int head = seat.first_head + h;
    const float sink = step.sinks.type == Element::kFloat ? reinterpret_cast<const float*>(sinks)[head]
                                                          : float(reinterpret_cast<const T*>(sinks)[head]);
    share.join({{}, sink * kLog2e, 1});
  }
  return share;
}

// Joins the warps' shares, and then those of the split.
template <class T, int kDim>
QOPS_DEVICE void finish(Token<kDim>& token, float4* shares, const Step& step, const Plan& plan,
                        const Seat& seat) {
  const int quads = step.dim / 4, size = step.share_size(), stride = seat.heads * size;
  [[maybe_unused]] float4* const inbox = shares + plan.warps * stride;
  auto for_each_quad = [&](auto take) {
#pragma unroll 1
    for (int i = threadIdx.x; i < seat.heads * (kDim / 4); i += blockDim.x) {
      if (i % (kDim / 4) < quads) take(i / (kDim / 4), i % (kDim / 4));
    }
  };
  auto store = [&](int h, int quad, const Share& share) {
    step.y[seat.head_of_y(step, h) * quads + quad] = share.result<T>();
  };
  auto hand_over = [&](int h, int i, float4 v) {
#if __CUDA_ARCH__ >= 900
    if (plan.clustered)
      return ptx::send(0, inbox + blockIdx.y * stride + h * size + i, reinterpret_cast<uint4&>(v),
                       token.inbox_full);
#endif
    plan.shares[(seat.head_of_y(step, h) * plan.split + blockIdx.y) * size + i] = v;
  };

  for_each_quad([&](int h, int quad) {
    Share share = seat.leads ? own_share<T>(token, step, seat, h, quad) : Share{};
    share.join(shares + h * size, plan.warps, stride, quad, step.dim);
    if (plan.split == 1) return store(h, quad, share);
    hand_over(h, quad, share.sums);
    if (quad == 0) hand_over(h, quads, {share.peak, share.total});
  });
#if __CUDA_ARCH__ >= 900
  if (!plan.clustered || !seat.leads) return;
  if (threadIdx.x == 0) token.inbox_full.arrive_expecting(plan.split * stride * sizeof(float4));
  token.inbox_full.wait_for_cluster(0);
  for_each_quad([&](int h, int quad) {
    Share share;
    share.join(inbox + h * size, plan.split, stride, quad, step.dim);
    store(h, quad, share);
  });
#endif
}

template <class T, int kDim>
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    attend(const __grid_constant__ Step step, const __grid_constant__ Plan plan) {
  __shared__ Token<kDim> token;
  float4* const shares = reinterpret_cast<float4*>(ptx::shared_memory());
  const Seat seat(step);
  const int warp = ptx::warp_index(), vectors = step.dim / 8;
  const int first = (blockIdx.y * plan.warps + warp) * kPositionTile,
            pace = plan.split * plan.warps * kPositionTile;
  const int64_t cache = (int64_t{seat.row} * step.kv_heads + seat.kv_head) * step.capacity * vectors;
#if __CUDA_ARCH__ >= 900
  if (plan.clustered) {
    if (threadIdx.x == 0) token.inbox_full.init(1), ptx::publish_barriers();
    ptx::cluster_arrive();
  }
#endif
  for (int i = threadIdx.x; i < kHeadTile * token.kPitch; i += blockDim.x) {
    if (i >= seat.heads * token.kPitch) token.q[0][i] = {};
  }

  // Before the wait the span may be out of date. Until a second read confirms it, it steers only loads.
  const int2 guess = ptx::load_fresh(step.spans + seat.row);
  Window window(guess, step.capacity);
#pragma unroll
  for (int tile = 0; tile < kPrefetchTiles; ++tile) {
    const int i = first + tile * pace + threadIdx.x % kPositionTile;
    const uint4* const row = (threadIdx.x & kPositionTile ? step.values : step.keys) + cache;
#pragma unroll
    for (int line = 0; line < kDim / 8; line += 8) {
      if (i < window.count && line < vectors)
        ptx::prefetch_line(row + int64_t{window.slot(i)} * vectors + line);
    }
  }
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();

  const int2 span = ptx::load_fresh(step.spans + seat.row);
  Walk<T, kDim> walk(step.keys + cache, step.values + cache, step.dim);
  if (first < window.count) walk.load_keys(window, first), walk.load_values(window, first);
  window = Window(span, step.capacity);
  read_token<T>(token, step, seat, cache + int64_t{window.slot(window.count)} * vectors);
  if ((span.x != guess.x || span.y != guess.y) && first < window.count)
    walk.load_keys(window, first), walk.load_values(window, first);
  __syncthreads();
  if (seat.leads) score_own_key<T>(token, step, seat.heads);

  // Each load is issued as soon as its registers are free, so half a tile is always on its way.
#pragma unroll 1
  for (int i = first; i < window.count; i += pace) {
    walk.weigh(token.q[0], token.kPitch, window.count - i, step);
    if (i + pace < window.count) walk.load_keys(window, i + pace);
    walk.accumulate();
    if (i + pace < window.count) walk.load_values(window, i + pace);
  }
  walk.store(shares + warp * seat.heads * step.share_size(), seat.heads);
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  if (plan.clustered) ptx::cluster_wait();
#endif
  finish<T>(token, shares, step, plan, seat);
}

// A CTA for each head of y.
template <class T>
__global__ void join_shares(const __grid_constant__ Step step, const __grid_constant__ Plan plan) {
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  const int size = step.share_size();
  Share share;
  share.join(plan.shares + int64_t{blockIdx.x} * plan.split * size, plan.split, size, threadIdx.x, step.dim);
  step.y[int64_t{blockIdx.x} * blockDim.x + threadIdx.x] = share.result<T>();
}

template <class T, int kDim>
void launch_for(const Step& step, const Plan& plan, Queue queue) {
  if constexpr (kDim < kMaxDim) {
    if (step.dim > kDim) return launch_for<T, 2 * kDim>(step, plan, queue);
  }
  const int units = step.rows * step.kv_heads, cluster = plan.clustered ? plan.split : 1;
  Shape shape = pass_over_tokens(dim3(units * step.head_tiles(), plan.split), plan.warps * 32);
  shape.shared_bytes = plan.shared_bytes, shape.cluster = cluster;
  launch<attend<T, kDim>, kSharedLimit>(shape, queue, step, plan);
  if (cluster < plan.split)
    launch<join_shares<T>>(pass_over_tokens(units * step.group, step.dim / 4), queue, step, plan);
}

}  // namespace

void launch_step(const Step& step, const Plan& plan, Queue queue) {
  step.type == Element::kHalf ? launch_for<half, 64>(step, plan, queue)
                              : launch_for<bfloat16, 64>(step, plan, queue);
}

}  // namespace qops::attention
