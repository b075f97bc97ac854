// The Hopper main loop, compiled once for each QOPS_UNIT of formats.
//
// One producer thread fills a ring of stages through TMA. Warpgroups of consumers decode the weights into
// registers and multiply them with x, which wgmma reads from the stage. TMA pads every edge with zeros, so
// the loop has no bounds to check.
//
// Where k is not shared, a CTA is persistent and its producer runs ahead into the next tile. Two such CTAs
// may form a pair, whose producers take turns to load x for both; that halves the larger part of the traffic
// from L2. Under stream-K a CTA may also start or finish a tile that others share (mail.cuh). Where all of k
// is split evenly, among the warpgroups of a CTA or among several CTAs, each has just one tile.
#include "experts/gatherer.cuh"
#include "experts/routing.cuh"
#include "gemm/stage_loop.cuh"
#include "ptx/ptx_hopper.cuh"
#include "runtime/launch.cuh"

#include "gemm/epilogue/mail.cuh"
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

constexpr Registers registers_of(Tile tile, FormatInfo format, bool has_spare) {
  const int wanted =
      tile.sums() * (format.scales_sums ? 2 : 1) + 32 * (tile.strips + format.scales_x_groups());
  const bool borrowed = wanted >= (tile.warps() > 8 ? 96 : 128);
  const int warpgroups = tile.warps() / 4,
            threads = tile.warps() * 32 + (borrowed ? 128 : 32 + 32 * has_spare);
  const int at_launch = 65536 / threads / 8 * 8, producer = warpgroups == 2 ? 40 : 32;
  return {borrowed, threads, producer, (at_launch * (warpgroups + 1) - producer) / warpgroups / 8 * 8};
}

template <class Config>
constexpr Registers kRegisters =
    registers_of(Config::kTile, Config::kInfo,
                 Config::kIsGrouped || Config::kMayStream || Config::kInfo.scales_x_groups());

// The grid is (CTAs along the tiles, split), or see `first_turn`. A cluster is a pair along x, or a split
// along y.
template <class Config>
struct Cta {
  static constexpr Tile kTile = Config::kTile;
  static constexpr StageLayout kStage = Config::kStage;
  static constexpr bool kMayReduce = !Config::kIsGrouped || !kTile.is_tall();
  static constexpr bool kMaySort = Config::kIsGrouped && kTile.tokens == kShortTile;
  static constexpr int kSpareWarps = kRegisters<Config>.threads / 32 - kTile.warps() - 1;
  using Ring = qops::Ring<kStage.bytes>;

  const TensorMaps& maps;
  const Gemms& all;
  const Gemm& g;  // the first part, for what they all share
  const Plan& plan;
  const Groups& groups;
  char* shared;
  Barriers& barriers;
  typename Config::Scheduler scheduler{g, plan, groups, own_list()};

  QOPS_DEVICE ShortList* own_list() const {
    return kMaySort && groups.unsorted.pairs ? reinterpret_cast<ShortList*>(shared + plan.short_list)
                                             : nullptr;
  }

  QOPS_DEVICE bool gathers() const { return Config::kIsGrouped && groups.sources; }

  // Threads that copy into each stage, beside the producer.
  QOPS_DEVICE int copiers() const {
    return Config::kInfo.scales_x_groups() ? 32 : gathers() * kSpareWarps * 32;
  }

  // Only the first GEMM gathers. The second starts after it has waited, and so need not wait for the ids.
  QOPS_DEVICE void sort() const {
    if (gathers()) ptx::wait_for_previous_kernel();
    const int row = sort_in_warp(groups.unsorted, *own_list()), pair = threadIdx.x % 32;
    if (gathers() && blockIdx.x + blockIdx.y == 0 && pair < groups.unsorted.pairs)
      groups.unsorted.rows[pair] = row;
  }

  struct Turn {
    bool exists;
    InputRange range;
    Region<Config> region;
  };

  QOPS_DEVICE Turn turn_at(int index) const {
    const Stint stint = stint_at<Config>(index, plan);
    if (stint.tile >= scheduler.tiles()) return {};
    return {true, stint.range, scheduler.region(stint.tile)};
  }

  // Experts must wait to learn theirs.
  QOPS_DEVICE Turn first_turn_if_dense() const { return Config::kIsGrouped ? Turn{} : turn_at(first_turn()); }

  // Until every warp has initialized its own, in both CTAs of a pair.
  QOPS_DEVICE void wait_for_barriers() const {
    ptx::meet_all_roles();
    if (plan.pair == 2) ptx::cluster_wait();
  }

  // Calls `work` with each of the CTA's turns, and returns their end.
  QOPS_DEVICE int for_each_turn(Turn turn, auto work) const {
    for (int index = first_turn();; index += gridDim.x) {
      if constexpr (Config::kIsGrouped) turn = turn_at(index);
      if (!turn.exists) return index;
      work(index, turn.range, turn.region);
      if (reduces()) return index + gridDim.x;
      if constexpr (!Config::kIsGrouped) turn = turn_at(index + gridDim.x);
    }
  }

  QOPS_DEVICE void produce(const Turn& first) const {
    const bool read_once = Config::kIsGrouped ? !kTile.is_tall() : plan.token_tiles == 1;
    const uint64_t keep = ptx::l2_policy(false), weights = ptx::l2_policy(read_once);
    Ring ring(shared, barriers, plan);
    bool my_turn = blockIdx.x % 2;
    const int end = for_each_turn(first, [&](int, InputRange range, const Region<Config>& region) {
      const int grains = Config::kIsGrouped && !gathers() ? ceil_div(region.tokens(), kTile.grain()) : 0;
#pragma unroll 1
      for (int k = range.begin; k < range.end; k += kTile.inputs(), ring.advance(), my_turn = !my_turn) {
        ptx::Barrier& full = ring.full();
        const int slab = unsigned(k) / slab_inputs(Config::kInfo), group = k >> g.group_shift;
        const int row = unsigned(k) / Config::kRowInputs;
        char* const stage = ring.wait_until_empty();
        if constexpr (Config::kIsGrouped) barriers.notes[ring.index()] = scheduler.note_of(region);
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
            if (room > 0 && table.data) ptx::load_box(panel, map, column, group, place.expert, full, keep);
          };
          char* const codes = stage + kStage.codes + p * (kStage.scales - kStage.codes) / Config::kPanels;
          const int first_tile = place.expert * g.tiles() + unsigned(place.channel) / kTileChannels;
          if (p == 0) ptx::wait_for_previous_kernel();  // here, where all that the load needs is at hand
          ptx::load_box(codes, part.codes, 0, slab, first_tile, full, weights);
          load_table(kStage.scales, part.scales, g.scales, Config::kInfo.scale_bytes);
          load_table(kStage.zeros, part.zeros, g.zeros, Config::kInfo.zero_bytes);
        }
        if constexpr (Config::kIsGrouped) {
#pragma unroll 1
          for (int token = 0; token < grains * kTile.grain(); token += kTile.grain()) {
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
    });
    // Any earlier, and the next kernel's prefetch would compete with our own loads.
    ptx::release_next_kernel();
    if constexpr (Config::kMayStream) {
#pragma unroll 1
      for (int back = stint_at<Config>(end - gridDim.x, plan).takes_over; back > 0; --back)
        Relay<Config>::fetch({all, plan, int(blockIdx.x) - back * plan.pair}, ring);
    }
    // The partner's consumers still arrive on our barriers, so this CTA must outlive the last of them.
#pragma unroll 1
    for (int i = 0; plan.pair == 2 && i < plan.stages; ++i, ring.advance()) ring.wait_until_empty();
  }

  // For a copier. `prepare(region)` gives the function that copies its share of a stage at input k.
  QOPS_DEVICE void copy_into_stages(const Turn& first, auto prepare) const {
    ptx::wait_for_previous_kernel();
    Ring ring(shared, barriers, plan);
    for_each_turn(first, [&](int, InputRange range, const Region<Config>& region) {
      const auto copy = prepare(region);
#pragma unroll 1
      for (int k = range.begin; k < range.end; k += kTile.inputs(), ring.advance()) {
        copy(ring.wait_until_empty(), k);
        ring.full().arrive_after_copies();
      }
    });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // The warps after the producer's copy what TMA cannot, or one of them posts the mail of stream-K.
  QOPS_DEVICE void assist(const Turn& first, int warp) const {
    if constexpr (Config::kIsGrouped) {
      if (!gathers()) return;
      copy_into_stages(first, [&](const Region<Config>& region) {
        return Gatherer<Config, kSpareWarps>(g, scheduler.sources() + region.token, region.tokens(), warp);
      });
    } else if constexpr (Config::kInfo.scales_x_groups()) {
      if (warp > 0) return;
      copy_into_stages(first, [&](const Region<Config>& region) {
        return [&, token = region.token](char* stage, int k) { copy_x_scales<Config>(stage, g, token, k); };
      });
    } else if constexpr (Config::kMayStream) {
      if (plan.share && warp == 0 && stint_at<Config>(plan.whole_tiles + blockIdx.x, plan).hands_over)
        Relay<Config>::post({all, plan, int(blockIdx.x)});
    }
  }

  QOPS_DEVICE void consume(const Turn& first, Seat<kTile> seat) const {
    ptx::wait_for_previous_kernel();
    Ring ring(shared, barriers, plan);
    if constexpr (Config::kIsGrouped) {  // experts' tiles may be so short that finding them would show
      for (int left = scheduler.tiles() - blockIdx.x; left > 0; left -= gridDim.x) {
        ring.wait_until_full();
        compute(0, inputs_of(blockIdx.y, plan), scheduler.from_note(barriers.notes[ring.index()]), ring,
                seat);
        if (reduces()) return;
      }
      // Only a cluster that has no tile comes here with a split, and it must still finish its barrier.
      if (plan.split > 1) wait_for_inboxes();
    } else {
      for_each_turn(first,
                    [&](auto... turn) __attribute__((always_inline)) { compute(turn..., ring, seat); });
    }
    ptx::wait_for_stores_to_read();
  }

  // The width of a wgmma is fixed when compiling, so a grouped tile has code for each number of grains. Each
  // has its own epilogue too: ptxas has no registers to bring sums of different widths to one place.
  template <int kTokens = kTile.tokens>
  QOPS_DEVICE void compute(int turn, InputRange range, const Region<Config>& region, Ring& ring,
                           Seat<kTile> seat) const {
    if constexpr (constexpr int kFewer = kTokens - kTile.grain(); Config::kIsGrouped && kFewer > 0) {
      if (region.tokens() <= kFewer) return compute<kFewer>(turn, range, region, ring, seat);
    }
    Epilogue<Config>::prefetch(all.parts, region);
    typename Config::template SumsOf<kTokens / 8> sums = {};
    multiply<Config>(sums, range.end - range.begin, ring, g, seat, plan.tokens);
    if constexpr (Config::kMayStream) {
      // Anew, to spare the loop its registers.
      const Stint stint = stint_at<Config>(ptx::uniform(turn), plan);
      if (stint.hands_over) return Relay<Config>::hand_over(sums, {all, plan, int(blockIdx.x)});
#pragma unroll 1
      for (int back = stint.takes_over; back > 0; --back) Relay<Config>::take_over(sums, ring);
    }
    WeightReader<Config>::sort(sums);
    auto epilogue = [&](const Region<Config>& part, Seat<kTile> finisher) {
      return Epilogue<Config>(all.parts, part, finisher, gate());
    };
    const Seat<kTile> twin = WeightReader<Config>::twin(seat);
    wait_for_inboxes();
    if (reduces()) {
      const Team<Config> team{all, plan, shared + plan.inbox, barriers.inbox};
      reduce_and_store(sums, region, team.inbox, seat, team, epilogue);
    } else if constexpr (Config::kIsGrouped && kTokens <= kUnstagedTokens) {
      epilogue(region, twin).store_all(sums);
    } else if constexpr (kTile.warps_k == 1) {
      const CUtensorMap& y = maps.parts[region.first.part].y;
      stage_and_store(sums, shared + plan.inbox, y, region, seat, epilogue(region, twin));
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

  // An inbox of its own is open as soon as its barrier exists, and every thread said so at the start. One
  // that reuses the ring opens when all have left the main loop. The producer must wait too: to exit after
  // arriving counts as a second arrival.
  QOPS_DEVICE bool inbox_reuses_ring() const { return plan.inbox == 0; }

  QOPS_DEVICE void wait_for_inboxes() const {
    if (plan.cluster_split() > 1) {
      if (inbox_reuses_ring()) ptx::cluster_arrive();
      ptx::cluster_wait();
    } else if (inbox_reuses_ring()) {
      ptx::sync_threads<kTile.warps() * 32>();
    }
  }
};

QOPS_DEVICE void prefetch_maps(const PartMaps& maps, const Gemm& g, const Plan& plan) {
  ptx::prefetch_tensor_map(maps.codes);
  if (g.scales.data) ptx::prefetch_tensor_map(maps.scales);
  if (g.zeros.data) ptx::prefetch_tensor_map(maps.zeros);
  if (!plan.reduces) ptx::prefetch_tensor_map(maps.y);
}

template <class Config>
__global__ void __launch_bounds__(kRegisters<Config>.threads, Config::kTile.resident)
    wgmma_gemm(const __grid_constant__ Plan plan, const __grid_constant__ Gemms all,
               const __grid_constant__ Groups groups, const __grid_constant__ TensorMaps maps) {
  constexpr Tile kTile = Config::kTile;
  constexpr Registers kShares = kRegisters<Config>;
  const int warp = ptx::warp_index();
  char* const shared = ptx::shared_memory();
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + plan.barriers);
  const Gemm& g = all.parts[0];
  const Cta<Config> cta{maps, all, g, plan, groups, shared, barriers};

  // Each initialization costs a fence, so the warps share them out.
  if (ptx::elect_one()) {
#pragma unroll 1
    for (int stage = warp; warp < kTile.warps() && stage < plan.stages; stage += kTile.warps()) {
      barriers.full[stage].init(1 + cta.copiers());
      barriers.empty[stage].init(kTile.warps() * plan.pair);
    }
    if (warp == kTile.warps()) barriers.inbox.init(1), ptx::prefetch_tensor_map(maps.x);
    if (const int part = kTile.warps() - 1 - warp; unsigned(part) < all.count)
      prefetch_maps(maps.parts[part], g, plan);
    ptx::publish_barriers();
  }
  if (plan.pair == 2 || (plan.cluster_split() > 1 && !cta.inbox_reuses_ring())) ptx::cluster_arrive();

  // The roles find their first turn apart, since only the consumers can keep theirs in uniform registers.
  if (warp >= kTile.warps()) {
    if (warp > kTile.warps() && cta.own_list()) cta.sort();
    const auto first = cta.first_turn_if_dense();
    cta.wait_for_barriers();
    if constexpr (kShares.borrowed) ptx::shrink_registers<kShares.producer>();
    if (warp == kTile.warps() && ptx::elect_one()) cta.produce(first);
    if (warp > kTile.warps()) cta.assist(first, warp - kTile.warps() - 1);
    __syncwarp();
    if (plan.cluster_split() > 1) cta.wait_for_inboxes();
  } else {
    const Seat<kTile> seat(warp);
    const auto first = cta.first_turn_if_dense();
    cta.wait_for_barriers();
    if constexpr (Config::kIsGrouped) {
      prefetch_weights(all.parts, plan, cta.scheduler.forecast(), inputs_of(blockIdx.y, plan), seat);
    } else {
      prefetch_weights(all.parts, plan, first.region, first.range, seat);
    }
    if constexpr (kShares.borrowed) ptx::grow_registers<kShares.consumer>();
    cta.consume(first, seat);
  }
}

}  // namespace

template <Format kFormat>
void launch_wgmma(const Gemms& all, const Plan& plan, const Groups& groups, Queue queue) {
  const TensorMaps maps = make_tensor_maps(all, plan, groups.experts);
  with_config<Loop::kWgmma, kFormat>(
      all.parts[0].activation, plan.tile, groups.experts > 0, [&]<class Config>(Config) {
        const int width = plan.split > plan.cluster_split() ? plan.pair : plan.clusters;
        const Shape shape{dim3(width, plan.split, plan.clusters / width), kRegisters<Config>.threads,
                          plan.shared_bytes, plan.cluster_split(), plan.pair};
        launch<wgmma_gemm<Config>, kWgmmaSharedBytes>(shape, queue, plan, all, groups, maps);
      });
}

#define QOPS_FORMAT(name) \
  template void launch_wgmma<Format::k##name>(const Gemms&, const Plan&, const Groups&, Queue);
QOPS_UNIT

}  // namespace qops
