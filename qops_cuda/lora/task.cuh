// A CTA's share of one job: it shrinks over a range of the inputs, and expands over a range of the channels.
//
// Both phases stream through one ring of stages, so B and y are on their way while v is still being summed.
//
//                    activations             factors
//   shrink stage     x [rows, width]         A [ranks, width]
//   expand stage     y [rows, width]         B [width, ranks]
//
// A turned factor lies as the other one does, and is transposed as it is read. Only addresses have those, and
// only they may leave out a phase.
//
// A rank above `kRanks` takes several blocks. What lies past a rank or a range arrives as zeros. Rows past
// the job's last hold anything, which stays in those rows of every product.
#pragma once

#include "formats/pairs.cuh"
#include "lora/team.cuh"

namespace qops::lora {

struct Range {
  int begin, end;
};

// One of `parts` nearly equal pieces of [0, size), cut at cache lines. The last ones may be empty.
QOPS_DEVICE Range piece_of(int size, int part, int parts) {
  const int length = ceil_div<unsigned>(size, parts * 64) * 64;
  return {min(part * length, size), min((part + 1) * length, size)};
}

// Copies the first `elements` of a vector, and fills the rest with zeros. With 0, nothing is read.
QOPS_DEVICE void copy_vector(void* shared, const uint16_t* global, int elements) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(ptx::shared_address(shared)),
               "l"(global), "r"(2 * elements)
               : "memory");
}

// Left to itself, the compiler would store the words one by one.
QOPS_DEVICE void store_vector(uint16_t* global, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// A matrix in shared memory, swizzled so that a vector of eight consecutive rows touches every bank once.
template <int kColumns>
struct Swizzled {
  static constexpr unsigned kVectors = kColumns / kVector, kPeriod = kVectors < 8 ? kVectors : 8;
  static constexpr int kRowsAtOnce = kThreads / kVectors;  // when each thread copies a vector

  uint4* data;

  QOPS_DEVICE uint4* at(unsigned row, unsigned vector) const {
    return data + row * kVectors + (vector ^ row * kPeriod / 8 % kPeriod);
  }

  static QOPS_DEVICE int own_row(unsigned thread, int pass) { return thread / kVectors + pass * kRowsAtOnce; }
  static QOPS_DEVICE int own_vector(unsigned thread) { return thread % kVectors; }
};

template <class T, int kRows, int kRanks, Source kSource>
class Task {
  static constexpr bool kAddressed = kSource != Source::kStacks, kAsks = kSource == Source::kAddresses;
  static constexpr int kWidth = stage_width(kRows, kRanks);
  static constexpr int kStrip = 32;  // channels that a warp expands at once
  using Wide = Swizzled<kWidth>;
  using Tall = Swizzled<kRanks>;
  static constexpr int kRowPasses = kRows / Wide::kRowsAtOnce;

  struct Stage {
    uint4* data;

    QOPS_DEVICE Wide activations() const { return {data}; }
    QOPS_DEVICE Wide a() const { return {data + kRows * Wide::kVectors}; }
    QOPS_DEVICE Tall b() const { return {a().data}; }
  };

 public:
  // The job's channels are divided among `parts` teams.
  QOPS_DEVICE Task(const Problem& p, const Addresses& at, const Job& job, Factors factors, int part,
                   int parts, uint4* ring, Matrix v)
      : job_(job),
        x_(p.x),
        y_(job.output.y),
        at_(at),
        a_(factors.a),
        b_(factors.b),
        v_(v),
        ring_(ring),
        inputs_(piece_of(p.k, Team::member(), Team::size())),
        channels_(piece_of(expands() ? job.output.n : 0, part * Team::size() + Team::member(),
                           parts * Team::size())),
        next_column_(shrinks() ? inputs_.begin : channels_.begin) {
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) copied_rows_[pass] = job.row(Wide::own_row(thread_, pass));
  }

  // Pulls the start of each factor into L2. No address can make that fault.
  QOPS_DEVICE void prefetch() const {
    if (shrinks()) prefetch_factor(a_, inputs_, !a_turned());
    if (expands()) prefetch_factor(b_, channels_, b_turned());
  }

  // Only loads, so the task may still be dropped once they have landed.
  QOPS_DEVICE void start() {
    if (!shrinks()) copy_v();
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch();
  }

  QOPS_DEVICE void finish(Team& team) {
    const float scale = job_.output.scales ? load_fresh(job_.output.scales + job_.slot) : 1;
#pragma unroll 1
    for (int rank = 0; shrinks() && rank < job_.rank; rank += kRanks) shrink(team, rank);
    expand(scale);
  }

 private:
  QOPS_DEVICE bool shrinks() const { return !kAsks || at_.a; }
  QOPS_DEVICE bool expands() const { return !kAsks || at_.b; }
  QOPS_DEVICE bool a_turned() const { return kAsks && at_.a_turned; }
  QOPS_DEVICE bool b_turned() const { return kAsks ? at_.b_turned : kAddressed; }
  QOPS_DEVICE unsigned warp() const { return thread_ / 32; }
  QOPS_DEVICE unsigned lane() const { return thread_ % 32; }
  static QOPS_DEVICE uint32_t pack(float low, float high) { return bits_of(round_pair<T>({low, high})); }

  // A branch around each load would keep them from overlapping.
  QOPS_DEVICE static void with_constant(bool value, auto f) {
    value ? f(std::true_type{}) : f(std::false_type{});
  }

  // d[16 rows, 16 columns] += left[16 rows, 16] right[16 columns, 16]^T, with `right` at a row and vector.
  // If it is turned, its transpose lies in `other` instead.
  template <class Right, class Other>
  QOPS_DEVICE void multiply(float4 (&d)[2], const uint32_t (&left)[4], Right right, int row, int vector,
                            bool turned, Other other) const {
    constexpr Element kType = kIsHalf<T> ? Element::kHalf : Element::kBFloat16;
    uint32_t r[4];
    if (turned) {
      ptx::load_transposed(r, other.at(vector * kVector + lane() % 16, row / kVector + lane() / 16));
    } else {
      ptx::load_matrices(r, right.at(row + lane() % 8 + lane() / 16 * 8, vector + lane() / 8 % 2));
    }
    ptx::mma<kType>(d[0], left, r[0], r[1]);
    ptx::mma<kType>(d[1], left, r[2], r[3]);
  }

  QOPS_DEVICE Stage stage_at(unsigned index) const {
    return {ring_ + index % kStages * (stage_bytes(kRows, kRanks) / sizeof(uint4))};
  }

  QOPS_DEVICE void copy_activations(Wide to, Matrix from, int column, bool in_range) const {
#pragma unroll
    for (int pass = 0; pass < kRowPasses; ++pass) {
      if (copied_rows_[pass] != kNoRow) {
        copy_vector(to.at(Wide::own_row(thread_, pass), Wide::own_vector(thread_)),
                    from.row(copied_rows_[pass]) + column, in_range ? kVector : 0);
      }
    }
  }

  // A wide factor has a row for each rank.
  QOPS_DEVICE void prefetch_factor(Matrix from, Range range, bool is_wide) const {
    constexpr unsigned kLine = 64, kMostLines = 2 * kThreads;
    const unsigned rank = job_.rank, lines = ceil_div<unsigned>(range.end - range.begin, kLine) * rank;
#pragma unroll 1
    for (unsigned i = thread_; i < min(lines, kMostLines); i += kThreads) {
      ptx::prefetch_line(is_wide ? from.row(i % rank) + range.begin + i / rank * kLine
                                 : from.row(range.begin) + i * kLine);
    }
  }

  // Calls `each(pass, copy)`. Nothing on the host can know whether an address is aligned.
  template <int kPasses>
  QOPS_DEVICE static void copy_factor(Matrix factor, auto each) {
    if (kAddressed && reinterpret_cast<uintptr_t>(factor.data) % sizeof(uint4) != 0) {
#pragma unroll 1
      for (int i = 0; i < kPasses * kVector; ++i) {
        each(i / kVector, [at = i % kVector](void* to, const uint16_t* from, int elements) {
          static_cast<uint16_t*>(to)[at] = at < elements ? from[at] : 0;
        });
      }
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) each(pass, [](auto... vector) { copy_vector(vector...); });
    }
  }

  // The next block of a factor that has a row for each rank. `column` is the thread's.
  QOPS_DEVICE void copy_wide(Wide to, Matrix from, int column, int end) const {
    copy_factor<kRanks / Wide::kRowsAtOnce>(from, [&](int pass, auto copy) {
      const int rank = next_rank_ + Wide::own_row(thread_, pass);
      copy(to.at(Wide::own_row(thread_, pass), Wide::own_vector(thread_)), from.row(rank) + column,
           rank < job_.rank && column < end ? kVector : 0);
    });
  }

  // And of one that has a column for each. Of B, channel 8 t + 2 j + e of a strip becomes column 2 t + e of
  // its MMA j, so that lane t of a quad ends with a vector of adjacent channels.
  QOPS_DEVICE void copy_tall(Tall to, Matrix from, int end, bool is_b) const {
    const int rank = next_rank_ + Tall::own_vector(thread_) * kVector,
              live = min(max(job_.rank - rank, 0), kVector);
    copy_factor<kWidth / Tall::kRowsAtOnce>(from, [&](int pass, auto copy) {
      const int i = Tall::own_row(thread_, pass),
                place = is_b ? (i & ~0b11110) | (i & 0b11000) >> 2 | (i & 0b110) << 2 : i;
      copy(to.at(place, Tall::own_vector(thread_)), from.row(next_column_ + i) + rank,
           next_column_ + i < end ? live : 0);
    });
  }

  // Where v is given. It arrives with the first stage.
  QOPS_DEVICE void copy_v() const {
    const unsigned vectors = round_up(job_.rank, kRanks) / kVector;
#pragma unroll 1
    for (unsigned i = thread_; i < job_.row_count * vectors; i += kThreads) {
      const int rank = i % vectors * kVector;
      copy_vector(v_.row(i / vectors) + rank, x_.row(job_.row(i / vectors)) + rank,
                  rank < job_.rank ? kVector : 0);
    }
  }

  // Where v is the result. Every member has all of the sums, so the first adds them.
  QOPS_DEVICE void add_to_v(int row, int rank, float4 sum) const {
    if (Team::member() != 0 || rank >= job_.rank) return;
    uint2& words = *reinterpret_cast<uint2*>(y_.row(job_.row(row)) + rank);
    const float2 low = widen(as_pair<T>(words.x)), high = widen(as_pair<T>(words.y));
    words = {pack(low.x + sum.x, low.y + sum.y), pack(high.x + sum.z, high.y + sum.w)};
  }

  // Starts the copies of the next stage, in the order in which `finish` uses them.
  QOPS_DEVICE void fetch() {
    const Stage stage = stage_at(fetched_++);
    const int column = next_column_ + Wide::own_vector(thread_) * kVector;
    if (!fetching_b_) {
      copy_activations(stage.activations(), x_, column, column < inputs_.end);
      a_turned() ? copy_tall(stage.b(), a_, inputs_.end, false)
                 : copy_wide(stage.a(), a_, column, inputs_.end);
      if ((next_column_ += kWidth) >= inputs_.end) {
        fetching_b_ = next_rank_ + kRanks >= job_.rank;
        next_rank_ = fetching_b_ ? 0 : next_rank_ + kRanks;
        next_column_ = fetching_b_ ? channels_.begin : inputs_.begin;
      }
    } else if (next_column_ < channels_.end) {
      b_turned() ? copy_wide(stage.a(), b_, column, channels_.end)
                 : copy_tall(stage.b(), b_, channels_.end, true);
      if ((next_rank_ += kRanks) >= job_.rank) {
        copy_activations(stage.activations(), y_, column, column < channels_.end);
        next_rank_ = 0;
        next_column_ += kWidth;
      }
    }
    ptx::commit_copies();
  }

  // Waits for a stage, and refills the one before it.
  QOPS_DEVICE Stage next_stage() {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch();
    return stage_at(fetched_ - kStages);
  }

  // Computes one block of v. Warps take tiles of 16 rows by 16 ranks, and split the inputs if tiles are few.
  QOPS_DEVICE void shrink(Team& team, int first_rank) {
    constexpr int kRankTiles = kRanks / 16, kTiles = kRows / 16 * kRankTiles;
    constexpr int kWays = ceil_div(kWarps, kTiles), kOwnTiles = ceil_div(kTiles, kWarps);
    const int way = warp() % kWays, tile = warp() / kWays * kOwnTiles;
    const int row = tile / kRankTiles * 16, rank = tile % kRankTiles * 16;

    float4 sums[kOwnTiles][2] = {};
    Stage stage;
    int column = inputs_.begin;
#pragma unroll 1
    do {
      stage = next_stage();
      with_constant(a_turned(), [&](auto turned) {
#pragma unroll
        for (int step = 0; step < kWidth / 16 / kWays; ++step) {
          const int vector = 2 * (step * kWays + way);
          uint32_t x[4];
          ptx::load_matrices(x, stage.activations().at(row + lane() % 16, vector + lane() / 16));
#pragma unroll
          for (int i = 0; i < kOwnTiles; ++i)
            multiply(sums[i], x, stage.a(), rank + 16 * i, vector, turned, stage.b());
        }
      });
    } while ((column += kWidth) < inputs_.end);

    // The last stage is not refilled before the next barrier, so the warps can meet in it.
    using Partials = float[kWays][kRows][kRanks + 8];
    static_assert(sizeof(Partials) <= stage_bytes(kRows, kRanks));
    Partials& partials = *reinterpret_cast<Partials*>(stage.data);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kOwnTiles; ++i) {
      const float4 sum = sums[i / 2][i % 2];
      const int own_row = row + lane() / 4, own_rank = rank + 8 * i + 2 * (lane() % 4);
      reinterpret_cast<float2&>(partials[way][own_row][own_rank]) = {sum.x, sum.y};
      reinterpret_cast<float2&>(partials[way][own_row + 8][own_rank]) = {sum.z, sum.w};
    }
    __syncthreads();

    constexpr unsigned kQuads = kRanks / 4;
    auto share = [&](int i) {
      const auto* first = reinterpret_cast<const float4*>(partials[0][i / kQuads]) + i % kQuads;
      return sum_of<kWays>(first, kWays, sizeof(partials[0]) / sizeof(float4));
    };
    team.sum(job_.row_count * kQuads, share, [&](int i, float4 sum) {
      if (!expands()) return add_to_v(i / kQuads, first_rank + i % kQuads * 4, sum);
      reinterpret_cast<uint2*>(v_.row(i / kQuads) + first_rank)[i % kQuads] = {pack(sum.x, sum.y),
                                                                               pack(sum.z, sum.w)};
    });
  }

  // Warps take tiles of 16 rows by a strip. If tiles are few, the other warps only copy.
  QOPS_DEVICE void expand(float scale) {
    constexpr int kStrips = kWidth / kStrip, kTiles = kRows / 16 * kStrips,
                  kOwnTiles = ceil_div(kTiles, kWarps);
    const int tile = warp() * kOwnTiles, row = tile / kStrips * 16, strip = tile % kStrips * kStrip;
    const int own_rows[] = {job_.row(row + lane() / 4), job_.row(row + lane() / 4 + 8)};
    const bool has_rows = row < job_.row_count;

#pragma unroll 1
    for (int column = channels_.begin; column < channels_.end; column += kWidth) {
      float4 sums[kOwnTiles][2][2] = {};
      Stage stage;
      int rank = 0;
#pragma unroll 1
      do {
        stage = next_stage();
        if (!has_rows) continue;
        with_constant(b_turned(), [&](auto turned) {
#pragma unroll
          for (int step = 0; step < kRanks; step += 16) {
            uint32_t v[4];
            ptx::load_matrices(v, v_.row(row + lane() % 16) + rank + step + lane() / 16 * kVector);
#pragma unroll
            for (int i = 0; i < 2 * kOwnTiles; ++i)
              multiply(sums[i / 2][i % 2], v, stage.b(), strip + 16 * i, step / kVector, turned, stage.a());
          }
        });
      } while ((rank += kRanks) < job_.rank);

#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kOwnTiles; ++i) {
          const int vector = (strip + i * kStrip) / kVector + lane() % 4, channel = column + vector * kVector;
          auto old_at = [&](int at) { return stage.activations().at(row + lane() / 4 + 8 * half, at); };
          auto update = [&](uint32_t& word, int j) {
            const float4 sum = sums[i][j / 2][j % 2];
            const float2 y = widen(as_pair<T>(word));
            word = pack(fmaf(scale, half ? sum.z : sum.x, y.x), fmaf(scale, half ? sum.w : sum.y, y.y));
          };
          if (b_turned() && has_rows) {  // a lane has a word of each vector, so the quad meets in the stage
#pragma unroll
            for (int j = 0; j < 4; ++j)
              update(reinterpret_cast<uint32_t*>(old_at(vector - lane() % 4 + j))[lane() % 4], j);
            __syncwarp();
          }
          if (own_rows[half] == kNoRow || channel >= channels_.end) continue;
          const uint4 old = *old_at(vector);
          uint32_t words[] = {old.x, old.y, old.z, old.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            if (!b_turned()) update(words[j], j);
          }
          store_vector(y_.row(own_rows[half]) + channel, words);
        }
      }
    }
  }

  // Hidden from the compiler, which would hoist all that depends on it out of the job loop, and spill.
  const unsigned thread_ = unsigned(ptx::keep(threadIdx.x)) % kThreads;
  const Job job_;
  const Matrix &x_, &y_;  // kernel parameters, which take no registers
  const Addresses& at_;
  const Matrix a_, b_, v_;
  uint4* const ring_;
  const Range inputs_, channels_;
  int copied_rows_[kRowPasses];
  // Where the copies have got to.
  int next_column_, next_rank_ = 0, fetched_ = 0;
  bool fetching_b_ = !shrinks();
};

}  // namespace qops::lora
