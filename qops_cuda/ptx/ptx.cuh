// One-purpose wrappers for the PTX that every GPU from sm_80 on runs. Hopper's own is in ptx_hopper.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "gemm/gemm.h"

#define QOPS_DEVICE __device__ __forceinline__

namespace qops {

using bfloat16 = __nv_bfloat16;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

namespace ptx {

QOPS_DEVICE uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// The shuffle lets the compiler see that a warp agrees on the value, and keep it in a uniform register.
QOPS_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

QOPS_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// The CTA's dynamic shared memory. In a cluster its address depends on the CTA, and without the shuffle the
// compiler reads that from a slow special register again in every iteration of a loop.
QOPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
}

// Keeps a value in its register. The compiler would rather compute it again in every iteration of a loop,
// but cannot see through a shuffle.
QOPS_DEVICE int keep(int value) { return __shfl_xor_sync(~0u, value, 0); }

// Stays where it is written. An ordinary load would sink to its first use, and its latency would show.
QOPS_DEVICE uint4 load_shared(const void* p) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(p)));
  return v;
}

#define QOPS_LOAD_IF(hint)                                                                                   \
  uint4 v = {};                                                                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hint ".v4.b32 {%0, %1, %2, %3}, [%4]; }" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                                  \
               : "l"(global), "r"(int{wanted})                                                               \
               : "memory");                                                                                  \
  return v

// Zeros unless it is `wanted`. Like `load_shared`, these stay where they are written.
QOPS_DEVICE uint4 load_if(bool wanted, const void* global) { QOPS_LOAD_IF(""); }
QOPS_DEVICE uint4 load_once_if(bool wanted, const void* global) { QOPS_LOAD_IF(".L1::no_allocate"); }

#undef QOPS_LOAD_IF

// From L2, and anew each time.
QOPS_DEVICE int2 load_fresh(const int2* global) {
  int2 v;
  asm volatile("ld.volatile.global.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(global) : "memory");
  return v;
}

// Of an 8x8 matrix of 16-bit elements, in the layout of an MMA's operands.
QOPS_DEVICE uint32_t transpose(uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// As `load_shared`, for one word or two.
template <int kWords>
QOPS_DEVICE void load_shared_words(uint32_t* v, const void* p) {
  if constexpr (kWords == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v[0]) : "r"(shared_address(p)));
  } else {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "r"(shared_address(p)));
  }
}

// A barrier among the first `kThreads` threads of the CTA.
template <int kThreads>
QOPS_DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// (a & kMask) ^ kBits in one instruction. Left alone, the compiler spends one on each constant.
template <uint32_t kMask, uint32_t kBits>
QOPS_DEVICE uint32_t and_xor(uint32_t a) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "n"(kMask), "n"(kBits));
  return a;
}

// The bits of `a` where kMask is set, and of `b` elsewhere.
template <uint32_t kMask>
QOPS_DEVICE uint32_t select_bits(uint32_t a, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "n"(kMask));
  return a;
}

// Likewise one instruction, which the compiler would otherwise merge with the masks around it into more.
QOPS_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Each nibble of `selector` picks a byte of {b, a}; with its top bit set, that byte's sign instead.
QOPS_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// Rounds half to even and saturates. Returns the byte.
QOPS_DEVICE uint32_t round_to_int8(float v) {
  uint32_t rounded;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(rounded) : "f"(v));
  return rounded & 0xff;
}

// Programmatic dependent launch. A kernel may start before the one ahead of it has finished; until it has
// waited, it must write nothing and read nothing, not even weights, which that kernel may be producing.
QOPS_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

QOPS_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// L2 is coherent, so this is safe even before the wait.
QOPS_DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// L1 is not, so this one must follow the wait.
QOPS_DEVICE void prefetch_to_l1(const void* p) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(p) : "memory");
}

// Predicated, because the compiler would branch around an asm statement.
QOPS_DEVICE void copy_16_bytes_if(bool wanted, void* shared, const void* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(int{wanted})
               : "memory");
}

QOPS_DEVICE void copy_4_bytes(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// With `zeros` it reads nothing.
QOPS_DEVICE void copy_16_bytes_or_zeros(bool zeros, void* shared, const void* global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(int{zeros})
               : "memory");
}

QOPS_DEVICE void store_if(bool wanted, void* global, uint32_t v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(global), "r"(v),
               "r"(int{wanted}));
}

// Whoever gets past `wait_for_value` sees all that this thread had written or seen.
QOPS_DEVICE void store_release(void* global, uint64_t v) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(global), "l"(v) : "memory");
}

QOPS_DEVICE void wait_for_value(const void* global, uint64_t v) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 seen;\n"
      "again: ld.acquire.gpu.global.b64 seen, [%0];\n"
      "setp.ne.b64 p, seen, %1;\n"
      "@p bra again; }" ::"l"(global),
      "l"(v)
      : "memory");
}

QOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
QOPS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements; lane l names row l % 8 of matrix l / 8.
QOPS_DEVICE void load_matrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed.
QOPS_DEVICE void load_transposed(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

#define QOPS_MMA(shape_and_types, sum)                                                                       \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d.x), sum(d.y), sum(d.z), sum(d.w)                                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16 channels, 8 tokens] += a[16 channels, 32 bytes of inputs] b[32 bytes of inputs, 8 tokens]
template <Element kType, class Quad>
QOPS_DEVICE void mma(Quad& d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == Element::kHalf) {
    QOPS_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kType == Element::kBFloat16) {
    QOPS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kType == Element::kInt8) {
    QOPS_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
#if __CUDA_ARCH__ >= 890
    QOPS_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
#else
    __trap();  // see Device::multiplies_e4m3
#endif
  }
}

#undef QOPS_MMA

}  // namespace ptx
}  // namespace qops
