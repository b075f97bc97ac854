// One call, y = x w^T, as the binding hands it to the kernels. Nothing here knows of torch.
//
// Vocabulary: m counts tokens, n output channels and k inputs. The kernels compute y^T = w x^T, because only
// the A operand of wgmma may come from registers, where the weights are decoded.
#pragma once

#include <cstdint>

namespace qops {

// The packed layout, which qops/layout.py defines.
constexpr int kTileChannels = 64;  // n is padded to this
constexpr int kBlockInputs = 64;   // and k to this
constexpr int kStripChannels = 16;
constexpr int kStripBytes = 512;   // what one warp reads at once: 16 bytes a lane
constexpr int kChunkBytes = 2048;  // the four strips of a tile

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

enum class Element { kNone, kByte, kHalf, kBFloat16, kFloat };

constexpr int size_of(Element e) {
  return e == Element::kNone ? 0 : e == Element::kByte ? 1 : e == Element::kFloat ? 4 : 2;
}

// A weight type as compiled: one decoder each (decode.cuh), and one translation unit for each loop. The wide
// ones take tables of any type; the others need scales of the activations' type, or FP4's bytes.
enum class Format {
  kInt4,
  kInt4Fine,
  kInt4Offset,
  kInt4Wide,
  kInt8,
  kInt8Wide,
  kFp8,
  kFp8Wide,
  kNvfp4,
  kMxfp4,
  kCount
};

struct FormatInfo {
  int bits;
  int group_inputs;  // the smallest group; the decoder fetches a scale this often
  int scale_bytes;   // the widest scale and zero point, which shared memory leaves room for
  int zero_bytes;

  constexpr int chunk_inputs() const { return 256 / bits; }
};

constexpr FormatInfo info(Format format) {
  switch (format) {
    case Format::kInt4: return {4, 128, 2, 1};
    case Format::kInt4Fine: return {4, 32, 2, 1};
    case Format::kInt4Offset: return {4, 32, 2, 4};
    case Format::kInt4Wide: return {4, 32, 4, 4};
    case Format::kInt8: return {8, 32, 2, 1};
    case Format::kInt8Wide: return {8, 32, 4, 4};
    case Format::kFp8: return {8, 32, 2, 0};
    case Format::kFp8Wide: return {8, 32, 4, 0};
    case Format::kNvfp4: return {4, 16, 1, 0};
    default: return {4, 32, 1, 0};
  }
}

constexpr int kOneGroupShift = 30;  // sizes are below 2^30

// A per-group tensor, [groups, padded n].
struct Table {
  const char* data = nullptr;
  Element type = Element::kNone;
};

// y[m, n] = sum * channel_scales[n] * token_scales[m] + bias[n]. Any of the three may be null.
struct Output {
  void* y = nullptr;
  Element type = Element::kNone;  // of y and the bias: the activations' type, or float
  const void* bias = nullptr;
  const float* channel_scales = nullptr;
  const float* token_scales = nullptr;
};

struct Gemm {
  int m, n, k;  // k is padded to whole blocks, in x too
  Format format;
  Element activation;
  const char* x;     // rows aligned to 16 bytes
  int64_t x_stride;  // in bytes
  const char* codes;
  Table scales;
  Table zeros;  // bytes are integer zero points, and floats are offsets; may be absent
  int groups;
  int group_shift;  // input k is in group k >> group_shift
  Output out;

  constexpr int tiles() const { return ceil_div(n, kTileChannels); }
  constexpr int padded_n() const { return tiles() * kTileChannels; }
};

// Activations that a GEMM cannot read where they lie: see gather.cu.
struct Gather {
  const void* x;
  Element type;
  int64_t x_stride;  // in elements
  int m, k;
  const int* order;  // null: in order
  int columns;       // entries of `order`, or k
  void* out;         // [m, columns padded to whole blocks]
};

// qops/backends/cuda.py uses these numbers.
enum class Loop { kWgmma, kMma };

}  // namespace qops
