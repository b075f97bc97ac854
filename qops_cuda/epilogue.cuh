// From finished sums to y. Both main loops and the second pass of split k end here.
#pragma once

#include "weights.cuh"

namespace qops {

// Finishes the sums of two neighbouring channels. Construct it early, to hide the latency of its loads.
template <class T>
class ChannelPair {
 public:
  ChannelPair() = default;

  QOPS_DEVICE ChannelPair(const Output& out, int n, int channel, float result_scale) : channel_(channel) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int c = min(channel + i, n - 1);
      scale_[i] = out.channel_scales ? out.channel_scales[c] * result_scale : result_scale;
      bias_[i] = !out.bias                     ? 0
                 : out.type == Element::kFloat ? static_cast<const float*>(out.bias)[c]
                                               : float(static_cast<const T*>(out.bias)[c]);
    }
  }

  // The usual case, where the two results leave in one aligned word. A warp's 8 words for a token fill a
  // 32-byte sector.
  QOPS_DEVICE static bool is_plain(const Output& out, int n) {
    return out.type != Element::kFloat && n % 2 == 0 && !out.token_scales;
  }

  template <bool kPlain>
  QOPS_DEVICE void store(const Output& out, int m, int n, int token, float first, float second) const {
    if (token >= m || channel_ >= n) return;
    const int64_t at = int64_t{token} * n + channel_;
    const float token_scale = !kPlain && out.token_scales ? out.token_scales[token] : 1;
    const float2 v = {fmaf(first * token_scale, scale_[0], bias_[0]),
                      fmaf(second * token_scale, scale_[1], bias_[1])};
    auto one_by_one = [&](auto* y, auto pair) {
      y[at] = pair.x;
      if (channel_ + 1 < n) y[at + 1] = pair.y;
    };
    if constexpr (kPlain) {
      const Pair<T> pair = round_pair<T>(v);
      *reinterpret_cast<uint32_t*>(static_cast<T*>(out.y) + at) = reinterpret_cast<const uint32_t&>(pair);
    } else if (out.type == Element::kFloat) {
      one_by_one(static_cast<float*>(out.y), v);
    } else {
      one_by_one(static_cast<T*>(out.y), round_pair<T>(v));
    }
  }

 private:
  int channel_;
  float scale_[2], bias_[2];
};

// A lane's share of one tile of y.
template <class T, Tile kTile>
class Epilogue {
 public:
  QOPS_DEVICE Epilogue(const Output& out, int m, int n, Corner corner, Seat<kTile> seat, float result_scale)
      : out_(out),
        m_(m),
        n_(n),
        token_(corner.token + seat.token(0)),
        quads_(min(kTile.quads(), ceil_div(m - corner.token, 8))) {
#pragma unroll
    for (int s = 0; s < kTile.strips; ++s)
      pairs_[s] = {out, n, corner.channel + seat.channel(s), result_scale};
  }

  // How many of the tile's quads hold any token.
  QOPS_DEVICE int quads() const { return quads_; }

  QOPS_DEVICE void store(int s, int quad, float4 sum) const {
    ChannelPair<T>::is_plain(out_, n_) ? store_as<true>(s, quad, sum) : store_as<false>(s, quad, sum);
  }

  QOPS_DEVICE void store(const Sums<kTile>& sums) const {
    ChannelPair<T>::is_plain(out_, n_) ? store_as<true>(sums) : store_as<false>(sums);
  }

 private:
  template <bool kPlain>
  QOPS_DEVICE void store_as(int s, int quad, float4 sum) const {
    pairs_[s].template store<kPlain>(out_, m_, n_, token_ + quad * 8, sum.x, sum.z);
    pairs_[s].template store<kPlain>(out_, m_, n_, token_ + quad * 8 + 1, sum.y, sum.w);
  }

  template <bool kPlain>
  QOPS_DEVICE void store_as(const Sums<kTile>& sums) const {
#pragma unroll
    for (int quad = 0; quad < kTile.quads(); ++quad) {
#pragma unroll
      for (int s = 0; s < kTile.strips; ++s) store_as<kPlain>(s, quad, sums[s][quad]);
    }
  }

  const Output& out_;
  int m_, n_, token_, quads_;
  ChannelPair<T> pairs_[kTile.strips];
};

}  // namespace qops
