// The weight types as compiled. Each has a decoder (decode.cuh, decode_a8.cuh) and, for each main loop, a
// translation unit of its own.
#pragma once

namespace qops {

enum class Format {
  // For fp16 and bf16 activations. The wide ones take tables of any float type; the others need scales of
  // the activations' type, or FP4's bytes.
  kInt4,
  kInt4Fine,
  kInt4Mixed,  // but this one has fp16 scales and bf16 activations
  kInt4Offset,
  kInt4Wide,
  kInt8,
  kInt8Wide,
  kFp8,
  kFp8Wide,
  kNvfp4,
  kMxfp4,
  // 4-bit weights for int8 activations, and the last for fp8 ones.
  kQqq,
  kChannelA8,
  kGroupA8,
  kGroupFp8,
  kCount
};

struct FormatInfo {
  int bits;
  int group_inputs;  // the smallest group; the decoder fetches a scale this often
  int scale_bytes;   // the widest scale and zero point, which shared memory leaves room for
  int zero_bytes;
  int decode_instructions;  // for 8 weights, as the cost model counts them
  int x_bytes = 2;
  bool scales_sums = false;  // the group scale goes on each group's sums, not on its weights

  constexpr int chunk_inputs() const { return 256 / bits; }
  constexpr int fragment_inputs() const { return 32 / x_bytes; }  // of one MMA
  constexpr bool is_wide() const { return scale_bytes == 4 && !scales_sums; }
};

constexpr FormatInfo info(Format format) {
  switch (format) {
    case Format::kInt4: return {4, 128, 2, 1, 14};
    case Format::kInt4Fine: return {4, 32, 2, 1, 17};
    case Format::kInt4Mixed: return {4, 128, 2, 1, 19};
    case Format::kInt4Offset: return {4, 32, 2, 4, 19};
    case Format::kInt4Wide: return {4, 32, 4, 4, 36};
    case Format::kInt8: return {8, 32, 2, 1, 24};
    case Format::kInt8Wide: return {8, 32, 4, 4, 44};
    case Format::kFp8: return {8, 32, 2, 0, 22};
    case Format::kFp8Wide: return {8, 32, 4, 0, 40};
    case Format::kNvfp4: return {4, 16, 1, 0, 21};
    case Format::kMxfp4: return {4, 32, 1, 0, 20};
    case Format::kQqq: return {4, 32, 2, 0, 22, 1};
    case Format::kChannelA8: return {4, 128, 0, 0, 4, 1};
    case Format::kGroupA8: return {4, 128, 4, 0, 4, 1, true};
    default: return {4, 128, 4, 0, 8, 1, true};
  }
}

}  // namespace qops
