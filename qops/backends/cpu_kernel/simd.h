// Vectors whose lanes are neighbouring channels. They are the compiler's own, so arithmetic needs no
// intrinsics, and this file is all that differs between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Without internal linkage, the linker could pick one instruction set's copy of a function for all of them.
namespace qops::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// A cast between these two keeps the bits.
using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;

template <class T>
T load(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

inline void store(float* p, Floats value) { std::memcpy(p, &value, sizeof value); }

inline Floats splat(float value) { return value - Floats{}; }

// The build forbids the compiler to fuse on its own, which it might do in one loop and not in another.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Hides a constant's value from the optimizer.
inline Words opaque(Words value) {
#if defined(__x86_64__)
  asm("" : "+x"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
  return value;
}

// Zero-extends bytes or 16-bit values.
template <class T>
Words widen(const T* p) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1) return Words(_mm512_cvtepu8_epi32(load<__m128i>(p)));
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(p)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1) return Words(_mm256_cvtepu8_epi32(_mm_set_epi64x(0, load<int64_t>(p))));
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(p)));
#else
  return Words{p[0], p[1], p[2], p[3]};
#endif
}

// In the packed layout, four words (span: 2, row: 2) belong to a pair of channels, and the next pair's lie 16
// words on. This sorts those of kLanes / 2 pairs into a vector for each span.
inline void load_spans(const uint32_t* p, Words (&spans)[2]) {
#if defined(__AVX2__)
  auto quad = [&](int pair) { return load<__m128i>(p + 16 * pair); };
  auto two = [&](int pair) { return _mm256_set_m128i(quad(pair + 2), quad(pair)); };
#endif
#if defined(__AVX512F__)
  auto four = [&](int pair) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(two(pair)), two(pair + 4), 1);
  };
  spans[0] = Words(_mm512_unpacklo_epi64(four(0), four(1)));
  spans[1] = Words(_mm512_unpackhi_epi64(four(0), four(1)));
#elif defined(__AVX2__)
  spans[0] = Words(_mm256_unpacklo_epi64(two(0), two(1)));
  spans[1] = Words(_mm256_unpackhi_epi64(two(0), two(1)));
#else
  using Pairs [[gnu::vector_size(16)]] = uint64_t;
  const auto even = load<Pairs>(p), odd = load<Pairs>(p + 16);
  spans[0] = Words(Pairs{even[0], odd[0]});
  spans[1] = Words(Pairs{even[1], odd[1]});
#endif
}

}  // namespace
}  // namespace qops::cpu
