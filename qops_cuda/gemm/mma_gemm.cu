// The main loop for every GPU from sm_80 on, compiled once for each QOPS_UNIT of formats.
//
// All threads fill a ring of stages with cp.async, and all multiply with mma.sync. Stages, decoders and the
// epilogue are the Hopper loop's. There are no clusters, so CTAs that share a tile's k write float32 partial
// sums, and partials.cu adds them.
//
// What lies beyond the last token or channel is never copied. The garbage there reaches only sums that are
// never stored; beyond the last input, a warp skips its step.
#include "gemm/epilogue/reduce.cuh"
#include "gemm/mma_step.cuh"
#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kPieceBytes = 16;  // of one cp.async

// A thread's share of the copies. Its pieces keep their places from stage to stage, so all but one addition
// for each is done before the loop.
template <class Config>
class Copier {
  static constexpr Tile kTile = Config::kTile;
  static constexpr FormatInfo kInfo = Config::kInfo;
  static constexpr StageLayout kStage = Config::kStage;
  static constexpr int kThreads = kTile.warps() * 32, kSlabInputs = slab_inputs(kInfo);
  static constexpr int kPieceInputs = kPieceBytes / kInfo.x_bytes, kRowPieces = kRowBytes / kPieceBytes;
  static constexpr int kTokenPieces = kTile.inputs() / kPieceInputs, kTokensAtOnce = kThreads / kTokenPieces;
  static constexpr int kSlabs = kTile.inputs() / kSlabInputs;
  static constexpr int kSlabPieces =
      std::min(kTile.channels(), kTileChannels) * slab_bytes(kInfo) / kTileChannels / kPieceBytes;
  static constexpr int kSlabsAtOnce = kThreads / kSlabPieces;
  static_assert(kThreads % kTokenPieces == 0 && std::has_single_bit(unsigned(kSlabs)));

  // A table's part of a stage is small enough for one piece a thread.
  struct TablePiece {
    const char* source;  // in group 0; null if the thread has no piece
    int group, pitch;
  };
  static_assert(ceil_div(kTile.inputs(), kInfo.group_inputs) * kTile.channels() * kInfo.scale_bytes <=
                kThreads * kPieceBytes);

 public:
  QOPS_DEVICE Copier(const Gemm& g, const Region<Config>& region)
      : g_(g),
        tokens_(region.tokens()),
        tiles_(g.tiles() - region.first.channel / kTileChannels - own_tile()),
        x_(g.x + (region.token + token()) * g.x_stride + x_piece() * kPieceBytes),
        codes_(codes_at<Config>(g, region.first.expert, region.first.channel / kTileChannels + own_tile(),
                                slab() * kSlabInputs) +
               region.first.channel % kTileChannels / kStripChannels * kStripBytes +
               threadIdx.x % kSlabPieces * kPieceBytes),
        scales_(piece_of(g.scales, region.first)),
        zeros_(piece_of(g.zeros, region.first)) {}

  QOPS_DEVICE void copy(char* stage, int k) const {
    const int inputs = g_.k - k;
    char* const in_order = stage + threadIdx.x * kPieceBytes;
#pragma unroll
    for (int i = 0; i < ceil_div(kTile.channels(), kTileChannels) * kSlabs; i += kSlabsAtOnce) {
      const int tile = i / kSlabs, input = i % kSlabs * kSlabInputs;
      const char* const source = codes_ + code_offset(kInfo, g_, tile, int64_t{k} + input);
      const bool inside = tile < tiles_ && slab() * kSlabInputs + input < inputs;
      ptx::copy_16_bytes_if(inside, in_order + kStage.codes + i * kSlabPieces * kPieceBytes, source);
    }
    if constexpr (kInfo.scale_bytes > 0) copy_table(in_order + kStage.scales, scales_, k);
    if constexpr (kInfo.zero_bytes > 0) copy_table(in_order + kStage.zeros, zeros_, k);

    char* const block = stage + x_piece() / kRowPieces * kTile.tokens * kRowBytes;
    const int tokens = x_piece() * kPieceInputs < inputs ? tokens_ : 0;
    const char* source = x_ + int64_t{k} * kInfo.x_bytes;
#pragma unroll
    for (int i = 0; i < kTile.tokens; i += kTokensAtOnce, source += kTokensAtOnce * g_.x_stride) {
      char* const place = block + swizzled(token() + i % 8, x_piece() % kRowPieces) + i / 8 * 8 * kRowBytes;
      ptx::copy_16_bytes_if(token() + i < tokens, place, source);
    }
  }

 private:
  QOPS_DEVICE static int token() { return threadIdx.x / kTokenPieces; }
  QOPS_DEVICE static int x_piece() { return threadIdx.x % kTokenPieces; }
  QOPS_DEVICE static int slab() { return threadIdx.x % kThreads / kSlabPieces % kSlabs; }
  QOPS_DEVICE static int own_tile() { return threadIdx.x % kThreads / kSlabPieces / kSlabs; }

  QOPS_DEVICE TablePiece piece_of(Table table, Place place) const {
    if (!table.data) return {};
    const int bytes = size_of(table.type), shift = entry_shift(kInfo, table);
    const int entry = threadIdx.x * (kPieceBytes >> bytes / 2) << shift;
    const int group = entry / kTile.channels(), column = place.channel + entry % kTile.channels();
    if (group > (kTile.inputs() - 1) >> g_.group_shift || column >= g_.padded_n()) return {};
    const char* const first = table.data + int64_t{place.expert} * g_.groups * g_.padded_n() * bytes;
    return {first + int64_t{column >> shift} * bytes, group, (g_.padded_n() >> shift) * bytes};
  }

  // The padding of k may reach past the last group. It meets zeros in x, so any finite scale will do.
  QOPS_DEVICE void copy_table(char* place, TablePiece piece, int k) const {
    const int group = min((k >> g_.group_shift) + piece.group, g_.groups - 1);
    ptx::copy_16_bytes_if(piece.source, place, piece.source + int64_t{group} * piece.pitch);
  }

  const Gemm& g_;
  int tokens_, tiles_;
  const char *x_, *codes_;
  TablePiece scales_, zeros_;
};

// The grid is (tiles, split).
template <class Config>
__global__ void __launch_bounds__(Config::kTile.warps() * 32, Config::kTile.resident)
    mma_gemm(const __grid_constant__ Gemm g, const __grid_constant__ Plan plan,
             const __grid_constant__ Groups groups) {
  constexpr Tile kTile = Config::kTile;
  constexpr int kStages = mma_stages(kTile, Config::kFormat), kStageBytes = Config::kStage.bytes;
  char* const shared = ptx::shared_memory();
  const Seat<kTile> seat(ptx::warp_index());
  const typename Config::Scheduler scheduler(g, plan, groups);
  if (Config::kIsGrouped && blockIdx.x >= scheduler.tiles()) return;
  const Region<Config> region = scheduler.region(blockIdx.x);
  const InputRange range = inputs_of(blockIdx.y, plan);
  const Copier<Config> copier(g, region);
  if (!Config::kIsGrouped) prefetch_weights<Config>(&g, plan, region, range, seat);
  ptx::wait_for_previous_kernel();

  // Committing even past the end keeps the number of groups in flight constant.
  auto fetch = [&](int stage, int k) {
    if (k < range.end) copier.copy(shared + stage * kStageBytes, k);
    if (k + kTile.inputs() == range.end) ptx::release_next_kernel();
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, range.begin + stage * kTile.inputs());

  Epilogue<Config>::prefetch(&g, region);
  MmaStep<Config> step(g, seat, kTile.tokens);
  typename Config::Sums sums = {};
  int stage = 0, previous = kStages - 1;
#pragma unroll 1
  for (int k = range.begin; k < range.end; k += kTile.inputs()) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // this stage is whole, and nobody still reads the previous one
    fetch(previous, k + (kStages - 1) * kTile.inputs());
    const char* const present = shared + stage * kStageBytes;
    if (const int inputs = g.k - k - seat.warp_k * kTile.step; inputs > 0) {
      step.open(present);
      if (step.declines()) {
        MmaStep<General<Config>> general(g, seat, kTile.tokens);
        general.open(present), general.multiply(sums, present, inputs, [] {});
      } else {
        step.multiply(sums, present, inputs, [] {});
      }
    }
    previous = stage;
    if (++stage == kStages) stage = 0;
  }

  WeightReader<Config>::sort(sums);
  auto epilogue = [&](const Region<Config>& part, Seat<Config::kTile> finisher) {
    return Epilogue<Config>(&g, part, finisher, {}, blockIdx.y);
  };
  if (kTile.warps_k > 1 || plan.reduces) {
    __syncthreads();  // the inbox reuses the ring
    reduce_and_store(sums, region, shared, seat, Alone<kTile>{}, epilogue);
  } else {
    epilogue(region, WeightReader<Config>::twin(seat)).store_all(sums);
  }
}

}  // namespace

template <Format kFormat>
void launch_mma(const Gemm& g, const Plan& plan, const Groups& groups, Queue queue) {
  with_config<Loop::kMma, kFormat>(g.activation, plan.tile, groups.experts > 0, [&]<class Config>(Config) {
    const Shape shape{dim3(plan.clusters, plan.split), Config::kTile.warps() * 32, plan.shared_bytes};
    launch<mma_gemm<Config>, kMmaSharedBytes>(shape, queue, g, plan, groups);
  });
}

#define QOPS_FORMAT(name) \
  template void launch_mma<Format::k##name>(const Gemm&, const Plan&, const Groups&, Queue);
QOPS_UNIT

}  // namespace qops
