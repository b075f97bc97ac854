// All that is the same for every instruction set: x to float32, the threads, and sums to y. A task is one
// tile of channels for one band of rows. No task splits k, so the number of threads changes no bit.
#include "linear.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <torch/headeronly/util/shim_utils.h>

#include <algorithm>
#include <memory>

namespace qops::cpu {
namespace {

// Each band decodes the weight anew, which costs about as much as three rows do.
constexpr int64_t kMinBandRows = 6, kMaxBandRows = 96;
// The least that is worth waking a thread for.
constexpr int64_t kProductsPerThread = 1 << 15, kCopiesPerThread = 1 << 15;

template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  auto range = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(context))(i);
  };
  if (count <= grain) return range(0, count, &body);
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, range, &body));
}

// Bands are as tall as they can be while every thread has a task.
int64_t rows_per_band(int64_t m, int64_t tiles) {
  if (m <= kMinBandRows) return m;
  uint32_t threads;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  const int64_t bands = std::max(ceil_div(m, kMaxBandRows), ceil_div(threads, tiles));
  return std::min(m, ceil_div(m, bands * kMinBandRows) * kMinBandRows);
}

// One block of a row of x, in the weight's column order. Columns that hold no input get zeros.
template <class T>
void gather(const Linear& call, int64_t row, int64_t block, Block& out) {
  const T* x = static_cast<const T*>(call.x.data) + row * call.k;
  const int64_t first = block * kBlockInputs;
  const int count = std::min<int64_t>(kBlockInputs, call.columns - first);
  if (call.order) {
    std::transform(call.order + first, call.order + first + count, out,
                   [&](int32_t input) { return 0 <= input && input < call.k ? float(x[input]) : 0.f; });
  } else {
    std::copy_n(x + first, count, out);
  }
  std::fill(out + count, out + kBlockInputs, 0.f);
}

template <class T>
void finish(const Linear& call, int64_t row, int64_t tile, Sums& sums) {
  const int64_t first = tile * kTileChannels;
  const int count = std::min<int64_t>(kTileChannels, call.n - first);
  if (call.channel_scales)
    for (int c = 0; c < count; ++c) sums[c] *= call.channel_scales[first + c];
  if (call.token_scales)
    for (int c = 0; c < count; ++c) sums[c] *= call.token_scales[row];
  if (const T* bias = static_cast<const T*>(call.bias))
    for (int c = 0; c < count; ++c) sums[c] += float(bias[first + c]);
  std::copy_n(sums, count, static_cast<T*>(call.y) + row * call.n + first);
}

template <class T>
void run_as(const Linear& call, TileKernel* sum_tile) {
  const Weight& w = call.weight;
  const int64_t band_rows = rows_per_band(call.m, w.tiles);
  const int64_t bands = ceil_div(call.m, band_rows), width = std::max<int64_t>(w.blocks, 1) * kBlockInputs;
  auto rows_of = [&](int64_t band) { return int(std::min(band_rows, call.m - band * band_rows)); };

  // [bands][blocks][rows of the band], so that a task reads it from first to last.
  const std::unique_ptr<Block[]> inputs(new Block[call.m * w.blocks]);
  auto inputs_of = [&](int64_t band) { return inputs.get() + band * band_rows * w.blocks; };
  parallel_for(call.m, ceil_div(kCopiesPerThread, width), [&](int64_t row) {
    const int64_t band = row / band_rows;
    for (int64_t block = 0; block < w.blocks; ++block)
      gather<T>(call, row, block, inputs_of(band)[block * rows_of(band) + row % band_rows]);
  });

  const int64_t grain = ceil_div(kProductsPerThread, band_rows * width * kTileChannels);
  parallel_for(bands * w.tiles, grain, [&](int64_t task) {
    const int64_t band = task / w.tiles, tile = task % w.tiles;
    alignas(64) Sums sums[kMaxBandRows];
    sum_tile(w, tile, inputs_of(band), rows_of(band), sums);
    for (int row = 0; row < rows_of(band); ++row) finish<T>(call, band * band_rows + row, tile, sums[row]);
  });
}

}  // namespace

void run(const Linear& call, TileKernel* sum_tile) {
  if (call.m == 0 || call.n == 0) return;
  switch (call.x.type) {
    case Element::kHalf: return run_as<torch::headeronly::Half>(call, sum_tile);
    case Element::kBFloat16: return run_as<torch::headeronly::BFloat16>(call, sum_tile);
    default: return run_as<float>(call, sum_tile);
  }
}

}  // namespace qops::cpu
