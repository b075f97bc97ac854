// One call, y = x w^T, as the binding hands it to the kernels. Nothing here knows of torch.
//
// Vocabulary: m counts tokens, n output channels and k inputs. The kernels compute y^T = w x^T, because only
// the A operand of wgmma may come from registers, where the weights are decoded.
#pragma once

#include <cstdint>

#include "formats/formats.h"

namespace qops {

// The packed layout, which qops/layout.py defines.
constexpr int kTileChannels = 64;  // n is padded to this
constexpr int kBlockInputs = 64;   // and k to this
constexpr int kStripChannels = 16;
constexpr int kStripBytes = 512;   // what one warp reads at once: 16 bytes a lane
constexpr int kChunkBytes = 2048;  // the four strips of a tile

// Shared memory holds x in rows of this many bytes, and in global memory its rows are padded to them.
constexpr int kRowBytes = 128;
// Below this many inputs, no sum of products of two int8s can overflow.
constexpr int kExactInputs = 1 << 17;

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

enum class Element { kNone, kByte, kInt8, kE4m3, kHalf, kBFloat16, kFloat };

constexpr int size_of(Element e) {
  return e == Element::kNone ? 0 : e < Element::kHalf ? 1 : e == Element::kFloat ? 4 : 2;
}

constexpr int kOneGroupShift = 30;  // sizes are below 2^30

// A tensor whose type is known only at run time.
struct Table {
  const char* data = nullptr;
  Element type = Element::kNone;
};

// y[m, n] = sum * token_scales[m] * channel_scales[n] + bias[n]. Any of the three may be absent.
struct Output {
  void* y = nullptr;
  Element type = Element::kNone;
  Table bias, channel_scales;
  const float* token_scales = nullptr;

  constexpr bool has_channel_tables() const { return bias.data || channel_scales.data; }
};

struct Gemm {
  int m, n, k;  // k is padded to whole blocks
  Format format;
  Element activation;
  const char* x;     // rows aligned to 16 bytes
  int64_t x_stride;  // in bytes
  const char* codes;
  Table scales;  // [groups, padded n]; absent for Scales::kChannel
  Table zeros;   // bytes are integer zero points, and floats are offsets; may be absent
  int groups;
  int group_shift;  // input k is in group k >> group_shift
  Output out;
  const float* x_scales;  // [m, x_groups], in place of out.token_scales: see FormatInfo::scales_x_groups
  int x_groups = 1;       // or one for each kRowBytes inputs

  constexpr int tiles() const { return ceil_div(n, kTileChannels); }
  constexpr int padded_n() const { return tiles() * kTileChannels; }

  // Whether results can leave in aligned rows of 16 bits, with token scales only where x has 8 bits.
  constexpr bool has_plain_output() const {
    return size_of(out.type) == 2 && n % 8 == 0 && (!out.token_scales || size_of(activation) == 1);
  }
};

// gate(v) = v * sigmoid(v * (linear + cubic * v^2)), which covers SiLU and the tanh form of GELU.
struct Gate {
  float linear = 0, cubic = 0;

  constexpr bool is_on() const { return linear != 0; }
};

constexpr Gate kSilu{1, 0};
constexpr Gate kGeluTanh{1.5957691f, 1.5957691f * 0.044715f};  // tanh(z) is 2 sigmoid(2 z) - 1

constexpr int kMaxParts = 3;

// Weights that share x, and one launch of the Hopper loop. They differ only in n and in their pointers. With
// a gate there are two, and the first one's y receives gate(first) * second.
struct Gemms {
  Gemm parts[kMaxParts];
  int count = 1;
  Gate gate;
  char* mail = nullptr;  // scratch for the plan's mailboxes
};

// An expert's gate: gate(min(first, limit)) * (clamp(second, -limit, limit) + up_offset).
struct ExpertGate : Gate {
  float limit = 0, up_offset = 0;
};

// Rows of x that one expert multiplies in one go.
struct alignas(16) TokenTile {
  int expert, row, tokens;
  int count;  // of the list's entries that are in use. Every entry has it, which saves a dependent load
};

// A pair is one of a token's slots: pair = token * slots + slot.
struct Routing {
  const int* ids;
  int id_words;   // 2 for int64
  Table weights;  // likewise [pairs]
  int pairs, slots, experts;
  bool weighs_input;  // and not the result
  int* rows;          // [pairs]; -1 for a pair that names no expert
};

// Up to this many pairs, each CTA of a Hopper GEMM with the shortest tile can sort them for itself.
constexpr int kFewPairs = 32, kShortTile = 8;

struct ShortList {
  TokenTile tiles[kFewPairs];
  int sources[kFewPairs * kShortTile];
};

// What turns a Gemm into a grouped one. Its weight, tables and bias are then the first of a stack, its n is
// whole tiles, and the rows of x and y are sorted by expert.
struct Groups {
  int experts = 0;  // 0 for a dense call
  const TokenTile* tiles = nullptr;
  // With a gate, the stack holds both halves, and the first half of y's columns receives the result.
  ExpertGate gate;
  // If given, x is not sorted, and this holds each row's place in it. Only the Hopper loop gathers.
  const int* sources = nullptr;
  Routing unsorted = {};  // if it has pairs, a ShortList stands in for `tiles` and `sources`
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

// See quantize_tokens.cu.
struct TokenQuantization {
  const void* x;  // rows aligned to 16 bytes
  Element type;
  int64_t x_stride;  // in elements
  int m, k;          // k is a multiple of 8
  Element code_type;
  void* codes;  // [m, k padded to whole rows]
  float* scales;
  float static_scale;  // or 0, for a scale from each token's own values
  bool in_groups;      // a scale for each kRowBytes inputs
};

// See rms_norm.cu. All are dense and aligned to 16 bytes.
struct RmsNorm {
  const void *x, *residual, *weight;  // the residual may be null, and then so is `sum`
  void *y, *sum;
  Element type;  // of 16 bits
  int m, k;      // k is a multiple of 8
  float epsilon, offset;
};

constexpr int kMaxNormInputs = 16384;

// qops/backends/cuda.py uses these numbers.
enum class Loop { kWgmma, kMma };

}  // namespace qops
