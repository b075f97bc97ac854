// Which format serves a call: the first in the table that is exact for its tensors.
#pragma once

#include <iterator>
#include <optional>

#include "gemm/gemm.h"

namespace qops {

constexpr bool accepts(Tokens tokens, const Gemm& g) {
  switch (tokens) {
    case Tokens::k16Bits: return size_of(g.activation) == 2;
    case Tokens::kBFloat16: return g.activation == Element::kBFloat16;
    case Tokens::kInt8: return g.activation == Element::kInt8;
    case Tokens::kE4m3: return g.activation == Element::kE4m3;
  }
  return false;
}

constexpr bool accepts(Scales scales, const Gemm& g, Loop loop) {
  switch (scales) {
    case Scales::kLikeX: return g.scales.type == g.activation;
    case Scales::kHalf: return g.scales.type == Element::kHalf;
    case Scales::kBytes: return g.scales.type == Element::kByte;
    case Scales::kAny: return true;
    case Scales::kChannel: return g.groups == 1;
    case Scales::kOnSums: return loop == Loop::kWgmma;
  }
  return false;
}

constexpr bool accepts(Zeros zeros, const Gemm& g) {
  switch (zeros) {
    case Zeros::kNone: return g.zeros.type == Element::kNone;
    case Zeros::kPoints: return size_of(g.zeros.type) <= 1;
    case Zeros::kOffsets: return g.zeros.type == g.activation || g.zeros.type == Element::kFloat;
    case Zeros::kAny: return true;
  }
  return false;
}

constexpr std::optional<Format> choose_format(const WeightType& type, Layout layout, const Gemm& g,
                                              Loop loop) {
  for (int i = 0; i < std::ssize(kFormats); ++i) {
    const FormatInfo& f = kFormats[i].info;
    if (kFormats[i].weight_type == type.name && f.layout == layout && accepts(f.tokens, g) &&
        1 << g.group_shift >= f.group_inputs && accepts(f.scales, g, loop) && accepts(f.zeros, g) &&
        (g.x_groups == 1 || f.scales_x_groups()))
      return Format(i);
  }
  return {};
}

}  // namespace qops
