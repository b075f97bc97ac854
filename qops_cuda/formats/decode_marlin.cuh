// Decoders, with the interface of decode.cuh, for what Marlin's callers encode in a way of their own. Its
// integers and its MXFP4 need none: only their places differ, and gemm/layouts/marlin.cuh knows those.
#pragma once

#include "formats/decode_a8.cuh"

namespace qops {

// The caller has multiplied the scales by the deficit.
template <class T>
struct TinyE4m3s {
  static constexpr int kDeficit = 0;
  TinyE4m3s() = default;
  QOPS_DEVICE explicit TinyE4m3s(Entries) {}

  QOPS_DEVICE Pair<T> value(uint32_t word, int i, int) const { return tiny_e4m3<T>(word, i, i + 2); }
};

class Mxfp8Decoder {
  using T = bfloat16;

 public:
  static constexpr float kResultScale = 1;
  Mxfp8Decoder() = default;
  QOPS_DEVICE Mxfp8Decoder(Entries scales, Entries) : scale_(e8m0_pair<T>(scales)) {}

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    return __hmul2_rn(E4m3s<T>{}.value(word, i, row), of_row(scale_, row));
  }

 private:
  Pair<T> scale_;
};

// A scale is bits 14 to 7 of fp16(2^7 * scale), and the global scale comes multiplied by the rest of the
// codes' deficit: 2^7 in fp16, and 2^119 in bf16. There the scales take all but 2^8 of it instead, as
// Nvfp4Decoder's do, which keeps the sums far from the bottom of float32.
template <class T>
class MarlinNvfp4Decoder {
 public:
  static constexpr float kResultScale = kIsHalf<T> ? 1 : 0x1p-111f;
  MarlinNvfp4Decoder() = default;
  QOPS_DEVICE MarlinNvfp4Decoder(Entries scales, Entries)
      : scale_(as_pair<T>(ptx::permute_bytes(scales.as<uint16_t>(), 0, 0x4140) << (kMantissaBits<T> - 3))) {
    // Read as bf16, those bits are 2^-105 * scale.
    if constexpr (!kIsHalf<T>) scale_ = times_power_of_two<T>(times_power_of_two<T>(scale_, 127), 96);
  }

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    return __hmul2_rn(tiny_e2m1<T>(word, i), of_row(scale_, row));
  }

 private:
  Pair<T> scale_;
};

// QQQ's words hold one register for each of the two channels, and its x is in the natural order.

// Channel i is byte i of each half.
struct MarlinQqqDecoder : QqqDecoder {
  using QqqDecoder::QqqDecoder;

  QOPS_DEVICE uint32_t decode(uint32_t word, int i, int row) const {
    word >>= 8 * i;
    return ptx::permute_bytes(unsigned_pair(word, 0, row), unsigned_pair(word, 1, row), 0x6420) ^ 0x80808080;
  }
};

// 16 * code, from two's complement. Channel 0 has the high nibbles, and the scales come divided by 16.
struct SignedNibbles {
  static constexpr float kResultScale = 1;
  SignedNibbles() = default;
  QOPS_DEVICE SignedNibbles(Entries, Entries) {}

  QOPS_DEVICE uint32_t decode(uint32_t word, int i, int) const { return word << 4 * i & 0xf0f0f0f0; }
};

}  // namespace qops
