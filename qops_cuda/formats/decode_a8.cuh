// Decoders to 8-bit operands, with the interface of decode.cuh. Register 0 of a 4-bit word takes its even
// nibbles and register 1 its odd ones; quantize_tokens.cu stores x in the order that this implies.
#pragma once

#include "formats/decode.cuh"

namespace qops {

// QQQ's clamp(round((code - 8) * scale), -128, 127).
//
// A small integer read as fp16 is a subnormal, on whose grid of 2^-24 all arithmetic rounds to whole
// numbers. So one fma multiplies and rounds, and its result is an integer again.
class QqqDecoder {
 public:
  static constexpr float kResultScale = 1;
  QqqDecoder() = default;
  QOPS_DEVICE QqqDecoder(Entries scales, Entries) : scale_(scales.pair<half>()) {}

  QOPS_DEVICE uint32_t decode(uint32_t word, int i, int row) const {
    return ptx::multiply_add(unsigned_pair(word >> 8, i, row), 256, unsigned_pair(word, i, row)) ^ 0x80808080;
  }

 protected:
  // The weights in nibble i of each half, plus 128.
  QOPS_DEVICE uint32_t unsigned_pair(uint32_t word, int i, int row) const {
    const half2 codes = as_pair<half>(word & twice(15 << 4 * i));
    const half2 values =
        __hfma2(codes, as_pair<half>(power_of_two_bits<half>(-4 * i)), as_pair<half>(twice(0x8008)));
    const half2 rounded = __hfma2(values, of_row(scale_, row), as_pair<half>(twice(128)));
    return __vimin_s16x2_relu(bits_of(rounded), twice(255));
  }

  half2 scale_;
};

// 16 * (code - 8): the code in the high nibble of a byte, with its top bit flipped.
struct HighNibbles {
  static constexpr float kResultScale = 1.f / 16;
  HighNibbles() = default;
  QOPS_DEVICE HighNibbles(Entries, Entries) {}

  QOPS_DEVICE uint32_t decode(uint32_t word, int i, int) const {
    return ptx::and_xor<0xf0f0f0f0, 0x80808080>(word << 4 * (1 - i));
  }
};

// (code - 8) / 512 as E4M3, whose first 16 magnitudes are evenly spaced.
struct E4m3Nibbles {
  static constexpr float kResultScale = 512;

  QOPS_DEVICE uint32_t decode(uint32_t word, int i, int) const {
    const uint32_t magnitudes = __vabsdiffu4(word >> 4 * i & 0x0f0f0f0f, 0x08080808);
    return magnitudes | (~(word << 4 * (1 - i)) & 0x80808080);
  }
};

// 8-bit codes are operands already, but for the bits in kFlip. A word holds 16 inputs where an MMA takes 32,
// so this decoder is given both of a chunk's, and interleaves them as x is interleaved.
template <uint32_t kFlip>
struct Bytes {
  static constexpr float kResultScale = 1;
  Bytes() = default;
  QOPS_DEVICE Bytes(Entries, Entries) {}

  QOPS_DEVICE uint32_t decode(uint32_t first, uint32_t second, int i, int) const {
    return ptx::permute_bytes(first, second, 0x6240 + 0x1111 * i) ^ kFlip * 0x01010101;
  }
};

// Leaves the codes unscaled, since no 8-bit type could hold the products. The main loop scales their sums.
template <class Codes>
struct SumScaler : Codes {
  SumScaler() = default;
  QOPS_DEVICE SumScaler(Entries scales, Entries) : scale(scales.floats()) {}

  float2 scale;
};

}  // namespace qops
