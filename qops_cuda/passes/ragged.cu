// The guard of an act-order product in Marlin's layout.
//
// The main loops need whole groups. A caller that says that it has them is nearly always right, but only the
// device can read g_idx without a wait. So this follows the GEMM: it checks the ends of each group, and
// leaves at once if they are in place. Otherwise it computes y again, with a thread for each result and no
// haste.
#include "gemm/layouts/addresses.h"
#include "runtime/launch.cuh"

namespace qops {
namespace {

constexpr int kThreads = 256, kCtas = 64;

// Element i of a run of words, each of which holds its even elements and then its odd ones.
QOPS_DEVICE int interleaved(const char* words, int i, int bits) {
  const int count = 32 / bits, field = i % count / 2 + i % 2 * count / 2;
  return reinterpret_cast<const uint32_t*>(words)[i / count] >> field * bits & (1 << bits) - 1;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    redo(const __grid_constant__ Gemm g, const Gather source, const int* groups, FormatInfo f) {
  // The GEMM has waited for whatever wrote `groups` before it let us start.
  bool ragged = false;
  for (int group = threadIdx.x; group < g.groups; group += kThreads) {
    const int first = group << g.group_shift, last = min(first + (1 << g.group_shift), g.k) - 1;
    ragged |= groups[first] != group || groups[last] != group;
  }
  ragged = __syncthreads_or(ragged);
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  if (!ragged) return;

  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < int64_t{g.m} * g.n; at += kCtas * kThreads) {
    const T* const x = static_cast<const T*>(source.x) + at / g.n * source.x_stride;
    // `eighth` counts strips and rows.
    const int channel = at % g.n, tile = channel / kTileChannels, quad = channel % 8,
              eighth = channel / 8 % 8;
    const int entry = tile * kTileChannels + quad * 8 + eighth;
    float sum = 0;
#pragma unroll 1
    for (int k = 0; k < g.k; ++k) {
      const int64_t row = int64_t{min(max(groups[k], 0), g.groups - 1)} * g.n;
      const char* const slab = g.codes + code_offset(f, g, tile, k - k % kMarlinSlabInputs);
      const int code =
          interleaved(slab, (quad * 4 + k % 8 / 2) * 32 + eighth * 4 + k / 8 % 2 * 2 + k % 2, f.bits);
      const int zero =
          g.zeros.data ? interleaved(g.zeros.data + row * f.bits / 8, entry, f.bits) : 1 << (f.bits - 1);
      const T weight = (code - zero) * float(reinterpret_cast<const T*>(g.scales.data)[row + entry]);
      if (const int input = source.order[k]; unsigned(input) < unsigned(g.k))
        sum = fmaf(float(x[input]), float(weight), sum);
    }
    static_cast<T*>(g.out.y)[at] = sum;
  }
}

}  // namespace

void redo_if_ragged(const Gemm& g, const Gather& source, const int* groups, Queue queue) {
  const Shape shape = pass_over_tokens(kCtas, kThreads);
  g.activation == Element::kHalf ? launch<redo<half>>(shape, queue, g, source, groups, info(g.format))
                                 : launch<redo<bfloat16>>(shape, queue, g, source, groups, info(g.format));
}

}  // namespace qops
