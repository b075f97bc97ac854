// Two 16-bit floats in a register, and the bit tricks that turn codes into them without a conversion.
#pragma once

#include "ptx/ptx.cuh"

namespace qops {

template <class T>
using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;

template <class T>
constexpr int kMantissaBits = kIsHalf<T> ? 10 : 7;
template <class T>
constexpr int kExponentBias = kIsHalf<T> ? 15 : 127;

constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001; }

template <class T>
constexpr uint32_t power_of_two_bits(int exponent) {
  return twice((exponent + kExponentBias<T>) << kMantissaBits<T>);
}

template <class T>
QOPS_DEVICE Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<Pair<T>&>(bits);
}

template <class P>
QOPS_DEVICE uint32_t bits_of(P v) {
  return reinterpret_cast<uint32_t&>(v);
}

template <class T>
QOPS_DEVICE Pair<T> round_pair(float2 v) {
  if constexpr (kIsHalf<T>) {
    return __float22half2_rn(v);
  } else {
    return __float22bfloat162_rn(v);
  }
}

QOPS_DEVICE float2 widen(half2 v) { return __half22float2(v); }
QOPS_DEVICE float2 widen(__nv_bfloat162 v) { return __bfloat1622float2(v); }

template <class T>
QOPS_DEVICE Pair<T> times_power_of_two(Pair<T> v, int exponent) {
  return __hmul2_rn(v, as_pair<T>(power_of_two_bits<T>(exponent)));
}

// One of a lane's two channels, in both halves. It costs nothing: the consuming instruction selects it.
template <class P>
QOPS_DEVICE P of_row(P v, int row) {
  return row == 0 ? P{v.x, v.x} : P{v.y, v.y};
}

// ---- Integers ----

// In a float of this size the last bit of the mantissa is worth 1, so a code can be dropped in.
template <class T>
constexpr uint32_t kIntegerBase = power_of_two_bits<T>(kMantissaBits<T>);

// The codes in the low bits of each half of `word`, plus a constant that depends only on T and kBits.
template <class T, int kBits>
QOPS_DEVICE Pair<T> biased_integers(uint32_t word) {
  constexpr uint32_t kBase = kIntegerBase<T>;
  if constexpr (kBits <= kMantissaBits<T>) {
    return as_pair<T>(ptx::and_xor<twice((1 << kBits) - 1), kBase>(word));
  } else {
    // bf16 has room for seven bits, which give 128 + low. The eighth, inverted, lands in the exponent and
    // makes 128 or 256; the difference is code - 128.
    const Pair<T> low = as_pair<T>(ptx::and_xor<twice(0x7f), kBase>(word));
    const Pair<T> top = as_pair<T>(ptx::and_xor<twice(0x80), kBase | twice(0x80)>(word));
    return __hsub2_rn(low, top);
  }
}

// ---- Small floats ----
// Moving the sign, exponent and mantissa to their places in T gives the value times a power of two, the
// difference of the exponent biases. That holds for subnormals too.

template <class T>
constexpr int kE4m3Deficit = kExponentBias<T> - 7;
template <class T>
constexpr int kE2m1Deficit = kExponentBias<T> - 1;

// Bytes `low` and `high` of `word`, as E4M3 times 2^-kE4m3Deficit.
template <class T>
QOPS_DEVICE Pair<T> tiny_e4m3(uint32_t word, int low, int high) {
  constexpr int kShift = kMantissaBits<T> - 3;
  const uint32_t sign_extended = ptx::permute_bytes(word, 0, 0x8080 + low * 0x11 + high * 0x1100);
  return as_pair<T>(sign_extended << kShift & twice(0x8000 | 0x7f << kShift));
}

// Nibble i of each half of `word`, as E2M1 times 2^-kE2m1Deficit.
template <class T>
QOPS_DEVICE Pair<T> tiny_e2m1(uint32_t word, int i) {
  // Sign and magnitude must move apart. Two nibbles at the right distance can do that together, without
  // landing on each other: the upper one reaches its place, and the lower one is a shift away from it.
  constexpr int kShift = kMantissaBits<T> - 1, kPartner = kIsHalf<T> ? 2 : 1;
  auto shifted = [&](int by) { return by >= 0 ? word << by : word >> -by; };
  const int upper = i | kPartner;
  const uint32_t both = ptx::select_bits<twice(0x8000 | 0x8000 >> 4 * kPartner)>(shifted(12 - 4 * upper),
                                                                                 shifted(kShift - 4 * upper));
  return as_pair<T>(both << 4 * (upper - i) & twice(0x8000 | 7 << kShift));
}

}  // namespace qops
