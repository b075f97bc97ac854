// Sorts the pairs by expert, lists the token tiles, and copies x to its rows: all in one launch.
//
// Each CTA counts all the ids for itself, which costs little beside its share of the copying, and so no CTA
// waits for another. The order of an expert's rows is left to chance, since no row's result depends on it.
#include "experts/pieces.cuh"

namespace qops {
namespace {

constexpr int kMinThreads = 256, kMaxThreads = 1024, kIdsAtOnce = 8;

// The sum of `own` over the earlier threads, plus `total`, to which all are then added.
QOPS_DEVICE int2 scan(int2 own, int2& total) {
  __shared__ int2 of_warp[kMaxThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = own;
#pragma unroll
  for (int gap = 1; gap < 32; gap *= 2) {
    const int2 left = {__shfl_up_sync(~0u, sum.x, gap), __shfl_up_sync(~0u, sum.y, gap)};
    if (lane >= gap) sum = {sum.x + left.x, sum.y + left.y};
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  const int2 other = lane < blockDim.x / 32 ? of_warp[lane] : int2{};
  auto add_warps = [&](bool wanted) {
    return int2{total.x + __reduce_add_sync(~0u, wanted ? other.x : 0),
                total.y + __reduce_add_sync(~0u, wanted ? other.y : 0)};
  };
  const int2 before = add_warps(lane < warp);
  total = add_warps(true);
  __syncthreads();
  return {before.x + sum.x - own.x, before.y + sum.y - own.y};
}

// Cuts an expert's rows into tiles that differ by a grain at most.
QOPS_DEVICE void list_tiles(TokenTile* tile, int tiles, int expert, int row, int tokens, int grain) {
#pragma unroll 1
  for (; tiles > 0; --tiles, ++tile) {
    const int own = min(round_up(ceil_div(tokens, tiles), grain), tokens);
    tile->expert = expert, tile->row = row, tile->tokens = own;
    row += own, tokens -= own;
  }
}

// Leaves in `next` the first row that this CTA may take of each expert's. Its own pairs start at `begin`.
QOPS_DEVICE void lay_out_rows(const Routing& r, const Tiling& t, int begin, int* next) {
  int *const earlier = next, *const others = next + r.experts;
#pragma unroll 1
  for (int first = threadIdx.x; first < r.pairs; first += kIdsAtOnce * blockDim.x) {
    int experts[kIdsAtOnce];
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) experts[i] = expert_of(r, min(first + i * blockDim.x, r.pairs - 1));
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) {
      const int pair = first + i * blockDim.x;
      if (experts[i] >= 0 && pair < r.pairs) atomicAdd((pair < begin ? earlier : others) + experts[i], 1);
    }
  }
  __syncthreads();

  int2 total = {};  // rows and tiles
#pragma unroll 1
  for (int first = 0; first < r.experts; first += blockDim.x) {
    const int expert = first + threadIdx.x,
              tokens = expert < r.experts ? earlier[expert] + others[expert] : 0;
    const int tiles = ceil_div(tokens, t.tokens);
    const int2 start = scan({round_up(tokens, t.grain), tiles}, total);
    if (tokens > 0) next[expert] += start.x;
    if (blockIdx.x == 0) list_tiles(t.tiles + start.y, tiles, expert, start.x, tokens, t.grain);
  }
#pragma unroll 1
  for (int i = threadIdx.x; blockIdx.x == 0 && i < t.room; i += blockDim.x) {
    if (i >= total.y) t.tiles[i] = {};
    t.tiles[i].count = total.y;
  }
}

// A CTA takes `share` consecutive pairs.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sort(const __grid_constant__ Experts e, const Tiling tiling, int share) {
  extern __shared__ int next[];         // two counters for each expert
  __shared__ int2 places[kMaxThreads];  // expert and row
  const Routing& r = e.routing;
  const int begin = blockIdx.x * share, end = min(begin + share, r.pairs);
  // Only our own GEMM follows, which reads nothing before its wait, so it may start even before ours.
  ptx::release_next_kernel();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * r.experts; i += blockDim.x) next[i] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  int expert = expert_of(r, min(begin + threadIdx.x, end - 1));
  lay_out_rows(r, tiling, begin, next);

  const unsigned pieces = e.gate_up.k / kPieceColumns;
#pragma unroll 1
  for (int first = begin; first < end; first += blockDim.x) {
    __syncthreads();
    if (const int pair = first + threadIdx.x; pair < end) {
      if (first > begin) expert = expert_of(r, pair);
      const int row = expert < 0 ? -1 : atomicAdd(next + expert, 1);
      places[threadIdx.x] = {expert, r.rows[pair] = row};
      if (tiling.sources && row >= 0) tiling.sources[row] = unsigned(pair) / r.slots;
    }
    if (tiling.sources) continue;
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < min(blockDim.x, unsigned(end - first)) * pieces; i += blockDim.x) {
      const int pair = first + i / pieces, column = i % pieces * kPieceColumns;
      const auto [expert, row] = places[i / pieces];
      if (row < 0) continue;
      const T* const x = static_cast<const T*>(e.x) + pair / r.slots * e.x_stride;
      Piece<T> piece = Piece<T>::gather(x, e.gate_up_columns, expert, column);
      if (r.weighs_input) {
        const float weight = element_or(1, r.weights, pair);
        piece = Piece<T>::of([&](int i) { return piece[i] * weight; });
      }
      piece.store(e.gate_up, row, column);
    }
  }
}

}  // namespace

void sort_rows(const Experts& e, const Tiling& tiling, int sms, Queue queue) {
  const int share = std::max(ceil_div(e.routing.pairs, sms), tiling.sources ? kMaxThreads : 1);
  const int64_t pieces =
      round_up<int64_t>(tiling.sources ? e.routing.pairs : int64_t{share} * e.gate_up.k / kPieceColumns, 32);
  Shape shape = pass_over_tokens(ceil_div(e.routing.pairs, share),
                                 std::clamp<int64_t>(pieces, kMinThreads, kMaxThreads));
  shape.shared_bytes = 2 * e.routing.experts * sizeof(int);
  e.type == Element::kHalf ? launch<sort<half>>(shape, queue, e, tiling, share)
                           : launch<sort<bfloat16>>(shape, queue, e, tiling, share);
}

}  // namespace qops
