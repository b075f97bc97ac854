// One compiled kernel: its activation type, format and tile, and all that follows from them.
#pragma once

#include <type_traits>
#include <utility>

#include "formats/decode_marlin.cuh"
#include "gemm/scheduler.cuh"

namespace qops {

template <class Quad>
QOPS_DEVICE Quad plus(Quad a, Quad b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

template <Format, class T>
struct DecoderOf;

#define FORMAT(name, type, layout, x, group, scales, zeros, cost, ...) \
  template <class T>                                                   \
  struct DecoderOf<Format::k##name, T> {                               \
    using Type = __VA_ARGS__;                                          \
  };
#include "../../qops/weight_types.def"

// Most decoders are their own general one.
template <class Decoder>
auto general_of(int) -> typename Decoder::General;
template <class Decoder>
auto general_of(...) -> Decoder;
template <class Decoder>
using GeneralOf = decltype(general_of<Decoder>(0));

template <Loop kLoop, Format kFormat_, Element kActivation_, int kIndex, bool kIsGrouped_>
struct Config {
  static constexpr Format kFormat = kFormat_;
  static constexpr Element kActivation = kActivation_;
  static constexpr bool kIsGrouped = kIsGrouped_;
  static constexpr FormatInfo kInfo = info(kFormat);
  static constexpr Tile kTile = tile_for(kLoop, kFormat, kIndex);
  static constexpr StageLayout kStage = stage_layout(kTile, kFormat);
  static constexpr int kRowInputs = kRowBytes / kInfo.x_bytes;

  static constexpr bool kHasParts = kLoop == Loop::kWgmma;
  static constexpr bool kMayStream = kLoop == Loop::kWgmma && !kIsGrouped && may_stream(kTile, kInfo);
  static constexpr int kPanels = kHasParts ? kTile.panels() : 1, kPanelChannels = kTile.channels() / kPanels;
  static constexpr bool kMayGate = kPanels == 2 && !kInfo.is_marlin();
  static constexpr int kPanelEntries = ceil_div(kTile.inputs(), kInfo.group_inputs) * kPanelChannels;

  using Decoder =
      typename DecoderOf<kFormat, std::conditional_t<kActivation == Element::kHalf, half, bfloat16>>::Type;
  static constexpr bool kMayDecline = !std::is_same_v<Decoder, GeneralOf<Decoder>>;
  using Scheduler = std::conditional_t<kIsGrouped, Grouped<Config>, Dense<Config>>;
  using Gate = std::conditional_t<kIsGrouped, ExpertGate, qops::Gate>;

  // x and y are a lane's two tokens in its first channel; z and w, in its second.
  using MmaQuad = std::conditional_t<kActivation == Element::kInt8, int4, float4>;
  using Quad = std::conditional_t<kInfo.scales_sums, float4, MmaQuad>;
  template <int kQuads>
  using SumsOf = Quad[kTile.strips][kQuads];
  using Sums = SumsOf<kTile.quads()>;
};

// For the stages that a kernel's own decoder declines.
template <class Config>
struct General : Config {
  using Decoder = GeneralOf<typename Config::Decoder>;
  static constexpr bool kMayDecline = false;
};

// Calls `f` with the Config that was compiled for a call's activation type, tile and scheduler.
template <Loop kLoop, Format kFormat, class F>
void with_config(Element activation, int tile, bool grouped, F f) {
  auto for_type = [&]<Element kActivation, int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (
        [&] {
          if constexpr (is_compiled(kLoop, kFormat, kIndex)) {
            if (tile == kIndex && !grouped) f(Config<kLoop, kFormat, kActivation, kIndex, false>{});
          }
          if constexpr (is_compiled(kLoop, kFormat, kIndex, true)) {
            if (tile == kIndex && grouped) f(Config<kLoop, kFormat, kActivation, kIndex, true>{});
          }
        }(),
        ...);
  };
  constexpr auto kIndices = std::make_integer_sequence<int, tiles_of(kLoop).size()>{};
  constexpr Tokens kTokens = info(kFormat).tokens;
  if constexpr (info(kFormat).x_bytes == 1) {
    for_type.template operator()<kTokens == Tokens::kE4m3 ? Element::kE4m3 : Element::kInt8>(kIndices);
  } else if constexpr (kTokens == Tokens::kBFloat16) {
    for_type.template operator()<Element::kBFloat16>(kIndices);
  } else if (activation == Element::kHalf) {
    for_type.template operator()<Element::kHalf>(kIndices);
  } else {
    for_type.template operator()<Element::kBFloat16>(kIndices);
  }
}

}  // namespace qops
