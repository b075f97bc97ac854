// The weight types and their formats, from the table in qops/weight_types.def.
#pragma once

#include <string_view>

namespace qops {

struct WeightType {
  std::string_view name;
  int bits;
  int group_inputs;  // 0 unless the type fixes them, and then its scales are bytes
  bool has_zeros;    // or offsets
};

namespace types {
#define WEIGHT_TYPE(name, bits, codes, group, scales) \
  constexpr WeightType k_##name{#name, bits, group, std::string_view(#codes).starts_with("Int")};
#include "../../qops/weight_types.def"
}  // namespace types

inline constexpr WeightType kWeightTypes[] = {
#define WEIGHT_TYPE(name, ...) types::k_##name,
#include "../../qops/weight_types.def"
};

enum class Format {
#define FORMAT(name, ...) k##name,
#include "../../qops/weight_types.def"
};

// How the weight lies in memory: see gemm/layouts/.
enum class Layout { kPacked, kMarlin };

// The activations that a format takes. k16Bits is both fp16 and bf16.
enum class Tokens { k16Bits, kBFloat16, kInt8, kE4m3 };

// The scales that it takes.
enum class Scales {
  kLikeX,    // of the activations' type
  kHalf,     // fp16
  kBytes,    // the weight type's own
  kAny,      // of any float type
  kChannel,  // any, but one to a channel. The epilogue applies them, which keeps integer sums exact
  kOnSums,   // any. They go on each group's sums, not on its weights, and only the Hopper loop can do that
};

// And the zero points.
enum class Zeros {
  kNone,
  kPoints,   // integers, or none
  kOffsets,  // of the activations' type, or float32
  kAny,
};

struct FormatInfo {
  int bits;
  Layout layout;
  Tokens tokens;
  int group_inputs;  // the smallest group; the decoder fetches a scale this often
  Scales scales;
  Zeros zeros;
  int decode_instructions;  // for 8 weights, as the cost model counts them

  // These follow from the rest.
  int x_bytes;
  bool scales_sums;
  int scale_bytes, zero_bytes;  // of the widest, which shared memory leaves room for

  constexpr int chunk_inputs() const { return 256 / bits; }
  constexpr int fragment_inputs() const { return 32 / x_bytes; }  // of one MMA
  constexpr bool is_marlin() const { return layout == Layout::kMarlin; }
  // W8A8 in blocks puts the scales of x on each group's sums too, and leaves none to the epilogue.
  constexpr bool scales_x_groups() const { return scales_sums && bits == 8; }
  constexpr bool is_wide() const { return scales == Scales::kAny; }
};

constexpr FormatInfo completed(FormatInfo f) {
  f.x_bytes = f.tokens == Tokens::kInt8 || f.tokens == Tokens::kE4m3 ? 1 : 2;
  f.scales_sums = f.scales == Scales::kOnSums;
  f.scale_bytes = f.is_wide() || f.scales_sums   ? 4
                  : f.scales == Scales::kChannel ? 0
                  : f.scales == Scales::kBytes   ? 1
                                                 : 2;
  f.zero_bytes = f.zeros == Zeros::kNone ? 0 : f.zeros == Zeros::kPoints ? 1 : 4;
  return f;
}

struct FormatRow {
  std::string_view name, weight_type;
  FormatInfo info;
};

inline constexpr FormatRow kFormats[] = {
#define FORMAT(name, type, layout, x, group, scales, zeros, cost, ...)                         \
  {#name, #type,                                                                               \
   completed({types::k_##type.bits, Layout::k##layout, Tokens::k##x, group, Scales::k##scales, \
              Zeros::k##zeros, cost})},
#include "../../qops/weight_types.def"
};

constexpr FormatInfo info(Format format) { return kFormats[int(format)].info; }

}  // namespace qops
