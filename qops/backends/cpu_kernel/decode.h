// Codes to float32 weights, with the bits of PlainWeight.dequantize before its channel scales.
//
// A decoder is made for one group and one vector of channels. It takes words whose low 16 bits hold the
// fields of one half (see qops/layout.py), and the number of the field to decode.
#pragma once

#include "simd.h"
#include "tile.h"

namespace qops::cpu {
namespace {

constexpr uint32_t kSignBit = 0x80000000, kInfinity = 0x7f800000, kNan = 0x7fc00000;

constexpr uint32_t bits_of_power(int exponent) { return uint32_t(127 + exponent) << 23; }
inline Floats power_of_two(int exponent) { return Floats(Words{} + bits_of_power(exponent)); }

// The finite small float in the top bits of each word. No float32 subnormal arises on the way: they are slow
// on some processors, and torch.set_flush_denormal would lose them.
template <int kExponent, int kMantissa>
Floats small_float(Words top) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1u << (kExponent + kMantissa)) - 1) << (23 - kMantissa);
  const auto normal = Floats((top >> (8 - kExponent) & kMagnitude) + bits_of_power(-kBias));
  // This takes away the leading one of a subnormal, and is the larger of the two for every other code.
  const Floats subnormal = multiply_add(normal, splat(2), -power_of_two(1 - kBias));
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & kSignBit));
}

constexpr int size_of(Element type) {
  return type == Element::kFloat ? 4 : type == Element::kHalf || type == Element::kBFloat16 ? 2 : 1;
}

// One tile's part of a row of a table.
inline void read_table(Array table, int64_t start, float (&values)[kTileChannels]) {
  auto read = [&]<class T>(T, auto convert) {
    for (int c = 0; c < kTileChannels; c += kLanes)
      store(values + c, Floats(convert(widen(static_cast<const T*>(table.data) + start + c))));
  };
  switch (table.type) {
    case Element::kByte:
      return read(uint8_t{}, [](Words v) { return Floats(v | bits_of_power(23)) - power_of_two(23); });
    case Element::kE4m3:
      return read(uint8_t{},
                  [](Words v) { return (v & 127) == 127 ? kNan : Words(small_float<4, 3>(v << 24)); });
    case Element::kE8m0:
      return read(uint8_t{}, [](Words v) { return v == 255 ? kNan : v == 0 ? 1u << 22 : v << 23; });
    case Element::kHalf:
      return read(uint16_t{}, [](Words v) {
        return Words(small_float<5, 10>(v << 16)) | (Words((v & 0x7c00) == 0x7c00) & kInfinity);
      });
    case Element::kBFloat16: return read(uint16_t{}, [](Words v) { return v << 16; });
    case Element::kFloat: std::memcpy(values, static_cast<const float*>(table.data) + start, sizeof values);
  }
}

// A tile's tables for one group.
struct alignas(64) Group {
  float scales[kTileChannels];
  float shifts[kTileChannels];  // zero points or offsets, if the weight has either
};

enum class Shift { kMidpoint, kZeros, kOffsets };

// A field is never moved. Under the exponent at which its lowest bit is worth 1, it reads as the float
// 2^e + code, and one mask both isolates the field and cuts that exponent out of a run of ones. Subtracting
// 2^e + zero is exact, so the product with the scale is the only rounding.
template <int kWidth, Shift kShift>
struct Integers {
  static constexpr int kBits = kWidth, kMinGroupSize = 32;
  Floats scale, shift;

  Integers(const Group& group, int channel) : scale(load<Floats>(group.scales + channel)), shift{} {
    if (kShift != Shift::kMidpoint) shift = load<Floats>(group.shifts + channel);
  }

  Floats operator()(Words half, int field) const {
    const int e = 23 - kBits * field;
    const uint32_t mask = bits_of_power(e) | ((1u << kBits) - 1) << kBits * field;
    const Floats zero = kShift == Shift::kZeros ? shift : splat(1 << (kBits - 1));
    const Words ones =
        opaque(Words{} + 0xffff0000);  // or the compiler would make two operations of each mask
    const Floats w = (Floats((half | ones) & mask) - (power_of_two(e) + zero)) * scale;
    return kShift == Shift::kOffsets ? w + shift : w;
  }
};

template <int kExponent, int kMantissa>
struct SmallFloats {
  static constexpr int kBits = 1 + kExponent + kMantissa, kMinGroupSize = 16;
  Floats scale;

  SmallFloats(const Group& group, int channel) : scale(load<Floats>(group.scales + channel)) {}

  Floats operator()(Words half, int field) const {
    return small_float<kExponent, kMantissa>(half << (32 - kBits * (field + 1))) * scale;
  }
};

// Calls use(run, input, weights) for each input of a block, with the weights of kLanes channels from
// `channel` on. Every 32 inputs are four runs of 8. The runs take turns, and each goes through its inputs in
// order.
template <class Decoder, class Use>
void decode_block(const uint32_t* block, const Group* groups, int group_shift, int channel, Use use) {
  constexpr int kChunks = Decoder::kBits / 4, kFields = 16 / Decoder::kBits;
  Words words[kChunks][4][2];
  for (int chunk = 0; chunk < kChunks; ++chunk)
    for (int t = 0; t < 4; ++t)
      load_spans(block + kChunkWords * chunk + 8 * channel + 4 * t, words[chunk][t]);

#pragma GCC unroll 1
  for (int part = 0; part < 2; ++part) {
    const Decoder decoders[] = {{groups[32 * part >> group_shift], channel},
                                {groups[(32 * part + 16) >> group_shift], channel}};
#pragma GCC unroll 1
    for (int t = 0; t < 4; ++t) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, run = i % 4;
        const Words word = kChunks == 1 ? words[0][t][part] : words[part][t][run / 2];
        const Decoder& decode = decoders[8 * run / Decoder::kMinGroupSize];
        use(run, 32 * part + 8 * run + 2 * t + half, decode(word >> 16 * half, run % kFields));
      }
    }
  }
}

}  // namespace
}  // namespace qops::cpu
