// The wgmma instruction, with its A operand in registers, for each token width that a tile uses.
#pragma once

#include "ptx/ptx.cuh"

namespace qops::ptx {

// wgmma counts shared memory in pieces of 16 bytes.
QOPS_DEVICE int piece_at(const void* p) { return (shared_address(p) & 0x3ffff) / 16; }

// Describes 32 bytes of x, in rows of 128 swizzled bytes: the first piece, the 1024 bytes from one group of 8
// tokens to the next, and the swizzle mode.
QOPS_DEVICE uint64_t x_descriptor(uint32_t piece) {
  return piece | uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;
}

// Orders earlier writes to fragments and sums before the wgmmas that follow.
QOPS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

QOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
QOPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. These keep it from moving the code that writes or
// reads a register across a fence or a wait.
QOPS_DEVICE void pin(uint32_t& r) { asm volatile("" : "+r"(r)); }

QOPS_DEVICE void pin(float4& q) { asm volatile("" : "+f"(q.x), "+f"(q.y), "+f"(q.z), "+f"(q.w)); }

QOPS_DEVICE void pin(int4& q) { asm volatile("" : "+r"(q.x), "+r"(q.y), "+r"(q.z), "+r"(q.w)); }

template <class T, int kSize>
QOPS_DEVICE void pin(T (&array)[kSize]) {
#pragma unroll
  for (T& element : array) pin(element);
}

// Inline PTX has no way to pass an array, so each width spells out its operands.
// clang-format off
#define QOPS_QUAD(c, i) c(d[i].x), c(d[i].y), c(d[i].z), c(d[i].w)
#define QOPS_QUADS_8(c) QOPS_QUAD(c, 0)
#define QOPS_QUADS_16(c) QOPS_QUADS_8(c), QOPS_QUAD(c, 1)
#define QOPS_QUADS_24(c) QOPS_QUADS_16(c), QOPS_QUAD(c, 2)
#define QOPS_QUADS_32(c) QOPS_QUADS_24(c), QOPS_QUAD(c, 3)
#define QOPS_QUADS_48(c) QOPS_QUADS_32(c), QOPS_QUAD(c, 4), QOPS_QUAD(c, 5)
#define QOPS_QUADS_64(c) QOPS_QUADS_48(c), QOPS_QUAD(c, 6), QOPS_QUAD(c, 7)
#define QOPS_QUADS_80(c) QOPS_QUADS_64(c), QOPS_QUAD(c, 8), QOPS_QUAD(c, 9)
#define QOPS_QUADS_96(c) QOPS_QUADS_80(c), QOPS_QUAD(c, 10), QOPS_QUAD(c, 11)
#define QOPS_QUADS_112(c) QOPS_QUADS_96(c), QOPS_QUAD(c, 12), QOPS_QUAD(c, 13)
#define QOPS_QUADS_128(c) QOPS_QUADS_112(c), QOPS_QUAD(c, 14), QOPS_QUAD(c, 15)
#define QOPS_QUADS_144(c) QOPS_QUADS_128(c), QOPS_QUAD(c, 16), QOPS_QUAD(c, 17)
#define QOPS_QUADS_160(c) QOPS_QUADS_144(c), QOPS_QUAD(c, 18), QOPS_QUAD(c, 19)
#define QOPS_QUADS_176(c) QOPS_QUADS_160(c), QOPS_QUAD(c, 20), QOPS_QUAD(c, 21)
#define QOPS_QUADS_192(c) QOPS_QUADS_176(c), QOPS_QUAD(c, 22), QOPS_QUAD(c, 23)
#define QOPS_QUADS_208(c) QOPS_QUADS_192(c), QOPS_QUAD(c, 24), QOPS_QUAD(c, 25)
#define QOPS_QUADS_224(c) QOPS_QUADS_208(c), QOPS_QUAD(c, 26), QOPS_QUAD(c, 27)
#define QOPS_QUADS_256(c) QOPS_QUADS_224(c), QOPS_QUAD(c, 28), QOPS_QUAD(c, 29), QOPS_QUAD(c, 30), QOPS_QUAD(c, 31)
#define QOPS_SUMS_8 "%0,%1,%2,%3"
#define QOPS_SUMS_16 QOPS_SUMS_8 ",%4,%5,%6,%7"
#define QOPS_SUMS_24 QOPS_SUMS_16 ",%8,%9,%10,%11"
#define QOPS_SUMS_32 QOPS_SUMS_24 ",%12,%13,%14,%15"
#define QOPS_SUMS_48 QOPS_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define QOPS_SUMS_64 QOPS_SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define QOPS_SUMS_80 QOPS_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define QOPS_SUMS_96 QOPS_SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define QOPS_SUMS_112 QOPS_SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define QOPS_SUMS_128 QOPS_SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define QOPS_SUMS_144 QOPS_SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define QOPS_SUMS_160 QOPS_SUMS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define QOPS_SUMS_176 QOPS_SUMS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define QOPS_SUMS_192 QOPS_SUMS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define QOPS_SUMS_208 QOPS_SUMS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define QOPS_SUMS_224 QOPS_SUMS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define QOPS_SUMS_256 QOPS_SUMS_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define QOPS_WGMMA_OF(tokens, constraint, types, operands)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens types " {" QOPS_SUMS_##tokens "}, " operands ";" \
               : QOPS_QUADS_##tokens(constraint)                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}))
#define QOPS_WGMMA(tokens, operands)                                                                      \
  template <Element kType, bool kAdd = true, class Quad>                                                  \
  QOPS_DEVICE void wgmma(Quad (&d)[tokens / 8], const uint32_t (&a)[4], uint64_t b) {                     \
    using enum Element;                                                                                   \
    if constexpr (kType == kHalf) QOPS_WGMMA_OF(tokens, "+f", "k16.f32.f16.f16", operands ", 1, 1, 0");       \
    if constexpr (kType == kBFloat16) QOPS_WGMMA_OF(tokens, "+f", "k16.f32.bf16.bf16", operands ", 1, 1, 0"); \
    if constexpr (kType == kE4m3) QOPS_WGMMA_OF(tokens, "+f", "k32.f32.e4m3.e4m3", operands ", 1, 1");        \
    if constexpr (kType == kInt8) QOPS_WGMMA_OF(tokens, "+r", "k32.s32.s8.s8", operands);                     \
  }

// d[64 channels, tokens] += a[64 channels, 32 bytes of inputs] b[32 bytes of inputs, tokens], across a
// warpgroup. Without kAdd it assigns.
QOPS_WGMMA(8, "{%4,%5,%6,%7}, %8, %9")
QOPS_WGMMA(16, "{%8,%9,%10,%11}, %12, %13")
QOPS_WGMMA(24, "{%12,%13,%14,%15}, %16, %17")
QOPS_WGMMA(32, "{%16,%17,%18,%19}, %20, %21")
QOPS_WGMMA(48, "{%24,%25,%26,%27}, %28, %29")
QOPS_WGMMA(64, "{%32,%33,%34,%35}, %36, %37")
QOPS_WGMMA(80, "{%40,%41,%42,%43}, %44, %45")
QOPS_WGMMA(96, "{%48,%49,%50,%51}, %52, %53")
QOPS_WGMMA(112, "{%56,%57,%58,%59}, %60, %61")
QOPS_WGMMA(128, "{%64,%65,%66,%67}, %68, %69")
QOPS_WGMMA(144, "{%72,%73,%74,%75}, %76, %77")
QOPS_WGMMA(160, "{%80,%81,%82,%83}, %84, %85")
QOPS_WGMMA(176, "{%88,%89,%90,%91}, %92, %93")
QOPS_WGMMA(192, "{%96,%97,%98,%99}, %100, %101")
QOPS_WGMMA(208, "{%104,%105,%106,%107}, %108, %109")
QOPS_WGMMA(224, "{%112,%113,%114,%115}, %116, %117")
QOPS_WGMMA(256, "{%128,%129,%130,%131}, %132, %133")
// clang-format on

}  // namespace qops::ptx
