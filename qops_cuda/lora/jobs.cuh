// Sorts a window of rows into jobs of rows that share an adapter. Every CTA does so for itself, which
// costs less than another launch would, and all come to the same list.
#pragma once

#include "lora/lora.h"
#include "ptx/ptx.cuh"

namespace qops::lora {

constexpr int kNoSlot = -1, kNoRow = -1;

// Loads past L1, and again each time, because routing is read once before the previous kernel has ended.
template <class T>
QOPS_DEVICE T load_fresh(const T* p) {
  return *static_cast<const volatile T*>(p);
}

// A row's index as it is stored. Nothing waits for the loads until it is decoded.
struct Index {
  int low = kNoSlot, high = 0;

  QOPS_DEVICE int slot(const Problem& p) const {
    return high == 0 && 0 <= low && low < p.slots ? low : kNoSlot;
  }
};

// Or -1. A warp has 32 rows in order, and shares the loads: those of every thread would queue at one line of
// L2.
QOPS_DEVICE int segment_of(const Routing& r, int row) {
  const int lane = threadIdx.x % 32;
  int segment = -1;
#pragma unroll 1
  for (int first = 0; first < r.entries; first += 32) {
    const int own = min(first + lane, r.entries - 1);
    const int start = load_fresh(r.starts + own), end = load_fresh(r.ends + own);
    unsigned near =
        __ballot_sync(~0u, first + lane < r.entries && start < row - lane + 32 && row - lane < end);
#pragma unroll 1
    for (; near; near &= near - 1) {
      const int i = __ffs(near) - 1;
      if ((__shfl_sync(~0u, start, i) <= row) & (row < __shfl_sync(~0u, end, i))) segment = first + i;
    }
  }
  return segment;
}

template <bool kAddressed>
QOPS_DEVICE Index read_index(const Problem& p, int row) {
  const Routing& r = p.routing;
  int entry = r.rows_per_entry > 1 ? unsigned(row) / r.rows_per_entry : row;
  if (r.starts) entry = segment_of(r, row);
  Index index;
  if (kAddressed && !r.slots) {
    if (row < p.m) index.low = entry;
  } else if (row < p.m && entry >= 0) {
    const int* words = static_cast<const int*>(r.slots) + (entry << r.is_int64);
    index.low = load_fresh(words);
    if (r.is_int64) index.high = load_fresh(words + 1);
  }
  return index;
}

// What is stored about a slot. As with an Index, nothing waits for the loads until they are used.
struct Entry {
  int64_t a = 1, b = 1;  // the addresses, where there are any
  int stated_rank;

  QOPS_DEVICE int rank() const { return (a != 0) & (b != 0) ? stated_rank : 0; }
  QOPS_DEVICE bool has_addresses_of(Entry other) const { return (a == other.a) & (b == other.b); }
};

template <bool kAddressed>
QOPS_DEVICE Entry read_entry(const Output& out, const Addresses& at, int slot) {
  Entry entry{.stated_rank = slot == kNoSlot ? 0 : out.max_rank};
  if (!kAddressed && slot != kNoSlot && out.ranks) entry.stated_rank = load_fresh(out.ranks + slot);
  if (kAddressed && at.a) entry.a = load_fresh(at.a + max(slot, 0));
  if (kAddressed && at.b) entry.b = load_fresh(at.b + max(slot, 0));
  return entry;
}

struct Factors {
  Matrix a, b;
};

QOPS_DEVICE Factors factors_at(const Problem& p, const Addresses& at, Entry entry) {
  const int rank = p.outputs[0].max_rank, n = p.outputs[0].n;
  auto layer = [&](int64_t address, int width) {
    return reinterpret_cast<uint16_t*>(address) + at.layer * rank * width;
  };
  return {{layer(entry.a, p.k), at.a_turned ? rank : p.k}, {layer(entry.b, n), at.b_turned ? n : rank}};
}

struct Job {
  const Output& output;
  int slot, rank, row_count;
  const int* rows;

  QOPS_DEVICE int row(int i) const { return i < row_count ? rows[i] : kNoRow; }
};

// Lives in shared memory. All threads must call each method.
template <int kJobRows>
class JobList {
 public:
  // Takes the adapter of this thread's row, and returns the number of jobs.
  QOPS_DEVICE int build(int slot, int rank) {
    const int warp = threadIdx.x / 32;
    const unsigned earlier_lanes = (1u << threadIdx.x % 32) - 1;
    slots_[threadIdx.x] = slot;
    ranks_[threadIdx.x] = rank;
    __syncthreads();

    // The row's place among those with its adapter. Each multiple of `kJobRows` opens a job.
    int place = __popc(__match_any_sync(~0u, slot) & earlier_lanes);
    if (slot != kNoSlot) {
#pragma unroll 8
      for (int i = 0; i < warp * 8; ++i) {
        const int4 other = reinterpret_cast<const int4*>(slots_)[i];
        place += (other.x == slot) + (other.y == slot) + (other.z == slot) + (other.w == slot);
      }
    }
    places_[threadIdx.x] = place;
    const bool opens = rank > 0 && place % kJobRows == 0;
    const unsigned openers = __ballot_sync(~0u, opens);
    opened_[warp] = __popc(openers);
    __syncthreads();

    int count = 0, index = __popc(openers & earlier_lanes);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (w < warp) index += opened_[w];
      count += opened_[w];
    }
    if (opens) openers_[index] = threadIdx.x;
    __syncthreads();
    return count;
  }

  // The job's rows stay valid until the next call.
  QOPS_DEVICE Job select(int index, const Output& out, int own_row) {
    const int opener = openers_[index], slot = slots_[opener];
    const unsigned place = places_[threadIdx.x] - places_[opener];
    const bool member = own_slot() == slot && place < kJobRows;
    if (member) rows_[place] = own_row;
    return {out, slot, min(ranks_[opener], out.max_rank), __syncthreads_count(member), rows_};
  }

  // Whether the list was built with these for this thread's row.
  QOPS_DEVICE bool holds(int slot, int rank) const {
    return (slots_[threadIdx.x] == slot) & (ranks_[threadIdx.x] == rank);
  }

  QOPS_DEVICE int own_slot() const { return slots_[threadIdx.x]; }

 private:
  alignas(16) int slots_[kWindow];
  int ranks_[kWindow], places_[kWindow], opened_[kWarps], rows_[kJobRows];
  uint8_t openers_[kWindow];
};

}  // namespace qops::lora
