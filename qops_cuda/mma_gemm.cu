// The main loop for every GPU from sm_80 on, compiled once for each QOPS_FORMAT.
//
// All threads fill a ring of stages with cp.async, and all multiply with mma.sync. Stages, decoders and the
// epilogue are the Hopper loop's. There are no clusters, so CTAs that share a tile's k write float32 partial
// sums, and partials.cu adds them.
//
// What lies beyond the last token or channel is never copied. The garbage there reaches only sums that are
// never stored; beyond the last input, a warp skips its step.
#include "launch.cuh"
#include "reduce.cuh"

namespace qops {
namespace {

constexpr int kPieceBytes = 16;  // of one cp.async
constexpr int kRowBytes = kBlockInputs * 2;
constexpr int kRowPieces = kRowBytes / kPieceBytes;

// The 128-byte swizzle, which lets ldmatrix read one piece of eight tokens from eight different banks.
QOPS_DEVICE int swizzled(int token, int piece) {
  return token * kRowBytes + (piece ^ token % 8) * kPieceBytes;
}

// A thread's share of the copies. Its pieces keep their places from stage to stage, so all but one addition
// for each is done before the loop.
template <Format kFormat, Tile kTile>
class Copier {
  static constexpr StageLayout kStage = stage_layout(kTile, kFormat);
  static constexpr int kThreads = kTile.warps() * 32, kChunkInputs = info(kFormat).chunk_inputs();
  static constexpr int kTokenPieces = kTile.inputs() / 8, kTokensAtOnce = kThreads / kTokenPieces;
  static constexpr int kChunks = kTile.inputs() / kChunkInputs;
  static constexpr int kChunkPieces = std::min(kTile.channels(), kTileChannels) / kStripChannels * 32;
  static constexpr int kChunksAtOnce = kThreads / kChunkPieces;
  static_assert(kThreads % kTokenPieces == 0 && std::has_single_bit(unsigned(kChunks)));

  // A table's part of a stage is small enough for one piece a thread.
  struct TablePiece {
    const char* source;  // in group 0; null if the thread has no piece
    int group, pitch;
  };
  static_assert(ceil_div(kTile.inputs(), info(kFormat).group_inputs) * kTile.channels() *
                    info(kFormat).scale_bytes <=
                kThreads * kPieceBytes);

 public:
  QOPS_DEVICE Copier(const Gemm& g, Corner corner)
      : g_(g),
        tokens_(min(g.m - corner.token, kTile.tokens)),
        tiles_(g.tiles() - corner.channel / kTileChannels - own_tile()),
        x_(g.x + (corner.token + token()) * g.x_stride + x_piece() * kPieceBytes),
        codes_(codes_at<kFormat>(g, corner.channel / kTileChannels + own_tile(), chunk() * kChunkInputs) +
               corner.channel % kTileChannels / kStripChannels * kStripBytes +
               threadIdx.x % kChunkPieces * kPieceBytes),
        scales_(piece_of(g.scales, corner.channel)),
        zeros_(piece_of(g.zeros, corner.channel)) {}

  QOPS_DEVICE void copy(char* stage, int k) const {
    const int inputs = g_.k - k;
    char* const in_order = stage + threadIdx.x * kPieceBytes;
#pragma unroll
    for (int i = 0; i < ceil_div(kTile.channels(), kTileChannels) * kChunks; i += kChunksAtOnce) {
      const int tile = i / kChunks, input = i % kChunks * kChunkInputs;
      const char* const source = codes_ + (int64_t{tile} * g_.k + k + input) * (kChunkBytes / kChunkInputs);
      const bool inside = tile < tiles_ && chunk() * kChunkInputs + input < inputs;
      ptx::copy_16_bytes_if(inside, in_order + kStage.codes + i * kChunkPieces * kPieceBytes, source);
    }
    copy_table(in_order + kStage.scales, scales_, k);
    if constexpr (info(kFormat).zero_bytes > 0) copy_table(in_order + kStage.zeros, zeros_, k);

    char* const block = stage + x_piece() / kRowPieces * kTile.tokens * kRowBytes;
    const int tokens = x_piece() * 8 < inputs ? tokens_ : 0;
    const char* source = x_ + k * 2;
#pragma unroll
    for (int i = 0; i < kTile.tokens; i += kTokensAtOnce, source += kTokensAtOnce * g_.x_stride) {
      char* const place = block + swizzled(token() + i % 8, x_piece() % kRowPieces) + i / 8 * 8 * kRowBytes;
      ptx::copy_16_bytes_if(token() + i < tokens, place, source);
    }
  }

 private:
  QOPS_DEVICE static int token() { return threadIdx.x / kTokenPieces; }
  QOPS_DEVICE static int x_piece() { return threadIdx.x % kTokenPieces; }
  QOPS_DEVICE static int chunk() { return threadIdx.x % kThreads / kChunkPieces % kChunks; }
  QOPS_DEVICE static int own_tile() { return threadIdx.x % kThreads / kChunkPieces / kChunks; }

  QOPS_DEVICE TablePiece piece_of(Table table, int channel) const {
    if (!table.data) return {};
    const int bytes = size_of(table.type), entry = threadIdx.x * (kPieceBytes >> bytes / 2);
    const int group = entry / kTile.channels(), column = channel + entry % kTile.channels();
    if (group > (kTile.inputs() - 1) >> g_.group_shift || column >= g_.padded_n()) return {};
    return {table.data + int64_t{column} * bytes, group, g_.padded_n() * bytes};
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

// A warp's step of a stage, of which `inputs` are inside k.
template <class T, Format kFormat, Tile kTile>
QOPS_DEVICE void multiply(Sums<kTile>& sums, const char* stage, int inputs,
                          WeightReader<T, kFormat, kTile>& weights, Seat<kTile> seat) {
  if (inputs <= 0) return;
  weights.open(stage);
  const char* const x = stage + seat.warp_k * kTile.step * kTile.tokens * sizeof(T);
#pragma unroll
  for (int k = 0; k < kTile.step; k += 32) {
    if (k > 0 && k % kBlockInputs == 0 && k >= inputs) return;
    uint32_t a[2][kTile.strips][4];
    weights.decode(a[0], k);
    weights.decode(a[1], k + 16);
    const char* const rows = x + k / kBlockInputs * kTile.tokens * kRowBytes +
                             swizzled(seat.lane % 8, k % kBlockInputs / 8 + seat.lane / 8);
#pragma unroll
    for (int quad = 0; quad < kTile.quads(); ++quad) {
      uint32_t b[4];
      ptx::load_matrices(b, rows + quad * 8 * kRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kTile.strips; ++i) {
        const int half = i / kTile.strips, s = i % kTile.strips;
        ptx::mma<T>(sums[s][quad], a[half][s], b[2 * half], b[2 * half + 1]);
      }
    }
  }
}

// The grid is (tiles, split).
template <class T, Format kFormat, int kIndex, Tile kTile = kMmaTiles[kIndex]>
QOPS_DEVICE void run(const Gemm& g, const Plan& plan) {
  constexpr int kStages = mma_stages(kTile, kFormat), kStageBytes = stage_layout(kTile, kFormat).bytes;
  static_assert(kStages >= 2 && inbox_bytes(kTile, 1) <= kMmaSharedBytes);
  char* const shared = ptx::shared_memory();
  const Seat<kTile> seat(ptx::warp_index());
  const Corner corner = corner_of<kTile>(blockIdx.x, plan);
  const InputRange range = inputs_of(blockIdx.y, plan);
  const Copier<kFormat, kTile> copier(g, corner);
  prefetch_weights<kFormat, kTile, kTile.warps() * 32>(g, plan, corner.channel, range);
  ptx::wait_for_previous_kernel();
  if (plan.flags & 1) ptx::release_next_kernel();

  // Committing even past the end keeps the number of groups in flight constant.
  auto fetch = [&](int stage, int k) {
    if (k < range.end) copier.copy(shared + stage * kStageBytes, k);
    if (k + kTile.inputs() == range.end) ptx::release_next_kernel();
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, range.begin + stage * kTile.inputs());

  Output out = g.out;
  out.y = static_cast<float*>(out.y) + int64_t{blockIdx.y} * g.m * g.n;
  const Epilogue<T, kTile> epilogue(out, g.m, g.n, corner, seat, Decoder<T, kFormat>::kResultScale);
  WeightReader<T, kFormat, kTile> weights(g, seat);
  Sums<kTile> sums = {};
  int stage = 0, previous = kStages - 1;
#pragma unroll 1
  for (int k = range.begin; k < range.end; k += kTile.inputs()) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // this stage is whole, and nobody still reads the previous one
    fetch(previous, k + (kStages - 1) * kTile.inputs());
    multiply(sums, shared + stage * kStageBytes, g.k - k - seat.warp_k * kTile.step, weights, seat);
    previous = stage;
    if (++stage == kStages) stage = 0;
  }

  if constexpr (kTile.warps_k == 1) {
    epilogue.store(sums);
  } else {
    __syncthreads();  // the inbox reuses the ring
    reduce_and_store(sums, shared, seat, Alone{}, epilogue);
  }
}

template <class T, Format kFormat, int kIndex>
__global__ void __launch_bounds__(kMmaTiles[kIndex].warps() * 32, kMmaTiles[kIndex].resident)
    mma_gemm(const __grid_constant__ Gemm g, const __grid_constant__ Plan plan) {
  run<T, kFormat, kIndex>(g, plan);
}

}  // namespace

template <Format kFormat>
void launch_mma(const Gemm& g, const Plan& plan, Queue queue) {
  const Shape shape{dim3(plan.clusters, plan.split), kMmaTiles[plan.tile].warps() * 32, plan.shared_bytes};
  with_variant<kMmaTiles.size()>(g.activation, plan.tile, [&](auto t, auto index) {
    launch<mma_gemm<decltype(t), kFormat, index.value>, kMmaSharedBytes>(shape, queue, g, plan);
  });
}

template void launch_mma<Format::QOPS_FORMAT>(const Gemm&, const Plan&, Queue);

}  // namespace qops
