// The Hopper main loop, compiled once for each QOPS_FORMAT.
//
// One producer thread fills a ring of stages through TMA. Warpgroups of consumers decode the weights into
// registers and multiply them with x, which wgmma reads from the stage. TMA pads every edge with zeros, so
// the loop has no bounds to check.
//
// Where k is not shared, a CTA is persistent and its producer runs ahead into the next tile. Two such CTAs
// may form a pair, whose producers take turns to load x for both; that halves the larger part of the traffic
// from L2. Where k is shared, among the warpgroups of a CTA or the CTAs of a cluster, each has just one tile.
#include "launch.cuh"
#include "ptx_hopper.cuh"
#include "ptx_wgmma.cuh"
#include "reduce.cuh"
#include "staging.cuh"
#include "tensor_maps.h"

namespace qops {
namespace {

// A large tile needs more than an equal share of the registers, and takes them from the producer. Only a
// whole warpgroup can give them up.
struct Registers {
  bool borrowed;
  int threads, producer, consumer;
};

constexpr Registers registers_of(Tile tile, FormatInfo format) {
  const bool borrowed = tile.sums() * (format.scales_sums ? 2 : 1) + 32 * tile.strips >= 128;
  const int warpgroups = tile.warps() / 4, threads = tile.warps() * 32 + (borrowed ? 128 : 32);
  const int at_launch = 65536 / threads / 8 * 8, producer = warpgroups == 2 ? 40 : 32;
  return {borrowed, threads, producer, (at_launch * (warpgroups + 1) - producer) / warpgroups / 8 * 8};
}

template <class Config>
constexpr Registers kRegisters = registers_of(Config::kTile, Config::kInfo);

struct Barriers {
  ptx::Barrier full[kWgmmaMaxStages];   // a stage has arrived
  ptx::Barrier empty[kWgmmaMaxStages];  // every consumer warp has finished with it
  ptx::Barrier inbox;                   // the other CTAs' partial sums have arrived
};
static_assert(sizeof(Barriers) == kWgmmaBarrierBytes);

// A position in the ring. The parity flips on each lap.
struct Cursor {
  int stage = 0, parity = 0;

  QOPS_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// The exchange of reduce.cuh, through distributed shared memory. A CTA outlives all that is sent to it,
// because it waits for those bytes, and nobody reads from another CTA; so no barrier is needed before exit.
struct Cluster {
  int rank, split;
  ptx::Barrier& arrived;

  QOPS_DEVICE void send(int owner, void* place, uint4 sum) const { ptx::send(owner, place, sum, arrived); }

  QOPS_DEVICE void receive(int bytes) const {
    if (bytes == 0) return;
    if (threadIdx.x == 0) arrived.arrive_expecting(bytes);
    arrived.wait_for_cluster(0);
  }
};

// The grid is (CTAs along the tiles, split). A cluster is a pair along x, or a split along y.
template <class Config>
struct Cta {
  static constexpr Tile kTile = Config::kTile;
  static constexpr StageLayout kStage = Config::kStage;
  static constexpr int kFragmentInputs = Config::kInfo.fragment_inputs(),
                       kFragments = kTile.batch / kFragmentInputs;
  static_assert(kTile.warps_n % 4 == 0 && kTile.step / kTile.batch % 2 == 0);
  using Sums = typename Config::Sums;
  using Fragments = uint32_t[kFragments][kTile.strips][4];

  const TensorMaps& maps;
  const Gemm& g;
  const Plan& plan;
  char* shared;
  Barriers& barriers;
  InputRange range;

  QOPS_DEVICE int tiles() const { return plan.token_tiles * plan.channel_tiles; }

  // The rows of x follow each other without padding. That suits wgmma because the swizzle is a function of
  // the address alone; the rows that it reads past the last token reach only sums that are never stored.
  QOPS_DEVICE int x_pitch() const { return plan.tokens * kRowBytes; }

  QOPS_DEVICE void produce() const {
    const uint64_t keep = ptx::l2_policy(false), weights = ptx::l2_policy(plan.token_tiles == 1);
    Cursor cursor;
    bool my_turn = blockIdx.x % 2;
    for (int tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
      const Region region = region_of<kTile>(tile, g, plan);
      ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int k = range.begin; k < range.end;
           k += kTile.inputs(), cursor.advance(plan.stages), my_turn = !my_turn) {
        char* const stage = shared + cursor.stage * kStage.bytes;
        ptx::Barrier& full = barriers.full[cursor.stage];
        const int chunk = unsigned(k) / Config::kInfo.chunk_inputs(), group = k >> g.group_shift;
        const int row = unsigned(k) / Config::kRowInputs;
        barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
        full.arrive_expecting(maps.stage_bytes);
        ptx::load_box(stage + kStage.codes, maps.codes, 0, chunk, region.channel / kTileChannels, full,
                      weights);
        if (g.scales.data)
          ptx::load_box(stage + kStage.scales, maps.scales, region.channel, group, 0, full, keep);
        if (g.zeros.data)
          ptx::load_box(stage + kStage.zeros, maps.zeros, region.channel, group, 0, full, keep);
        if (plan.pair == 1) {
          ptx::load_box(stage, maps.x, 0, region.token, row, full, keep);
        } else if (my_turn) {
          ptx::load_box_into_pair(stage, maps.x, 0, region.token, row, full);
        }
      }
    }
    // Any earlier, and the next kernel's prefetch would compete with our own loads.
    ptx::release_next_kernel();
    // The partner's consumers still arrive on our barriers, so this CTA must outlive the last of them.
#pragma unroll 1
    for (int i = 0; plan.pair == 2 && i < plan.stages; ++i, cursor.advance(plan.stages)) {
      barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
    }
  }

  QOPS_DEVICE void consume(Seat<kTile> seat) const {
    Cursor cursor;
    for (int tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
      const Region region = region_of<kTile>(tile, g, plan);
      ptx::wait_for_previous_kernel();
      Epilogue<Config>::prefetch(g, region);
      Sums sums = {};
      multiply(sums, cursor, seat);
      const Epilogue<Config> epilogue(g, region, seat);
      wait_for_inboxes();
      if (kTile.warps_k > 1 || plan.reduces) {
        const Cluster cluster{int(blockIdx.y), plan.split, barriers.inbox};
        return reduce_and_store(sums, shared + plan.inbox, seat, cluster, epilogue);
      }
      stage_and_store(sums, shared + plan.inbox, maps.y, region, seat, epilogue);
    }
    ptx::wait_for_stores_to_read();
  }

  QOPS_DEVICE void multiply(Sums& sums, Cursor& cursor, Seat<kTile> seat) const {
    WeightReader<Config> weights(g, seat);
    // A lane for each CTA that loads into our stages tells it when one is free.
    const uint32_t own = barriers.empty[0].address();
    const uint32_t empties = ptx::keep(plan.pair == 2 ? ptx::in_cta(seat.lane % 2, own) : own);
    auto release = [&](int stage) {
      if (seat.lane < plan.pair && stage >= 0) ptx::arrive_at(empties + stage * sizeof(ptx::Barrier));
    };

    int previous = -1;
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += kTile.inputs(), cursor.advance(plan.stages)) {
      const char* const stage = shared + cursor.stage * kStage.bytes;
      const uint64_t x =
          ptx::x_descriptor(stage + seat.warp_k * (kTile.step / Config::kRowInputs) * x_pitch());
      barriers.full[cursor.stage].wait(cursor.parity);
      weights.open(stage);
      if constexpr (Config::kInfo.scales_sums) {
        add_scaled_groups(sums, weights, x, seat.warp_n / 4);
        release(cursor.stage);
      } else {
        // While one batch is in flight, the next is decoded into other registers.
#pragma unroll
        for (int first = 0; first < kTile.step; first += kTile.batch) {
          Fragments a;
          decode(a, weights, first);
          start<true>(sums, a, x, first);
          ptx::wgmma_wait<1>();
          if (first == 0) release(previous);  // only now has its last batch stopped reading x
        }
        previous = cursor.stage;
      }
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release(previous);
  }

  // The batch that starts at input `first` of the step.
  QOPS_DEVICE static void decode(Fragments& a, WeightReader<Config>& weights, int first) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights.decode(a[i], first + i * kFragmentInputs);
    ptx::pin(a);
  }

  template <bool kAdd, class Quads>
  QOPS_DEVICE void start(Quads (&sums)[kTile.strips], const Fragments& a, uint64_t x, int first) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int byte = (first + i * kFragmentInputs) * Config::kInfo.x_bytes;
      const uint64_t b = ptx::advance(x, byte / kRowBytes * x_pitch() + byte % kRowBytes);
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) {
        i == 0 ? ptx::wgmma<Config::kActivation, kAdd>(sums[s], a[i][s], b)
               : ptx::wgmma<Config::kActivation>(sums[s], a[i][s], b);
      }
    }
    ptx::wgmma_commit();
  }

  // Here a batch is a group, whose own sums are scaled and then added. The tokens go in two halves, so that
  // the tensor cores work on one while that happens to the other.
  QOPS_DEVICE void add_scaled_groups(Sums& sums, WeightReader<Config>& weights, uint64_t x,
                                     int warpgroup) const {
    constexpr int kHalves = kTile.step / kTile.batch * 2, kQuads = kTile.quads() / 2;
    typename Config::MmaQuad halves[2][1][kQuads];
    constexpr bool kTakeTurns = kTile.warps() == 8 && kTile.tokens >= 64;
    Fragments a[2];
    float2 scales[2];
#pragma unroll
    for (int i = 0; i < kHalves + 2; ++i) {
      const int group = i / 2, half = i % 2;
      if (i < kHalves && half == 0) {
        scales[group % 2] = weights.group(0).scale;
        decode(a[group % 2], weights, group * kTile.batch);
      }
      if (kTakeTurns && i == (warpgroup == 0 ? plan.turn : plan.turn < 0 ? -1 : 0)) ptx::sync_threads<256>();
      if (group > 0) {
        i <= kHalves ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
        ptx::pin(halves[half]);
        const float2 scale = scales[(group - 1) % 2];
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          const auto v = halves[half][0][quad];
          float4& sum = sums[0][half * kQuads + quad];
          sum = {fmaf(v.x, scale.x, sum.x), fmaf(v.y, scale.x, sum.y), fmaf(v.z, scale.y, sum.z),
                 fmaf(v.w, scale.y, sum.w)};
          ptx::pin(sum);
        }
      }
      if (i < kHalves)
        start<false>(halves[half], a[group % 2], ptx::advance(x, half * kQuads * 8 * kRowBytes),
                     group * kTile.batch);
    }
  }

  // An inbox of its own is open as soon as its barrier exists, and every thread said so at the start. One
  // that reuses the ring opens when all have left the main loop. The producer must wait too: to exit after
  // arriving counts as a second arrival.
  QOPS_DEVICE bool inbox_reuses_ring() const { return plan.inbox == 0; }

  QOPS_DEVICE void wait_for_inboxes() const {
    if (plan.split > 1) {
      if (inbox_reuses_ring()) ptx::cluster_arrive();
      ptx::cluster_wait();
    } else if (inbox_reuses_ring()) {
      ptx::sync_threads<kTile.warps() * 32>();
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(kRegisters<Config>.threads, Config::kTile.resident)
    wgmma_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ Gemm g,
               const __grid_constant__ Plan plan) {
  constexpr Tile kTile = Config::kTile;
  constexpr Registers kShares = kRegisters<Config>;
  char* const shared = ptx::shared_memory();
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + plan.barriers);
  const int warp = ptx::warp_index();
  const Cta<Config> cta{maps, g, plan, shared, barriers, inputs_of(blockIdx.y, plan)};

  // Each initialization costs a fence, so the warps share them out.
  if (ptx::elect_one()) {
    if (warp == kTile.warps()) {
      ptx::prefetch_tensor_map(maps.codes);
      ptx::prefetch_tensor_map(maps.x);
      if (g.scales.data) ptx::prefetch_tensor_map(maps.scales);
      if (g.zeros.data) ptx::prefetch_tensor_map(maps.zeros);
      barriers.inbox.init(1);
    }
#pragma unroll 1
    for (int stage = warp; stage < plan.stages; stage += kShares.threads / 32) {
      barriers.full[stage].init(1);
      barriers.empty[stage].init(kTile.warps() * plan.pair);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  if (plan.pair == 2 || (plan.split > 1 && !cta.inbox_reuses_ring())) ptx::cluster_arrive();
  if (plan.pair == 2) ptx::cluster_wait();

  if (warp >= kTile.warps()) {
    if constexpr (kShares.borrowed) ptx::shrink_registers<kShares.producer>();
    if (warp == kTile.warps() && ptx::elect_one()) cta.produce();
    __syncwarp();
    if (plan.split > 1) cta.wait_for_inboxes();
  } else {
    prefetch_weights<Config>(g, plan, region_of<kTile>(blockIdx.x, g, plan).channel, cta.range);
    if constexpr (kShares.borrowed) ptx::grow_registers<kShares.consumer>();
    cta.consume(Seat<kTile>(warp));
  }
}

}  // namespace

template <Format kFormat>
void launch_wgmma(const Gemm& g, const Plan& plan, Queue queue) {
  const TensorMaps maps = make_tensor_maps(g, plan);
  with_config<Loop::kWgmma, kFormat>(g.activation, plan.tile, [&]<class Config>(Config) {
    const Shape shape{dim3(plan.clusters, plan.split), kRegisters<Config>.threads, plan.shared_bytes,
                      plan.split, plan.pair};
    launch<wgmma_gemm<Config>, kWgmmaSharedBytes>(shape, queue, maps, g, plan);
  });
}

template void launch_wgmma<Format::QOPS_FORMAT>(const Gemm&, const Plan&, Queue);

}  // namespace qops
