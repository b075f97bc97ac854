// The tiles that each main loop is compiled for.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "gemm/plan/tiles.h"

namespace qops {

// clang-format off
// In the order of their tokens.
//   tokens, strips, warps_n, warps_k, step, batch, resident
inline constexpr std::array kWgmmaTiles = std::to_array<Tile>({
    {  8, 1,  4, 2, 256,  0, 2},
    {  8, 2,  8, 1, 128,  0, 2},
    { 16, 1,  4, 2, 128, 64, 2},
    { 16, 1,  8, 1, 128, 64, 2},
    { 16, 2,  8, 1, 128, 64, 1},
    { 24, 1,  4, 2, 128, 64, 2},
    { 24, 1,  8, 1, 128, 64, 2},
    { 24, 2,  8, 1, 128, 64, 1},
    { 32, 1,  4, 2, 128, 64, 2},
    { 32, 1,  8, 1, 128, 64, 2},
    { 32, 1, 12, 1, 128, 64, 1},
    { 32, 2,  8, 1, 128, 64, 1},
    { 48, 1,  4, 2, 128, 64, 2},
    { 48, 1,  8, 1, 128, 64, 2},
    { 48, 1, 12, 1, 128, 64, 1},
    { 48, 2,  8, 1, 128, 64, 1},
    { 64, 1,  4, 2, 128, 64, 1},
    { 64, 1,  8, 1, 128, 64, 2},
    { 64, 1, 12, 1, 128, 64, 1},
    { 64, 2,  8, 1, 128, 64, 1},
    { 80, 1,  4, 1, 128, 64, 1},
    { 80, 1,  8, 1, 128, 64, 1},
    { 80, 1, 12, 1, 128, 64, 1},
    { 80, 2,  8, 1, 128, 64, 1},
    { 96, 1,  4, 1, 128, 64, 1},
    { 96, 1,  8, 1, 128, 64, 1},
    { 96, 1, 12, 1, 128, 64, 1},
    { 96, 2,  8, 1, 128, 64, 1},
    {112, 1,  4, 1, 128, 64, 1},
    {112, 1,  8, 1, 128, 64, 1},
    {112, 1, 12, 1, 128, 64, 1},
    {112, 2,  8, 1, 128, 64, 1},
    {128, 1,  4, 1, 128, 64, 1},
    {128, 1,  8, 1, 128, 64, 1},
    {128, 1, 12, 1, 128, 64, 1},
    {128, 2,  8, 1, 128, 64, 1},
    {144, 1,  8, 1,  64, 32, 1},
    {144, 1, 12, 1,  64, 32, 1},
    {144, 2,  8, 1,  64, 32, 1},
    {160, 1,  8, 1,  64, 32, 1},
    {160, 1, 12, 1,  64, 32, 1},
    {160, 2,  8, 1,  64, 32, 1},
    {176, 1,  8, 1,  64, 32, 1},
    {176, 1, 12, 1,  64, 32, 1},
    {192, 1,  8, 1,  64, 32, 1},
    {192, 1, 12, 1,  64, 32, 1},
    {208, 1,  8, 1,  64, 32, 1},
    {224, 1,  8, 1,  64, 32, 1},
    {256, 1,  8, 1,  64, 32, 1},
});
inline constexpr std::array kMmaTiles = std::to_array<Tile>({
    {  8, 2,  1, 8,  64,  0, 2},
    { 16, 2,  4, 2, 128,  0, 2},
    { 32, 2,  4, 1, 128,  0, 3},
    { 64, 2,  2, 2,  64,  0, 2},
    { 64, 2,  4, 1, 128,  0, 2},
    {128, 2,  4, 1, 128,  0, 2},
});
// clang-format on

constexpr std::span<const Tile> tiles_of(Loop loop) {
  return loop == Loop::kWgmma ? std::span<const Tile>(kWgmmaTiles) : std::span<const Tile>(kMmaTiles);
}

// The lists are written for 4-bit weights and 16-bit activations. Other formats take a longer or shorter
// step, to keep the stages a good size, and the hungrier decoders get more registers.
constexpr Tile tile_for(Loop loop, Format format, int index) {
  const FormatInfo f = info(format);
  Tile tile = tiles_of(loop)[index];
  tile.step *= 2 / f.x_bytes;
  tile.batch = f.scales_sums && tile.batch > 0 ? f.group_inputs : tile.batch * 2 / f.x_bytes;
  const int largest = loop == Loop::kWgmma ? kWgmmaSharedBytes / 4 : kMmaSharedBytes / 2;
  if (stage_layout(tile, format).bytes > largest && tile.step * f.x_bytes > kRowBytes &&
      (loop == Loop::kMma || tile.step > 128)) {
    tile.step /= 2;
    if (!f.scales_sums) tile.batch = std::min(tile.batch, tile.step / 2);
  }
  // Beside 128 sums and two strips of 8-bit codes, there are registers for only half the fragments.
  if (f.bits == 8 && f.x_bytes == 1 && tile.strips == 2 && tile.tokens == 128) tile.batch /= 2;
  if (f.is_wide() || (f.scales_sums && tile.sums() > (f.scales_x_groups() ? 8 : 16)) ||
      (loop == Loop::kWgmma && f.bits == 8 && tile.tokens >= 64))
    tile.resident = 1;
  return tile;
}

// Whether a tile of the Hopper loop has stream-K. That takes the spare warp, and a register that 8-bit x does
// not leave in the largest tile of which two share an SM.
constexpr bool may_stream(Tile tile, FormatInfo f) {
  return tile.warps_k == 1 && !f.scales_x_groups() &&
         !(f.x_bytes == 1 && tile.resident > 1 && tile.tokens == 64);
}

// Marlin's layout needs whole tiles of 64 channels in each warpgroup. Of those, it gets the few that the cost
// model misses most, and for the commonest format a few more.
constexpr bool is_compiled_for_marlin(Loop loop, Format format, Tile tile) {
  const FormatInfo f = info(format);
  const bool is_common = format == Format::kMarlinInt4;
  if (loop == Loop::kMma) return tile.warps_n == 4 && (tile.tokens != 32 || is_common);
  if (tile.strips > 1) return false;
  if (tile.tokens == 8) return f.bits == 4 && f.x_bytes == 2;
  if (tile.tokens == 256) return is_common || f.x_bytes == 1;
  return is_common || tile.tokens > 32 || (tile.tokens == 32 && tile.warps_n < 12);
}

// Experts get few tiles, since each also serves fewer tokens. All have room for a gate.
constexpr bool is_compiled_for_experts(Loop loop, FormatInfo f, Tile tile) {
  if (f.is_marlin() || f.x_bytes == 1 || tile.strips == 1) return false;
  if (tile.tokens == 8 || tile.tokens == 32) return true;
  if (loop == Loop::kMma || f.bits == 8 || f.is_wide()) return tile.tokens == 64 && tile.warps_k == 1;
  return tile.tokens == 96 || tile.tokens == 128 || tile.tokens == 160;
}

constexpr bool is_commonest(Format format) {
  return format == Format::kInt4 || format == Format::kInt4Symmetric;
}

// Each kernel takes a second to compile. So only the commonest formats get every step of tokens on Hopper,
// most others get one between two powers of two, and the rare ones none.
constexpr bool has_step(Format format, Tile tile) {
  const FormatInfo f = info(format);
  if (is_commonest(format)) return true;
  if (tile.channels() == kTileChannels && tile.tokens > 32) return false;
  if (std::has_single_bit(unsigned(tile.tokens))) return true;
  const bool is_rare = f.is_wide() || (f.is_marlin() && format != Format::kMarlinInt4);
  return !is_rare && (tile.tokens == 48 || tile.tokens == 96 || tile.tokens == 192);
}

constexpr bool is_compiled(Loop loop, Format format, int index, bool grouped = false) {
  const FormatInfo f = info(format);
  const Tile tile = tile_for(loop, format, index);
  if (grouped) return is_compiled_for_experts(loop, f, tile);
  if (loop == Loop::kWgmma && !has_step(format, tile)) return false;
  if (f.is_marlin()) return is_compiled_for_marlin(loop, format, tile);
  if (f.scales_sums) {  // these hold two sets of sums, and take their tokens in two halves
    return loop == Loop::kWgmma && tile.batch > 0 && tile.strips == 1 &&
           tile.tokens * tile.channels() <= 128 * 128;
  }
  // Hopper emulates an mma.sync of E4M3 in fp16, which is slow, and takes registers that a large tile lacks.
  if (f.tokens == Tokens::kE4m3) return loop == Loop::kWgmma ? tile.batch > 0 : tile.tokens < 128;
  if (f.is_wide()) return tile.sums() <= 64 && tile.warps_n <= 8;
  return tile.tokens < 256 || f.x_bytes == 1 || is_commonest(format);
}

}  // namespace qops
