// Wrappers for Hopper's barriers, TMA and clusters.
#pragma once

#include <cuda.h>

#include "ptx/ptx.cuh"

namespace qops::ptx {

// An mbarrier. A phase ends when all arrivals are in and all the bytes that they announced have landed.
class Barrier {
 public:
  QOPS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  QOPS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Once all of this thread's cp.asyncs so far have landed.
  QOPS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of a phase of that parity. A new barrier passes a wait for parity 1 at once.
  QOPS_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // The same, for bytes that other CTAs of the cluster send.
  QOPS_DEVICE void wait_for_cluster(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  QOPS_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Makes new barriers visible to TMA and to the cluster, once a CTA or cluster barrier has followed.
QOPS_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

QOPS_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

QOPS_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another CTA of the cluster.
QOPS_DEVICE uint32_t in_cta(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives on a barrier of any CTA of the cluster.
QOPS_DEVICE void arrive_at(uint32_t address) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
}

// Stores into another CTA, and counts the bytes on a barrier of that CTA.
QOPS_DEVICE void send(uint32_t address, uint4 v, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
      : "memory");
}

QOPS_DEVICE void send(int rank, void* place, uint4 v, Barrier& arrived) {
  send(in_cta(rank, shared_address(place)), v, in_cta(rank, arrived.address()));
}

// True in one lane of the warp.
QOPS_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

QOPS_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

QOPS_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box of `map` whose first element is at (c0, c1, c2). What lies outside the tensor reads as zero.
QOPS_DEVICE void load_box(void* shared, const CUtensorMap& map, int c0, int c1, int c2, Barrier& arrived,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(arrived.address()), "l"(policy)
      : "memory");
}

// The same, into the same place of both CTAs of a cluster of two, and counted on the barriers of both.
QOPS_DEVICE void load_box_into_pair(void* shared, const CUtensorMap& map, int c0, int c1, int c2,
                                    Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(arrived.address()), "h"(uint16_t{0b11})
      : "memory");
}

QOPS_DEVICE void load_bytes(void* shared, const void* global, int bytes, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(arrived.address())
      : "memory");
}

// Lets TMA see the writes to global memory that this thread has acquired.
QOPS_DEVICE void publish_global_to_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Makes a thread's writes to shared memory visible to TMA, once a barrier has followed.
QOPS_DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What lies outside the tensor is not written.
QOPS_DEVICE void store_box(const CUtensorMap& map, int c0, int c1, const void* shared) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(c0), "r"(c1), "r"(0), "r"(shared_address(shared))
               : "memory");
}

QOPS_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

QOPS_DEVICE void wait_for_stores_to_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Barriers 0 and 1 belong to __syncthreads and sync_threads.
QOPS_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + warpgroup) : "memory");
}

// Barriers 0 and 1 again, for warps that reach them at different instructions, which `bar.sync` forbids.
QOPS_DEVICE void meet_all_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }
QOPS_DEVICE void meet_other_warpgroup() { asm volatile("barrier.sync 1, 256;" ::: "memory"); }

// Barrier 5, at which some of `kThreads` threads wait for the others to pass by.
template <int kThreads>
QOPS_DEVICE void pass_by() {
  asm volatile("barrier.arrive 5, %0;" ::"n"(kThreads) : "memory");
}

template <int kThreads>
QOPS_DEVICE void wait_for_passers() {
  asm volatile("barrier.sync 5, %0;" ::"n"(kThreads) : "memory");
}

// Every warp of a warpgroup must call these. A total above what the CTA was launched with hangs.
template <int kRegisters>
QOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
QOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace qops::ptx
