// From finished sums to y. Both main loops and the second pass of split k end here.
#pragma once

#include "gemm/layouts/weights.cuh"

namespace qops {

QOPS_DEVICE float element_or(float otherwise, Table table, int i) {
  if (!table.data) return otherwise;
  if (table.type == Element::kFloat) return reinterpret_cast<const float*>(table.data)[i];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(table.data)[i];
  return table.type == Element::kHalf ? float(__ushort_as_half(bits)) : float(__ushort_as_bfloat16(bits));
}

// Beside 16-bit x, Marlin's callers give no scale for each channel, but at most a global one.
template <class Config>
constexpr bool kHasOneScale = Config::kInfo.is_marlin() && Config::kInfo.x_bytes == 2;

// Finishes the sums of two neighbouring channels.
class ChannelPair {
 public:
  ChannelPair() = default;

  QOPS_DEVICE ChannelPair(const Gemm& g, int channel, float result_scale, int expert = 0)
      : channel_(channel), scale_{result_scale, result_scale}, bias_{} {
    if (!g.out.has_channel_tables()) return;
    const int first = expert * g.n + min(channel, g.n - 1), second = expert * g.n + min(channel + 1, g.n - 1);
    scale_ = {element_or(1, g.out.channel_scales, first) * result_scale,
              element_or(1, g.out.channel_scales, second) * result_scale};
    bias_ = {element_or(0, g.out.bias, first), element_or(0, g.out.bias, second)};
  }

  // Marlin's bias and channel scales are in an order of its own.
  // So they are not left to a second pass: every plane of partial sums is scaled, and the first has the bias.
  template <class Config>
  QOPS_DEVICE static ChannelPair of_marlin(const Gemm& g, int channel, int plane) {
    constexpr float kScale = Config::Decoder::kResultScale;
    constexpr int kPitch = kHasOneScale<Config> ? 0 : 1;
    const int first = marlin_row_entry(min(channel, g.n - 2)), second = first + 1;
    const Table bias = plane == 0 ? g.out.bias : Table{};
    ChannelPair pair;
    pair.channel_ = channel;
    pair.scale_ = {element_or(1, g.out.channel_scales, first * kPitch) * kScale,
                   element_or(1, g.out.channel_scales, second * kPitch) * kScale};
    pair.bias_ = {element_or(0, bias, first), element_or(0, bias, second)};
    return pair;
  }

  QOPS_DEVICE int channel() const { return channel_; }

  QOPS_DEVICE float2 finish(float first, float second, float token_scale) const {
    return {fmaf(first * token_scale, scale_.x, bias_.x), fmaf(second * token_scale, scale_.y, bias_.y)};
  }

  // Two 16-bit results. A warp's 8 such words for one token fill a 32-byte sector.
  QOPS_DEVICE static uint32_t word(float2 v, Element type) {
    return type == Element::kHalf ? bits_of(round_pair<half>(v)) : bits_of(round_pair<bfloat16>(v));
  }

  // For any output. `row` is the token, unless y holds several planes of partial sums.
  QOPS_DEVICE void store(const Gemm& g, int row, float first, float second) const {
    if (channel_ >= g.n) return;
    const float2 v = finish(first, second, g.out.token_scales ? g.out.token_scales[row] : 1);
    const int64_t at = int64_t{row} * g.n + channel_;
    auto write = [&](auto* y, auto pair) {
      if (g.n % 2 == 0) {
        *reinterpret_cast<decltype(pair)*>(y + at) = pair;
      } else {
        y[at] = pair.x;
        if (channel_ + 1 < g.n) y[at + 1] = pair.y;
      }
    };
    if (g.out.type == Element::kFloat) {
      write(static_cast<float*>(g.out.y), v);
    } else {
      const uint32_t bits = word(v, g.out.type);
      write(static_cast<uint16_t*>(g.out.y), ushort2{uint16_t(bits), uint16_t(bits >> 16)});
    }
  }

 private:
  int channel_;
  float2 scale_, bias_;
};

QOPS_DEVICE float gated(float v, float up, Gate gate) {
  return __fdividef(v, 1 + __expf(-v * fmaf(gate.cubic * v, v, gate.linear))) * up;
}

// Unlike fminf, this lets NaN through.
QOPS_DEVICE float at_most(float v, float limit) { return v > limit ? limit : v; }

QOPS_DEVICE float clamped_up(float up, ExpertGate gate) {
  return copysignf(at_most(fabsf(up), gate.limit), up) + gate.up_offset;
}

QOPS_DEVICE float gated(float v, float up, ExpertGate gate) {
  return gated(at_most(v, gate.limit), clamped_up(up, gate), Gate(gate));
}

// A lane's share of one tile of y.
template <class Config>
class Epilogue {
  static constexpr Tile kTile = Config::kTile;
  using Quad = typename Config::Quad;
  using Gate = typename Config::Gate;

 public:
  // Call this before the main loop, and the constructor after it: the loop has no registers to spare.
  QOPS_DEVICE static void prefetch(const Gemm* parts, const Region<Config>& region) {
    if (Config::kIsGrouped && !parts->out.has_channel_tables()) return;
    if (threadIdx.x < kTile.channels()) {
      const Place place = region.panel(threadIdx.x / Config::kPanelChannels);
      const Gemm& g = parts[place.part];
      const int channel = place.channel + threadIdx.x % Config::kPanelChannels;
      const int entry = kHasOneScale<Config> ? 0 : place.expert * g.n + channel;
      for (const Table& t : {g.out.bias, g.out.channel_scales}) {
        if (t.data && channel < g.n) ptx::prefetch_to_l1(t.data + int64_t{entry} * size_of(t.type));
      }
    }
    const int token = region.token + threadIdx.x;
    if (parts->out.token_scales && token < region.token_end)
      ptx::prefetch_to_l1(parts->out.token_scales + token);
  }

  // `plane` moves the rows down, for a CTA that writes partial sums.
  QOPS_DEVICE Epilogue(const Gemm* parts, const Region<Config>& region, Seat<kTile> seat, Gate gate,
                       int plane = 0)
      : g_(parts[region.first.part]),
        gate_(gate),
        row_(plane * g_.m + region.token + seat.first_token()),
        own_tokens_(region.tokens() - seat.first_token()) {
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s) {
      const Place place = region.panel(s % Config::kPanels);
      const int strip = Config::kPanels > 1 ? 0 : s;
      if constexpr (Config::kInfo.is_marlin()) {
        pairs_[s] = ChannelPair::of_marlin<Config>(g_, place.channel + seat.channel(strip), plane);
      } else {
        pairs_[s] = {parts[place.part], place.channel + seat.channel(strip), Config::Decoder::kResultScale,
                     place.expert};
      }
    }
  }

  QOPS_DEVICE bool is_gated() const { return Config::kMayGate && gate_.is_on(); }

  QOPS_DEVICE bool is_plain() const { return Config::kIsGrouped || g_.has_plain_output(); }

  // For any output. From here on, a token counts from the lane's first.
  QOPS_DEVICE void store(int s, int quad, Quad sum) const {
    if (quad * 8 < own_tokens_) pairs_[s].store(g_, row_ + quad * 8, sum.x, sum.z);
    if (quad * 8 + 1 < own_tokens_) pairs_[s].store(g_, row_ + quad * 8 + 1, sum.y, sum.w);
  }

  // The rest serves only a plain output, which keeps it short enough to unroll.

  // Load these well before any store: a load waits behind the stores that are ahead of it.
  QOPS_DEVICE float2 token_scales(int quad) const {
    if constexpr (Config::kInfo.x_bytes == 2 || Config::kInfo.scales_x_groups()) return {1, 1};
    return {g_.out.token_scales[min(row_ + quad * 8, g_.m - 1)],
            g_.out.token_scales[min(row_ + quad * 8 + 1, g_.m - 1)]};
  }

  // Calls `take(s, token, word)` with the two 16-bit results for each of a quad's two tokens, in each strip.
  // A gate leaves only strip 0.
  template <class Take>
  QOPS_DEVICE void for_each_word(int quad, const Quad (&sums)[kTile.strips], float2 token_scales,
                                 bool with_gate, Take take) const {
    const Element type = Config::kInfo.x_bytes == 1 ? g_.out.type : Config::kActivation;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float2 v[kTile.strips];
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) {
        v[s] = i == 0 ? pairs_[s].finish(sums[s].x, sums[s].z, token_scales.x)
                      : pairs_[s].finish(sums[s].y, sums[s].w, token_scales.y);
      }
      if (with_gate)
        v[0] = {gated(v[0].x, v[kTile.strips - 1].x, gate_), gated(v[0].y, v[kTile.strips - 1].y, gate_)};
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) {
        if (s == 0 || !with_gate) take(s, quad * 8 + i, ChannelPair::word(v[s], type));
      }
    }
  }

  template <int kQuads, class Take>
  QOPS_DEVICE void for_each_word(const Quad (&sums)[kTile.strips][kQuads], Take take) const {
    auto all_quads = [&](auto with_gate) {
      constexpr bool kIsCramped = Config::kPanels == 2 && kQuads == 16;  // for registers
      constexpr int kAtOnce = std::min(kQuads, kIsCramped ? 4 : 8);
      float2 scales[kAtOnce];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
        for (int i = 0; i < kAtOnce && quad % kAtOnce == 0; ++i) scales[i] = token_scales(quad + i);
        Quad of_strips[kTile.strips];
#pragma unroll
        for (int s = 0; s < kTile.strips; ++s) of_strips[s] = sums[s][quad];
        for_each_word(quad, of_strips, scales[quad % kAtOnce], with_gate, take);
      }
    };
    is_gated() ? all_quads(std::true_type{}) : all_quads(std::false_type{});
  }

  // Gives a `take` that writes to y, and counts its tokens from `quad`.
  QOPS_DEVICE auto word_storer(int quad = 0) const {
    const unsigned pitch = g_.n * 2;
    char* const first =
        static_cast<char*>(g_.out.y) + uint64_t{pitch} * unsigned(row_ + quad * 8) + pairs_[0].channel() * 2;
    int tokens[kTile.strips];
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s)
      tokens[s] = pairs_[s].channel() < g_.n ? own_tokens_ - quad * 8 : 0;
    return [=](int s, int token, uint32_t word) {
      char* const place = first + uint64_t{pitch} * token + s * kTile.warps_n * kStripChannels * 2;
      ptx::store_if(token < tokens[s], place, word);
    };
  }

  QOPS_DEVICE void store_all(const auto& sums) const { for_each_word(sums, word_storer()); }

 private:
  const Gemm& g_;
  Gate gate_;
  int row_, own_tokens_;
  ChannelPair pairs_[kTile.strips];
};

}  // namespace qops
