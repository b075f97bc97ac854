// The Hopper main loop, compiled once for each QOPS_UNIT of formats.
//
// One producer thread fills a ring of stages through TMA. Warpgroups of consumers decode the weights into
// registers and multiply them with x, which wgmma reads from the stage. TMA pads every edge with zeros, so
// the loop has no bounds to check.
//
// Where k is not shared, a CTA is persistent and its producer runs ahead into the next tile. Two such CTAs
// may form a pair, whose producers take turns to load x for both; that halves the larger part of the traffic
// from L2. Where k is shared, among the warpgroups of a CTA or the CTAs of a cluster, each has just one tile.
#include "gemm/mma_step.cuh"
#include "gemm/wgmma_step.cuh"
#include "ptx/ptx_hopper.cuh"
#include "runtime/launch.cuh"

#include "gemm/epilogue/reduce.cuh"
#include "gemm/epilogue/staging.cuh"
#include "gemm/tensor_maps.h"

namespace qops {
namespace {

// A large tile needs more than an equal share of the registers, and takes them from the producer. Only a
// whole warpgroup can give them up.
struct Registers {
  bool borrowed;
  int threads, producer, consumer;
};

constexpr Registers registers_of(Tile tile, FormatInfo format) {
  const int wanted =
      tile.sums() * (format.scales_sums ? 2 : 1) + 32 * (tile.strips + format.scales_x_groups());
  const bool borrowed = wanted >= (tile.warps() > 8 ? 96 : 128);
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
  static constexpr bool kMayReduce = !Config::kIsGrouped || !kTile.is_tall();

  const TensorMaps& maps;
  const Gemms& all;
  const Gemm& g;  // the first part, for what they all share
  const Plan& plan;
  const Groups& groups;
  char* shared;
  Barriers& barriers;
  InputRange range;
  typename Config::Scheduler scheduler{g, plan, groups};

  QOPS_DEVICE void produce() const {
    const bool read_once = Config::kIsGrouped ? !kTile.is_tall() : plan.token_tiles == 1;
    const uint64_t keep = ptx::l2_policy(false), weights = ptx::l2_policy(read_once);
    Cursor cursor;
    bool my_turn = blockIdx.x % 2;
    for (int tile = blockIdx.x; tile < scheduler.tiles(); tile += gridDim.x) {
      const Region<Config> region = scheduler.region(tile);
      const int grains = Config::kIsGrouped ? ceil_div(region.tokens(), kTile.grain()) : 0;
      ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int k = range.begin; k < range.end;
           k += kTile.inputs(), cursor.advance(plan.stages), my_turn = !my_turn) {
        char* const stage = shared + cursor.stage * kStage.bytes;
        ptx::Barrier& full = barriers.full[cursor.stage];
        const int slab = unsigned(k) / slab_inputs(Config::kInfo), group = k >> g.group_shift;
        const int row = unsigned(k) / Config::kRowInputs;
        barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
        full.arrive_expecting(maps.stage_bytes +
                              grains * kTile.grain() * kTile.inputs() * Config::kInfo.x_bytes);
#pragma unroll
        for (int p = 0; p < Config::kPanels; ++p) {
          const Place place = region.panel(p);
          const PartMaps& part = maps.parts[place.part];
          auto load_table = [&](int offset, const CUtensorMap& map, Table table, int room) {
            const int entry_bytes = Config::kInfo.is_marlin() ? room : size_of(table.type);
            char* const panel = stage + offset + p * Config::kPanelEntries * entry_bytes;
            const int column = place.channel >> entry_shift(Config::kInfo, table);
            if (table.data) ptx::load_box(panel, map, column, group, place.expert, full, keep);
          };
          char* const codes = stage + kStage.codes + p * (kStage.scales - kStage.codes) / Config::kPanels;
          const int first_tile = place.expert * g.tiles() + unsigned(place.channel) / kTileChannels;
          ptx::load_box(codes, part.codes, 0, slab, first_tile, full, weights);
          load_table(kStage.scales, part.scales, g.scales, Config::kInfo.scale_bytes);
          load_table(kStage.zeros, part.zeros, g.zeros, Config::kInfo.zero_bytes);
        }
        if constexpr (Config::kIsGrouped) {
#pragma unroll 1
          for (int token = 0; token < region.tokens(); token += kTile.grain()) {
#pragma unroll
            for (int i = 0; i < kTile.inputs() / Config::kRowInputs; ++i) {
              char* const box = stage + (i * kTile.tokens + token) * kRowBytes;
              ptx::load_box(box, maps.x, 0, region.token + token, row + i, full, keep);
            }
          }
        } else if (plan.pair == 1) {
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
    for (int tile = blockIdx.x; tile < scheduler.tiles(); tile += gridDim.x) {
      const Region<Config> region = scheduler.region(tile);
      ptx::wait_for_previous_kernel();
      Epilogue<Config>::prefetch(all.parts, region);
      compute(region, cursor, seat);
      if (reduces()) return;
    }
    ptx::wait_for_stores_to_read();
    // Only a cluster that has no tile comes here with a split, and it must still finish its barrier.
    if (Config::kIsGrouped && plan.split > 1) wait_for_inboxes();
  }

  // The width of a wgmma is fixed when compiling, so a grouped tile has code for each number of grains. Each
  // has its own epilogue too: ptxas has no registers to bring sums of different widths to one place.
  template <int kTokens = kTile.tokens>
  QOPS_DEVICE void compute(const Region<Config>& region, Cursor& cursor, Seat<kTile> seat) const {
    if constexpr (constexpr int kFewer = kTokens - kTile.grain(); Config::kIsGrouped && kFewer > 0) {
      if (region.tokens() <= kFewer) return compute<kFewer>(region, cursor, seat);
    }
    typename Config::template SumsOf<kTokens / 8> sums = {};
    multiply(sums, cursor, seat, region.token);
    WeightReader<Config>::sort(sums);
    const Epilogue<Config> epilogue(
        all.parts, region, Config::kInfo.is_marlin() ? finishing_seat<Config>(seat, plan) : seat, gate());
    wait_for_inboxes();
    if (reduces()) {
      const Cluster cluster{int(blockIdx.y), plan.split, barriers.inbox};
      reduce_and_store(sums, shared + plan.inbox, seat, cluster, epilogue);
    } else if constexpr (kTile.warps_k == 1) {
      stage_and_store(sums, shared + plan.inbox, maps.parts[region.first.part].y, region, seat, epilogue);
    }
  }

  QOPS_DEVICE bool reduces() const { return kTile.warps_k > 1 || (kMayReduce && plan.reduces); }

  QOPS_DEVICE typename Config::Gate gate() const {
    if constexpr (Config::kIsGrouped) {
      return groups.gate;
    } else {
      return all.gate;
    }
  }

  template <class Sums>
  QOPS_DEVICE void multiply(Sums& sums, Cursor& cursor, Seat<kTile> seat, int token) const {
    // A lane for each CTA that loads into our stages tells it when one is free.
    const uint32_t own = barriers.empty[0].address();
    const uint32_t empties = ptx::keep(plan.pair == 2 ? ptx::in_cta(seat.lane % 2, own) : own);
    auto release = [&](int stage) {
      if (seat.lane < plan.pair && stage >= 0) ptx::arrive_at(empties + stage * sizeof(ptx::Barrier));
    };

    // TMA packs the rows of x without padding. The rows that an MMA reads past the last token reach only sums
    // that are never stored.
    std::conditional_t<kTile.batch == 0, MmaStep<Config>, WgmmaStep<Config>> step(g, seat, plan.tokens);
    int in_flight = -1;
    auto take_stage = [&](int k) {
      const char* const stage = shared + cursor.stage * kStage.bytes;
      barriers.full[cursor.stage].wait(cursor.parity);
      if constexpr (kTile.batch == 0) {
        step.multiply(sums, stage);
        release(cursor.stage);
      } else if constexpr (Config::kInfo.scales_sums) {
        step.multiply(sums, stage, XScales(g, token + seat.first_token()), k);
        release(cursor.stage);
      } else {
        step.start(sums, stage, [&] { release(in_flight); });
        in_flight = cursor.stage;
      }
    };
    if constexpr (Config::kIsGrouped && kTile.batch > 0) {
      // An iteration first waits for the last batch of the one before. Unless a stage precedes the loop,
      // ptxas takes that batch's registers for live all round the loop over tiles, and so those of every
      // width.
      ptx::pin(sums);
      const int begin = kMayReduce ? range.begin : 0;
      take_stage(begin), cursor.advance(plan.stages);
#pragma unroll 1
      for (int k = begin + kTile.inputs(); k < ptx::uniform(range.end);
           k += kTile.inputs(), cursor.advance(plan.stages))
        take_stage(k);
    } else {
#pragma unroll 1
      for (int k = range.begin; k < range.end; k += kTile.inputs(), cursor.advance(plan.stages))
        take_stage(k);
    }
    if constexpr (kTile.batch > 0) step.finish(sums);
    release(in_flight);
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
    wgmma_gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ Gemms all,
               const __grid_constant__ Plan plan, const __grid_constant__ Groups groups) {
  constexpr Tile kTile = Config::kTile;
  constexpr Registers kShares = kRegisters<Config>;
  char* const shared = ptx::shared_memory();
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + plan.barriers);
  const int warp = ptx::warp_index();
  const Gemm& g = all.parts[0];
  const Cta<Config> cta{maps, all, g, plan, groups, shared, barriers, inputs_of(blockIdx.y, plan)};
  const Region<Config> first = cta.scheduler.forecast();

  // Each initialization costs a fence, so the warps share them out.
  if (ptx::elect_one()) {
    if (warp == kTile.warps()) {
      for (int p = 0; p <= first.gated; ++p) {
        const PartMaps& part = maps.parts[first.panel(p).part];
        ptx::prefetch_tensor_map(part.codes);
        if (g.scales.data) ptx::prefetch_tensor_map(part.scales);
        if (g.zeros.data) ptx::prefetch_tensor_map(part.zeros);
      }
      ptx::prefetch_tensor_map(maps.x);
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
#pragma unroll 1
    for (int p = 0; p < Config::kPanels; ++p) {
      prefetch_weights<Config>(all.parts[first.panel(p).part], plan, first.panel(p), cta.range);
    }
    if constexpr (kShares.borrowed) ptx::grow_registers<kShares.consumer>();
    cta.consume(Seat<kTile>(warp));
  }
}

}  // namespace

template <Format kFormat>
void launch_wgmma(const Gemms& all, const Plan& plan, const Groups& groups, Queue queue) {
  const TensorMaps maps = make_tensor_maps(all, plan, groups.experts);
  with_config<Loop::kWgmma, kFormat>(
      all.parts[0].activation, plan.tile, groups.experts > 0, [&]<class Config>(Config) {
        const Shape shape{dim3(plan.clusters, plan.split), kRegisters<Config>.threads, plan.shared_bytes,
                          plan.split, plan.pair};
        launch<wgmma_gemm<Config>, kWgmmaSharedBytes>(shape, queue, maps, all, plan, groups);
      });
}

#define QOPS_FORMAT(name) \
  template void launch_wgmma<Format::k##name>(const Gemms&, const Plan&, const Groups&, Queue);
QOPS_UNIT

}  // namespace qops
