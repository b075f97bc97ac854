// Decoders: from one packed word to MMA operands. Both main loops use them, and know no weight type.
//
// A word holds codes of one channel. Field i of its low half and field i of its high half are neighbouring
// inputs, so shifting and masking both halves at once gives operand register i. A decoder object stands for
// one group of a lane's two channels:
//
//   Decoder(scales, zeros)   reads the group's entries from shared memory
//   decode(word, i, row)     register i of a word of the lane's first or second channel
//   kResultScale             a power of two that it leaves for the epilogue to apply
//
// Every step but the last is exact, so an operand is the dequantized weight, rounded once.
//
// A decoder that is right only for the usual scales has two more members:
//
//   is_unusual(scales)       whether either of two entries is beyond it
//   General                  the decoder that then takes over, with the same kResultScale
#pragma once

#include "formats/pairs.cuh"
#include "gemm/gemm.h"

namespace qops {

// Where a lane's two channels lie in one table of a stage.
struct Entries {
  const char* table;
  Element type;
  int index;

  template <class TwoElements>
  QOPS_DEVICE TwoElements as() const {
    return *reinterpret_cast<const TwoElements*>(table + index * (sizeof(TwoElements) / 2));
  }

  template <class T>
  QOPS_DEVICE Pair<T> pair() const {
    return as_pair<T>(as<uint32_t>());
  }

  // Of a table of any float type, without a branch. A 16-bit table's second word goes unused.
  QOPS_DEVICE float2 floats() const {
    const bool wide = type == Element::kFloat;
    const uint32_t* const words = reinterpret_cast<const uint32_t*>(table + index * (wide ? 4 : 2));
    const float2 narrow =
        type == Element::kHalf ? widen(as_pair<half>(words[0])) : widen(as_pair<bfloat16>(words[0]));
    const float2 both = {__uint_as_float(words[0]), __uint_as_float(words[1])};
    return wide ? both : narrow;
  }
};

// A lane's two zero points, each under the top byte of kBase. Without a table of them it takes the midpoint
// instead, and what was loaded goes unused; that is cheaper than a branch.
template <uint32_t kBase, int kMidpoint>
QOPS_DEVICE uint32_t zeros_under(Entries zeros) {
  return ptx::permute_bytes(zeros.as<uint16_t>(), kBase >> 24 | kMidpoint << 8,
                            zeros.type == Element::kByte ? 0x4140 : 0x4545);
}

// The next three give a code's exact value, times 2^-kDeficit.

// code - zero.
template <class T, int kBits>
class Integers {
 public:
  static constexpr int kDeficit = 0;
  Integers() = default;
  QOPS_DEVICE explicit Integers(Entries zeros) {
    const uint32_t zero = zeros_under<kIntegerBase<T>, 1 << (kBits - 1)>(zeros);
    zero_ = kBits <= kMantissaBits<T> ? as_pair<T>(zero) : biased_integers<T, kBits>(zero);
  }

  QOPS_DEVICE Pair<T> value(uint32_t word, int i, int row) const {
    return __hsub2_rn(biased_integers<T, kBits>(word >> kBits * i), of_row(zero_, row));
  }

 private:
  Pair<T> zero_;
};

// Integers<T, 4> with one shift a word in place of three: odd nibbles stay where they are, 16 times too
// large, and the subtraction of the zero point becomes an fma that also divides.
//
// In bf16 such a nibble reaches the exponent. It then goes under no bias at all, since the subnormals and the
// first binade are evenly spaced; but no bf16 is large enough to bring it back up by more than 2^127. So
// there the values come out as quarters.
template <class T, bool kHasZeros = true>
class Nibbles {
 public:
  static constexpr int kDeficit = kIsHalf<T> ? 0 : 2;
  Nibbles() = default;
  QOPS_DEVICE explicit Nibbles(Entries zeros)
      : even_zero_(as_pair<T>(kHasZeros ? zeros_under<kEvenBase, 8>(zeros) : kEvenBase | twice(8))),
        odd_minus_zero_(__hsub2_rn(as_pair<T>(kBaseGap), even_zero_)) {}

  QOPS_DEVICE Pair<T> value(uint32_t word, int i, int row) const {
    word >>= i / 2 * 8;
    if (i % 2 == 0)
      return __hsub2_rn(as_pair<T>(ptx::and_xor<twice(0x0f), kEvenBase>(word)), of_row(even_zero_, row));
    return __hfma2(as_pair<T>(ptx::and_xor<twice(0xf0), kOddBase>(word)), as_pair<T>(kOddFactor),
                   of_row(odd_minus_zero_, row));
  }

 private:
  static constexpr uint32_t kEvenBase = power_of_two_bits<T>(kMantissaBits<T> - kDeficit);
  static constexpr uint32_t kOddBase = kIsHalf<T> ? kEvenBase : 0;
  static constexpr uint32_t kOddFactor = power_of_two_bits<T>(kIsHalf<T> ? -4 : 127);
  static constexpr uint32_t kBaseGap = kIsHalf<T> ? twice(0x6380) : kEvenBase;  // 1024 - 64, or 32 - 0

  Pair<T> even_zero_, odd_minus_zero_;
};

template <class T>
struct E4m3s {
  static constexpr int kDeficit = 0;
  E4m3s() = default;
  QOPS_DEVICE explicit E4m3s(Entries) {}

  // The deficit is made up here, not folded into the scale, where it could overflow.
  QOPS_DEVICE Pair<T> value(uint32_t word, int i, int) const {
    return times_power_of_two<T>(tiny_e4m3<T>(word, i, i + 2), kE4m3Deficit<T>);
  }
};

// value * scale, for scales of type T. Folding a zero point into an fma here would round zero * scale, and
// shift a whole group by up to half a quantization step.
template <class T, class Codes, int kLeftOver = 0>
class ScaleDecoder {
 public:
  static constexpr float kResultScale = 1 << kLeftOver;
  ScaleDecoder() = default;
  QOPS_DEVICE ScaleDecoder(Entries scales, Entries zeros) : codes_(zeros), scale_(scales.pair<T>()) {
    if constexpr (constexpr int kOwed = Codes::kDeficit - kLeftOver; kOwed != 0)
      scale_ = times_power_of_two<T>(scale_, kOwed);
  }

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    return __hmul2_rn(codes_.value(word, i, row), of_row(scale_, row));
  }

 private:
  Codes codes_;
  Pair<T> scale_;
};

// (code - 8) * scale in one fma, since 8 * scale is exact. A nibble that is masked where it lies is a
// subnormal, so the scale must make up many binades. It has room for that if it is below 1/32, or in bf16,
// which can leave six to the sums, below 2.
template <class T>
class SymmetricDecoder {
  // The lowest bit of an even nibble, such that an odd one ends in the exponent, and what that bit is worth.
  static constexpr int kPlace = kIsHalf<T> ? 3 : 0;
  static constexpr int kUnit = 1 - kExponentBias<T> - kMantissaBits<T> + kPlace;
  static constexpr int kLeftOver = kIsHalf<T> ? 0 : 6;
  static constexpr uint32_t kMinus = twice(0x8000);

 public:
  using General = ScaleDecoder<T, Nibbles<T, false>, kLeftOver>;
  static constexpr float kResultScale = General::kResultScale;
  SymmetricDecoder() = default;
  QOPS_DEVICE SymmetricDecoder(Entries scales, Entries)
      : offset_(__hmul2_rn(scales.pair<T>(), as_pair<T>(power_of_two_bits<T>(3 - kLeftOver) | kMinus))),
        odd_(__hmul2_rn(offset_, as_pair<T>(power_of_two_bits<T>(-kUnit - 7) | kMinus))),
        even_(times_power_of_two<T>(odd_, 4)) {}

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    word = i < 2 ? word << kPlace : word >> (8 - kPlace);
    const Pair<T> code = as_pair<T>(word & twice(15 << (kPlace + i % 2 * 4)));
    return __hfma2(code, of_row(i % 2 ? odd_ : even_, row), of_row(offset_, row));
  }

  QOPS_DEVICE static bool is_unusual(Entries scales) {
    constexpr uint32_t kLimit = power_of_two_bits<T>(kExponentBias<T> + 1 + kUnit + kLeftOver);
    if constexpr (kLimit == twice(0x4000)) {  // the exponent's top bit
      return scales.as<uint32_t>() & kLimit;
    } else {
      return !__hblt2(__habs2(scales.pair<T>()), as_pair<T>(kLimit));
    }
  }

 private:
  Pair<T> offset_, odd_, even_;
};

// value * scale in bf16, for the fp16 scales that most checkpoints have. Such a scale is a bf16 plus a
// remainder of three bits. The remainder's product with a 4-bit value is exact, so the fma that adds it
// rounds only once.
class MixedDecoder {
  using T = bfloat16;

 public:
  static constexpr float kResultScale = 1;
  MixedDecoder() = default;
  QOPS_DEVICE MixedDecoder(Entries scales, Entries zeros) : codes_(zeros) {
    constexpr float kFactor = 1 << Nibbles<T>::kDeficit;
    const float2 stored = widen(scales.pair<half>()), scale = {stored.x * kFactor, stored.y * kFactor};
    high_ = round_pair<T>(scale);
    const float2 high = widen(high_);
    low_ = round_pair<T>({scale.x - high.x, scale.y - high.y});
  }

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    const Pair<T> value = codes_.value(word, i, row);
    return __hfma2(value, of_row(high_, row), __hmul2_rn(value, of_row(low_, row)));
  }

 private:
  Nibbles<T> codes_;
  Pair<T> high_, low_;
};

// (code - midpoint) * scale + offset, for scales of type T. Offsets may be float32, and are then rounded.
template <class T>
class OffsetDecoder {
 public:
  static constexpr float kResultScale = 1;
  OffsetDecoder() = default;
  QOPS_DEVICE OffsetDecoder(Entries scales, Entries offsets)
      : scale_(scales.pair<T>()),
        offset_(offsets.type == Element::kFloat ? round_pair<T>(offsets.as<float2>()) : offsets.pair<T>()) {}

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    const Pair<T> value =
        __hsub2_rn(biased_integers<T, 4>(word >> 4 * i), as_pair<T>(kIntegerBase<T> | twice(8)));
    return __hfma2(value, of_row(scale_, row), of_row(offset_, row));
  }

 private:
  Pair<T> scale_, offset_;
};

// value * scale + offset in float32, for tables of any type. It takes twice the instructions, but no scale is
// too small or too precise for it.
template <class T, class Codes, bool kMayHaveOffsets>
class WideDecoder {
 public:
  static constexpr float kResultScale = 1;
  WideDecoder() = default;
  QOPS_DEVICE WideDecoder(Entries scales, Entries zeros)
      : codes_(zeros),
        scale_(scales.floats()),
        offset_(kMayHaveOffsets && size_of(zeros.type) > 1 ? zeros.floats() : float2{}) {}

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    const float2 v = widen(codes_.value(word, i, row));
    const float scale = of_row(scale_, row).x, offset = of_row(offset_, row).x;
    return round_pair<T>({fmaf(v.x, scale, offset), fmaf(v.y, scale, offset)});
  }

 private:
  Codes codes_;
  float2 scale_, offset_;
};

// E4M3 scales are below 2^9, so they can take all of the codes' deficit but 2^7 or 2^8, and every product
// is exact. The rest waits for the float32 sums, as the global scale does.
template <class T>
class Nvfp4Decoder {
  static constexpr int kLeftOver = kIsHalf<T> ? 7 : 8;
  static constexpr int kOwed = kE4m3Deficit<T> + kE2m1Deficit<T> - kLeftOver;
  static constexpr int kAtOnce = kOwed < kExponentBias<T> ? kOwed : kExponentBias<T>;

 public:
  static constexpr float kResultScale = 1 << kLeftOver;
  Nvfp4Decoder() = default;
  QOPS_DEVICE Nvfp4Decoder(Entries scales, Entries) {
    scale_ = times_power_of_two<T>(tiny_e4m3<T>(scales.as<uint16_t>(), 0, 1), kAtOnce);
    if constexpr (kOwed > kAtOnce) scale_ = times_power_of_two<T>(scale_, kOwed - kAtOnce);
  }

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    return __hmul2_rn(tiny_e2m1<T>(word, i), of_row(scale_, row));
  }

 private:
  Pair<T> scale_;
};

// An E8M0 scale is a bf16 exponent.
template <class T>
QOPS_DEVICE Pair<T> e8m0_pair(Entries scales) {
  const uint32_t exponents = ptx::permute_bytes(scales.as<uint16_t>(), 0, 0x4140);
  const Pair<bfloat16> scale = as_pair<bfloat16>(exponents << kMantissaBits<bfloat16>);
  if constexpr (kIsHalf<T>) {
    return round_pair<T>(widen(scale));
  } else {
    return __hmax2(scale, as_pair<T>(twice(0x40)));  // byte 0 means 2^-127, a subnormal
  }
}

// Its scales span the whole range of bf16, so they can take none of the deficit.
template <class T>
class Mxfp4Decoder {
 public:
  static constexpr float kResultScale = 1;
  Mxfp4Decoder() = default;
  QOPS_DEVICE Mxfp4Decoder(Entries scales, Entries) : scale_(e8m0_pair<T>(scales)) {}

  QOPS_DEVICE Pair<T> decode(uint32_t word, int i, int row) const {
    return __hmul2_rn(times_power_of_two<T>(tiny_e2m1<T>(word, i), kE2m1Deficit<T>), of_row(scale_, row));
  }

 private:
  Pair<T> scale_;
};

}  // namespace qops
