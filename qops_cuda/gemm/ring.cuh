// The Hopper loop's ring of stages, and one role's way round it.
#pragma once

#include "gemm/plan/plan.h"
#include "ptx/ptx_hopper.cuh"

namespace qops {

struct Barriers {
  ptx::Barrier full[kWgmmaMaxStages];   // a stage has arrived
  ptx::Barrier empty[kWgmmaMaxStages];  // every consumer warp has finished with it
  ptx::Barrier inbox;                   // the other CTAs' partial sums have arrived
  int4 notes[kWgmmaMaxStages];          // from the producer, with the first stage of an expert's tile
};
static_assert(sizeof(Barriers) == kWgmmaBarrierBytes);

template <int kStageBytes>
class Ring {
 public:
  QOPS_DEVICE Ring(char* shared, Barriers& barriers, const Plan& plan)
      : shared_(shared), barriers_(barriers), plan_(plan) {}

  QOPS_DEVICE int index() const { return index_; }
  QOPS_DEVICE ptx::Barrier& full() const { return barriers_.full[index_]; }

  QOPS_DEVICE char* stage() const { return shared_ + index_ * kStageBytes; }

  // Both return the present stage.
  QOPS_DEVICE char* wait_until_empty() const {
    barriers_.empty[index_].wait(parity_ ^ 1);
    return stage();
  }

  QOPS_DEVICE const char* wait_until_full() const {
    full().wait(parity_);
    return stage();
  }

  // The parity flips on each lap.
  QOPS_DEVICE void advance() { advance_if(true); }

  QOPS_DEVICE void advance_if(bool wanted) {
    if ((index_ += wanted) == plan_.stages) index_ = 0, parity_ ^= 1;
  }

  // For a consumer warp: a function that frees a stage, or nothing for -1. A lane tells each CTA that loads
  // into our stages.
  QOPS_DEVICE auto releaser(int lane) const {
    const uint32_t own = barriers_.empty[0].address();
    const uint32_t empties = ptx::keep(plan_.pair == 2 ? ptx::in_cta(lane % 2, own) : own);
    return [empties, tells = lane < plan_.pair](int index) {
      __syncwarp();  // those lanes speak for the others' reads too
      if (tells && index >= 0) ptx::arrive_at(empties + index * sizeof(ptx::Barrier));
    };
  }

 private:
  char* shared_;
  Barriers& barriers_;
  const Plan& plan_;
  int index_ = 0, parity_ = 0;
};

}  // namespace qops
