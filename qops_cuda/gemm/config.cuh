// One compiled kernel: its activation type, format and tile, and all that follows from them.
#pragma once

#include <tuple>

#include "formats/decode_a8.cuh"
#include "gemm/scheduler.cuh"

namespace qops {

// In the order of Format.
template <class T>
using Decoders = std::tuple<ScaleDecoder<T, Nibbles<T>>,           // kInt4
                            ScaleDecoder<T, Nibbles<T>>,           // kInt4Fine
                            MixedDecoder,                          // kInt4Mixed
                            OffsetDecoder<T>,                      // kInt4Offset
                            WideDecoder<T, Integers<T, 4>, true>,  // kInt4Wide
                            ScaleDecoder<T, Integers<T, 8>>,       // kInt8
                            WideDecoder<T, Integers<T, 8>, true>,  // kInt8Wide
                            ScaleDecoder<T, E4m3s<T>>,             // kFp8
                            WideDecoder<T, E4m3s<T>, false>,       // kFp8Wide
                            Nvfp4Decoder<T>,                       // kNvfp4
                            Mxfp4Decoder<T>,                       // kMxfp4
                            QqqDecoder,                            // kQqq
                            HighNibbles,                           // kChannelA8
                            SumScaler<HighNibbles>,                // kGroupA8
                            SumScaler<E4m3Nibbles>>;               // kGroupFp8

template <Loop kLoop, Format kFormat_, Element kActivation_, int kIndex>
struct Config {
  static constexpr Format kFormat = kFormat_;
  static constexpr Element kActivation = kActivation_;
  static constexpr FormatInfo kInfo = info(kFormat);
  static constexpr Tile kTile = tile_for(kLoop, kFormat, kIndex);
  static constexpr StageLayout kStage = stage_layout(kTile, kFormat);
  static constexpr int kRowInputs = kRowBytes / kInfo.x_bytes;

  static constexpr bool kHasParts = kLoop == Loop::kWgmma;
  static constexpr int kPanels = kHasParts ? kTile.panels() : 1, kPanelChannels = kTile.channels() / kPanels;
  static constexpr int kPanelEntries = ceil_div(kTile.inputs(), kInfo.group_inputs) * kPanelChannels;

  using Decoder =
      std::tuple_element_t<int(kFormat),
                           Decoders<std::conditional_t<kActivation == Element::kHalf, half, bfloat16>>>;
  using Scheduler = Dense<Config>;

  // x and y are a lane's two tokens in its first channel; z and w, in its second.
  using MmaQuad = std::conditional_t<kActivation == Element::kInt8, int4, float4>;
  using Quad = std::conditional_t<kInfo.scales_sums, float4, MmaQuad>;
  using Sums = Quad[kTile.strips][kTile.quads()];
};

// Calls `f` with the Config that was compiled for a call's activation type and tile.
template <Loop kLoop, Format kFormat, class F>
void with_config(Element activation, int tile, F f) {
  auto for_type = [&]<Element kActivation, int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (
        [&] {
          if constexpr (is_compiled(kLoop, kFormat, kIndex)) {
            if (tile == kIndex) f(Config<kLoop, kFormat, kActivation, kIndex>{});
          }
        }(),
        ...);
  };
  constexpr auto kIndices = std::make_integer_sequence<int, tiles_of(kLoop).size()>{};
  if constexpr (info(kFormat).x_bytes == 1) {
    for_type.template operator()<kFormat == Format::kGroupFp8 ? Element::kE4m3 : Element::kInt8>(kIndices);
  } else if constexpr (kFormat == Format::kInt4Mixed) {
    for_type.template operator()<Element::kBFloat16>(kIndices);
  } else if (activation == Element::kHalf) {
    for_type.template operator()<Element::kHalf>(kIndices);
  } else {
    for_type.template operator()<Element::kBFloat16>(kIndices);
  }
}

}  // namespace qops
