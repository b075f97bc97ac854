// Partial sums that travel through L2, between CTAs that are not of one cluster. Clusters lie within a GPC,
// and so leave SMs out; mail reaches all of them, at about twice the latency.
//
// Each CTA has a mailbox in the call's scratch: a line of flags, then the sums. Nothing clears that memory
// first. A flag is up only while it holds one 64-bit value, and whoever waits for it takes it down again, so
// no launch finds one that an earlier launch raised.
#pragma once

#include "gemm/config.cuh"
#include "ptx/ptx_hopper.cuh"

namespace qops {

struct Mailbox {
  static constexpr uint64_t kRaised = 0x7ffd'a5c3'7fb9'e1d7;  // NaNs in most types, and no likely ones
  char* start;

  QOPS_DEVICE Mailbox(const Gemms& all, const Plan& plan, int cta)
      : start(all.mail + cta * plan.mailbox_bytes) {}

  QOPS_DEVICE char* sums() const { return start + kMailFlagBytes; }

  // Publishes this thread's writes, and those that a barrier has shown to it.
  QOPS_DEVICE void raise(int flag) const { ptx::store_release(flags() + flag, kRaised); }

  // After this, the thread may have TMA fetch the sums.
  QOPS_DEVICE void wait(int flag) const {
    ptx::wait_for_value(flags() + flag, kRaised);
    flags()[flag] = 0;
    ptx::publish_global_to_tma();
  }

 private:
  QOPS_DEVICE uint64_t* flags() const { return reinterpret_cast<uint64_t*>(start); }
};

// Stream-K. A CTA that stops short of a tile's last input leaves its sums in its own mailbox, and the one
// that reaches it adds them. The consumers wait for neither journey: a spare warp waits for their stores to
// land, and the sums come back through the ring, behind the tile's last inputs.
template <class Config>
class Relay {
  static constexpr Tile kTile = Config::kTile;
  using Quad = typename Config::Quad;
  static constexpr int kThreads = kTile.warps() * 32, kQuads = kTile.strips * kTile.quads();
  static constexpr int kRowBytes = kThreads * sizeof(Quad), kInStage = Config::kStage.bytes / kRowBytes;

 public:
  // For the consumers.
  QOPS_DEVICE static void hand_over(const typename Config::Sums& sums, Mailbox own) {
    Quad* const first = reinterpret_cast<Quad*>(own.sums()) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) __stcg(first + i * kThreads, sums[i / kTile.quads()][i % kTile.quads()]);
    ptx::pass_by<kThreads + 32>();
  }

  // For the spare warp.
  QOPS_DEVICE static void post(Mailbox own) {
    ptx::wait_for_passers<kThreads + 32>();
    if (ptx::elect_one()) own.raise(0);
  }

  // For the producer.
  QOPS_DEVICE static void fetch(Mailbox other, auto& ring) {
    other.wait(0);
#pragma unroll 1
    for (int i = 0; i < kQuads; i += kInStage, ring.advance()) {
      char* const stage = ring.wait_until_empty();
      const int bytes = min(kQuads - i, kInStage) * kRowBytes;
      ring.full().arrive_expecting(bytes);
      ptx::load_bytes(stage, other.sums() + i * kRowBytes, bytes, ring.full());
    }
  }

  // For the consumers.
  QOPS_DEVICE static void take_over(typename Config::Sums& sums, auto& ring) {
    const auto release = ring.releaser(threadIdx.x % 32);
#pragma unroll
    for (int first = 0; first < kQuads; first += kInStage, ring.advance()) {
      const Quad* const own = reinterpret_cast<const Quad*>(ring.wait_until_full()) + threadIdx.x;
#pragma unroll
      for (int i = first; i < first + kInStage && i < kQuads; ++i) {
        Quad& sum = sums[i / kTile.quads()][i % kTile.quads()];
        sum = plus(sum, own[(i - first) * kThreads]);
      }
      release(ring.index());
    }
  }
};

// The exchange of reduce.cuh among the CTAs of a split.
//
// In a cluster they write into each other's inboxes. A CTA outlives all that is sent to it, because it waits
// for those bytes, and nobody reads from another CTA; so no barrier is needed before exit. By mail they write
// into an image of that inbox, from which its owner copies each sender's piece as it arrives.
template <class Config>
struct Team {
  const Gemms& all;
  const Plan& plan;
  char* inbox;
  ptx::Barrier& arrived;
  int rank = blockIdx.y, split = plan.split, columns = plan.columns, quads_each = plan.quads_each;
  IntegerDivisor by_columns = plan.by.columns;

  // Calls `post(write)`, where `write(offset, sum)` counts its quads from `place` in the owner's inbox.
  template <class Quad>
  QOPS_DEVICE void send(int owner, Quad* place, auto post) const {
    if (by_mail()) {
      Quad* const far =
          reinterpret_cast<Quad*>(box_of(owner).sums()) + int(place - reinterpret_cast<Quad*>(inbox));
      post([&](int offset, Quad sum) { __stcg(far + offset, sum); });
    } else {
      const uint32_t far = ptx::in_cta(owner, ptx::shared_address(place));
      const uint32_t counter = ptx::in_cta(owner, arrived.address());
      post([&](int offset, Quad sum) {
        ptx::send(far + offset * sizeof(Quad), reinterpret_cast<uint4&>(sum), counter);
      });
    }
  }

  // Once all of this CTA's warps have sent. Every other CTA owes it `bytes`, if those are any.
  QOPS_DEVICE void ask(int bytes, int pitch) const {
    if (threadIdx.x == 0 && expects(bytes)) arrived.arrive_expecting((split - 1) * bytes);
    if (!by_mail()) return;
    if (const int other = ptx::warp_index(); other < split && other != rank && ptx::elect_one()) {
      box_of(other).raise(rank);
      box_of(rank).wait(other);
      if (bytes > 0)
        ptx::load_bytes(inbox + other * pitch, box_of(rank).sums() + other * pitch, bytes, arrived);
    }
    __syncwarp();
  }

  QOPS_DEVICE void wait(int bytes) const {
    if (expects(bytes)) arrived.wait_for_cluster(0);
  }

 private:
  QOPS_DEVICE bool expects(int bytes) const { return bytes > 0 && split > 1; }
  QOPS_DEVICE bool by_mail() const { return !Config::kIsGrouped && plan.mail; }
  QOPS_DEVICE Mailbox box_of(int other) const { return {all, plan, first_turn() * split + other}; }
};

}  // namespace qops
