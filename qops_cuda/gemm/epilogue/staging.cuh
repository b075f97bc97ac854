// Hopper's way from registers to y: through shared memory and TMA. All SMs finish their tiles at about the
// same time, and L2 takes microseconds to absorb that; this way the next tile does not wait for it.
#pragma once

#include "gemm/epilogue/epilogue.cuh"
#include "ptx/ptx_hopper.cuh"

namespace qops {

// Each warpgroup has a buffer for each of its packed tiles: [token][64 channels], with the 128-byte swizzle.
// Its first thread owns the stores, and must see them read before the CTA exits.
template <class Config, class Sums>
QOPS_DEVICE void stage_and_store(const Sums& sums, char* buffers, const CUtensorMap& y,
                                 const Region<Config>& region, Seat<Config::kTile> seat,
                                 const Epilogue<Config>& epilogue) {
  constexpr Tile kTile = Config::kTile;
  constexpr int kBufferBytes = kTile.tokens * kRowBytes, kWarpgroups = kTile.warps_n / 4;
  const int warpgroup = seat.warp_n / 4;
  const bool leader = threadIdx.x % 128 == 0;
  char* const own = buffers + warpgroup * kBufferBytes;

  if (leader) ptx::wait_for_stores_to_read();
  ptx::sync_warpgroup(warpgroup);
  const int piece = WeightReader<Config>::twin(seat).warp_n % 4 * 2 + seat.lane / 16;
  char* const rows[2] = {own + swizzled(seat.first_token(), piece),
                         own + swizzled(seat.first_token() + 1, piece)};
  epilogue.for_each_word(sums, [&](int s, int token, uint32_t word) {
    char* const row = rows[token % 2] + s * kWarpgroups * kBufferBytes + token / 8 * 8 * kRowBytes;
    reinterpret_cast<uint32_t*>(row)[seat.lane / 4 % 4] = word;
  });
  ptx::publish_to_tma();
  ptx::sync_warpgroup(warpgroup);

  if (!leader) return;
#pragma unroll
  for (int s = 0; s < kTile.strips; ++s) {
    if (s > 0 && epilogue.is_gated()) break;
    auto store = [&](int token) {
      ptx::store_box(y, region.panel(s).channel + warpgroup * kTileChannels, region.token + token,
                     own + s * kWarpgroups * kBufferBytes + token * kRowBytes);
    };
    store(0);
    if constexpr (Config::kIsGrouped) {  // a box is a grain, and no two experts share one
#pragma unroll 1
      for (int token = kTile.grain(); token < region.tokens(); token += kTile.grain()) store(token);
    }
  }
  ptx::commit_stores();
}

}  // namespace qops
