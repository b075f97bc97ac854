// The Hopper main loop, compiled once for each QOPS_FORMAT.
//
// One producer thread fills a ring of stages through TMA. Warpgroups of consumers decode the weights into
// registers and multiply them with x, which wgmma reads from the stage. TMA pads every edge with zeros, so
// the loop has no bounds to check.
//
// Where k is not shared, a CTA is persistent and its producer runs ahead into the next tile. Where it is,
// among the warpgroups of a CTA or the CTAs of a cluster, the grid has one cluster for each tile.
#include "launch.cuh"
#include "ptx_hopper.cuh"
#include "ptx_wgmma.cuh"
#include "reduce.cuh"
#include "tensor_maps.h"

namespace qops {
namespace {

// A large tile needs more than an equal share of the registers, and takes them from the producer. Only a
// whole warpgroup can give them up.
constexpr bool borrows_registers(Tile tile) {
  return tile.tokens * tile.strips >= 192 || (tile.strips == 2 && tile.tokens >= 64);
}
constexpr int threads(Tile tile) { return tile.warps() * 32 + (borrows_registers(tile) ? 128 : 32); }
constexpr int producer_registers(Tile tile) {
  return tile.warps() == 8 && tile.tokens * tile.strips <= 256 ? 40 : 24;
}
constexpr int consumer_registers(Tile tile) {
  const int at_launch = 65536 / threads(tile) / 8 * 8, warpgroups = tile.warps() / 4;
  return (at_launch * (warpgroups + 1) - producer_registers(tile)) / warpgroups / 8 * 8;
}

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

  QOPS_DEVICE void send(int owner, float4* place, float4 sum) const { ptx::send(owner, place, sum, arrived); }

  QOPS_DEVICE void receive(int bytes) const {
    if (bytes == 0) return;
    if (threadIdx.x == 0) arrived.arrive_expecting(bytes);
    arrived.wait_for_cluster(0);
  }
};

// The grid is (clusters, split), and a cluster lies along y.
template <class T, Format kFormat, Tile kTile>
struct Cta {
  static constexpr StageLayout kStage = stage_layout(kTile, kFormat);
  static constexpr int kBlockBytes = kTile.tokens * kBlockInputs * sizeof(T);
  static_assert(kTile.warps_n % 4 == 0 && kTile.step / kTile.batch % 2 == 0);

  const Gemm& g;
  const Plan& plan;
  char* shared;
  Barriers& barriers;
  int rank, first_tile, clusters;
  InputRange range;

  QOPS_DEVICE int tiles() const { return plan.token_tiles * plan.channel_tiles; }

  QOPS_DEVICE void produce(const TensorMaps& maps) const {
    const uint64_t keep = ptx::l2_policy(false), weights = ptx::l2_policy(plan.token_tiles == 1);
    Cursor cursor;
    Corner corner = corner_of<kTile>(first_tile, plan);
    ptx::wait_for_previous_kernel();
    if (plan.flags & 1) ptx::release_next_kernel();
    for (int tile = first_tile; tile < tiles(); tile += clusters, corner = corner_of<kTile>(tile, plan)) {
#pragma unroll 1
      for (int k = range.begin; k < range.end; k += kTile.inputs(), cursor.advance(plan.stages)) {
        char* const stage = shared + cursor.stage * kStage.bytes;
        ptx::Barrier& full = barriers.full[cursor.stage];
        const int chunk = unsigned(k) / info(kFormat).chunk_inputs(), group = k >> g.group_shift;
        barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
        full.arrive_expecting(maps.stage_bytes);
        ptx::load_box(stage + kStage.codes, maps.codes, 0, chunk, corner.channel / kTileChannels, full,
                      weights);
        ptx::load_box(stage + kStage.scales, maps.scales, corner.channel, group, 0, full, keep);
        if (g.zeros.data)
          ptx::load_box(stage + kStage.zeros, maps.zeros, corner.channel, group, 0, full, keep);
        ptx::load_box(stage, maps.x, 0, corner.token, unsigned(k) / kBlockInputs, full, keep);
      }
    }
    // Any earlier, and the next kernel's prefetch would compete with our own loads.
    ptx::release_next_kernel();
  }

  QOPS_DEVICE void consume(Seat<kTile> seat) const {
    Cursor cursor;
    for (int tile = first_tile; tile < tiles(); tile += clusters) {
      const Corner corner = corner_of<kTile>(tile, plan);
      ptx::wait_for_previous_kernel();
      const Epilogue<T, kTile> epilogue(g.out, g.m, g.n, corner, seat, Decoder<T, kFormat>::kResultScale);
      Sums<kTile> sums = {};
      multiply(sums, cursor, seat);
      if (kTile.warps_k == 1 && plan.split == 1) {
        epilogue.store(sums);
      } else {
        wait_for_inboxes();
        reduce_and_store(sums, shared + plan.inbox, seat, Cluster{rank, plan.split, barriers.inbox},
                         epilogue);
        if (plan.flags & 16 && plan.split > 1) ptx::cluster_arrive(), ptx::cluster_wait();
        return;
      }
    }
  }

  // While one batch of wgmmas is in flight, the next is decoded into other registers.
  QOPS_DEVICE void multiply(Sums<kTile>& sums, Cursor& cursor, Seat<kTile> seat) const {
    WeightReader<T, kFormat, kTile> weights(g, seat);
    int previous = -1;
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += kTile.inputs(), cursor.advance(plan.stages)) {
      const char* const stage = shared + cursor.stage * kStage.bytes;
      const uint64_t x = ptx::x_descriptor(stage + seat.warp_k * (kTile.step / kBlockInputs) * kBlockBytes);
      barriers.full[cursor.stage].wait(cursor.parity);
      weights.open(stage);
#pragma unroll
      for (int batch = 0; batch < kTile.step; batch += kTile.batch) {
        uint32_t a[kTile.batch / 16][kTile.strips][4];
#pragma unroll
        for (int i = 0; i < kTile.batch / 16; ++i) weights.decode(a[i], batch + 16 * i);
        ptx::pin(a);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kTile.batch / 16; ++i) {
          const int input = batch + 16 * i;
          const uint64_t b =
              ptx::advance(x, input / kBlockInputs * kBlockBytes + input % kBlockInputs * sizeof(T));
#pragma unroll
          for (int s = 0; s < kTile.strips; ++s) ptx::wgmma<T>(sums[s], a[i][s], b);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        // Only now has the last batch of the previous stage stopped reading its x.
        if (batch == 0 && previous >= 0 && seat.lane == 0) barriers.empty[previous].arrive();
      }
      previous = cursor.stage;
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    if (seat.lane == 0) barriers.empty[previous].arrive();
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

template <class T, Format kFormat, int kIndex, Tile kTile = kWgmmaTiles[kIndex]>
QOPS_DEVICE void run(const TensorMaps& maps, const Gemm& g, const Plan& plan) {
  char* const shared = ptx::shared_memory();
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + plan.barriers);
  const int warp = ptx::warp_index();
  const Cta<T, kFormat, kTile> cta{g,
                                   plan,
                                   shared,
                                   barriers,
                                   int(blockIdx.y),
                                   int(blockIdx.x),
                                   int(gridDim.x),
                                   inputs_of(blockIdx.y, plan)};

  // Each initialization costs a fence, so the warps share them out.
  if (ptx::elect_one()) {
    if (warp == kTile.warps()) {
      ptx::prefetch_tensor_map(maps.codes);
      ptx::prefetch_tensor_map(maps.x);
      ptx::prefetch_tensor_map(maps.scales);
      if (g.zeros.data) ptx::prefetch_tensor_map(maps.zeros);
      barriers.inbox.init(1);
    }
#pragma unroll 1
    for (int stage = warp; stage < plan.stages; stage += threads(kTile) / 32) {
      barriers.full[stage].init(1);
      barriers.empty[stage].init(kTile.warps());
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  if (plan.split > 1 && !cta.inbox_reuses_ring()) ptx::cluster_arrive();

  if (warp >= kTile.warps()) {
    if constexpr (borrows_registers(kTile)) ptx::shrink_registers<producer_registers(kTile)>();
    if (warp == kTile.warps() && ptx::elect_one()) cta.produce(maps);
    __syncwarp();
    if (plan.split > 1) cta.wait_for_inboxes();
  } else {
    prefetch_weights<kFormat, kTile, kTile.warps() * 32>(
        g, plan, corner_of<kTile>(cta.first_tile, plan).channel, cta.range);
    if constexpr (borrows_registers(kTile)) ptx::grow_registers<consumer_registers(kTile)>();
    cta.consume(Seat<kTile>(warp));
  }
}

template <class T, Format kFormat, int kIndex>
__global__ void __launch_bounds__(threads(kWgmmaTiles[kIndex]), kWgmmaTiles[kIndex].resident)
    wgmma_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ Gemm g,
               const __grid_constant__ Plan plan) {
  run<T, kFormat, kIndex>(maps, g, plan);
}

}  // namespace

template <Format kFormat>
void launch_wgmma(const Gemm& g, const Plan& plan, Queue queue) {
  const Tile tile = kWgmmaTiles[plan.tile];
  const TensorMaps maps = make_tensor_maps(g, tile);
  const Shape shape{dim3(plan.clusters, plan.split), threads(tile), plan.shared_bytes, plan.split};
  with_variant<kWgmmaTiles.size()>(g.activation, plan.tile, [&](auto t, auto index) {
    launch<wgmma_gemm<decltype(t), kFormat, index.value>, kWgmmaSharedBytes>(shape, queue, maps, g, plan);
  });
}

template void launch_wgmma<Format::QOPS_FORMAT>(const Gemm&, const Plan&, Queue);

}  // namespace qops
