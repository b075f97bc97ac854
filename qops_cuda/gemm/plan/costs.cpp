#include "gemm/plan/costs.h"

#include <cmath>
#include <functional>
#include <numeric>

namespace qops {
namespace {

// In cycles of one SM, fitted to a sweep like that of qops/bench/tiles.py over random shapes on Hopper. A
// fragment is 16 channels by 16 inputs on each of the SM's four schedulers.
struct Costs {
  double decode;    // an instruction of the decoder
  double step;      // a fragment's share of the loop around a step of 128 inputs
  double tensor;    // a fragment's product with two 16-bit tokens
  double start;     // the tokens that starting a wgmma is worth
  double l2, busy;  // 64 bytes from L2, and what that adds when all SMs ask
  double dram;      // 13 bytes from DRAM
  double stall;     // the relative slowdown, times the warps that are there to hide it
  double tile;      // filling and draining the pipeline
  double split;     // meeting the other CTAs
  double peers;     // and what each two of them add
  double reduce;    // a result on its way through the inbox: with a split, and without
  double local;
  double store;  // a result of a tile that is not the CTA's last

  // The rest concerns only the Hopper loop.
  double turn;            // going on to the next tile
  double power;           // the tensor cores' slowdown when all of them work, since the clock drops
  double halved;          // what `start` grows by in the tallest tiles, whose batches are half as long
  double mail;            // what a split by mail adds
  double deep;            // a result that two warpgroups share
  double relay, relayed;  // a journey of stream-K's sums, and each result on it
  double apart;           // the slowdown of streamed steps, whose CTAs want the same weights at other times
  double crowd;           // the share of its time that an SM loses to a second CTA which it need not have had
  double ingest;          // 64 bytes into shared memory, from L2 or by multicast
  double late;            // the start of a CTA for which the previous kernel has left no room
  double hold;            // the share of a wgmma's time for which it holds up decoding
};

constexpr Costs kWgmmaCosts = {2.01, 0.105, 0.552, 18.4,   0.477,  0.944, 0.5,   0,    2920,
                               10,   17.1,  0.215, 0.124,  0.0415, 507,   0.597, 13.2, 1120,
                               0.3,  477,   0.061, 0.0117, 0.408,  0.184, 702,   0.266};
constexpr Costs kMmaCosts = {2.0, 3.9, 1.2, 0, 0.73, 0, 0.87, 1.9, 2200, 3100, 0, 0.69, 0, 0.21};

// Of things that overlap, but not perfectly.
double soft_max(double a, double b, double c = 0) { return std::cbrt(a * a * a + b * b * b + c * c * c); }

// What the tiles hold.
struct Fill {
  double token_tiles, weights;
  double moved, multiplied;  // tokens of each
};

// For experts, that of random routing in which their shares differ by a tenth.
Fill fill_of(const Workload& work, const Plan& plan, Tile tile) {
  if (!work.experts) return {1.0 * plan.token_tiles, 1, 1.0 * plan.tokens, 1.0 * tile.tokens};
  const double active = std::ceil(work.experts * (1 - std::pow(1 - 1.0 / work.experts, work.m)));
  const double mean = work.m / active, deviation = std::sqrt(std::max(mean - 1, 0.0) + mean * mean / 100);
  double tiles = 0, grains = 0;
  for (const double sigmas :
       {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53}) {  // an eighth of them each
    const double tokens = std::max(std::round(mean + sigmas * deviation), 1.0);
    tiles += std::ceil(tokens / tile.tokens) * active / 8;
    grains += std::ceil(tokens / tile.grain()) * active / 8;
  }
  const double multiplied = work.loop == Loop::kMma ? tile.tokens : grains * tile.grain() / tiles;
  return {std::min<double>(tiles, plan.token_tiles), active, work.m / tiles, multiplied};
}

// What the busiest SM does: so many tiles' worth of work, in `rounds` of CTAs that run `together`.
struct Load {
  double tiles, together, rounds;
  bool is_late;
};

Load load_of(const Workload& work, const Plan& plan, Tile tile, double tiles) {
  const double room = resident(work.gpu, tile, plan.shared_bytes - kWgmmaBarrierBytes);
  if (plan.share) {
    const double together = ceil_div(plan.clusters, work.gpu.sms());
    const double each = plan.whole_tiles / plan.clusters + 1.0 * plan.share * tile.inputs() / plan.cuts[1];
    return {each * together, together, std::ceil(each), together == room};
  }
  const double at_once = work.loop == Loop::kWgmma ? seats(work, plan) : 1.0 * work.gpu.sms() / plan.split;
  // At two CTAs to an SM, a cluster needs only half the SMs, and fits in the corners that it left empty.
  const int cluster = work.loop == Loop::kWgmma ? plan.cluster_split() : 1;
  const bool doubles_up = room > 1 && cluster % 2 == 0 && tiles <= work.gpu.clusters[cluster / 2];
  const double load = std::min(std::ceil(tiles / at_once), doubles_up ? 2 : std::ceil(tiles));
  const double together = std::min(load, room);
  // Where there is room, clusters of 3, 5, 6 or 7 double up on some SMs long before the rest are taken. So do
  // the last tiles of persistent CTAs.
  const bool odd_cluster =
      !std::has_single_bit(unsigned(cluster)) && load == 1 && tiles * cluster > 0.58 * work.gpu.sms();
  const bool odd_load = work.loop == Loop::kWgmma && !work.experts && !plan.reduces && load == 3;
  const bool crowds = room > 1 && (odd_cluster || odd_load);
  return {load + crowds * kWgmmaCosts.crowd, together, std::ceil(load / together), together == room};
}

// Set by hand. A near tie goes to the plan without scratch. Experts lose by short steps, and by a split that
// lasts for several waves.
double handicap(const Workload& work, const Plan& plan, Tile tile, Load load) {
  if (plan.mail) return tile.is_tall() ? 1.02 : 1.05;
  if (!work.experts || work.loop == Loop::kMma) return 1;
  return tile.tokens > 128 ? 1.07 : plan.split > 1 && load.tiles > 2 ? 1.15 : 1;
}

}  // namespace

int64_t channels(const Workload& work) {
  return std::inner_product(work.n, work.n + kMaxParts, work.done, int64_t{0}, std::plus{}, std::minus{});
}

int resident(const Gpu& gpu, Tile tile, int bytes) {
  constexpr int kOverhead = 1024 + kWgmmaBarrierBytes;  // the driver's, and ours
  return std::min(gpu.sm_shared_bytes / (bytes + kOverhead), tile.resident);
}

int seats(const Workload& work, const Plan& plan) {
  if (plan.cluster_split() > 1) return work.gpu.clusters[plan.split];
  return work.gpu.clusters[plan.pair] / plan.split * plan.pair;
}

double likely_tiles(const Workload& work, const Plan& plan) {
  return fill_of(work, plan, tile_for(work.loop, work.format, plan.tile)).token_tiles * plan.channel_tiles;
}

double cycles(const Workload& work, const Plan& plan) {
  const Costs& c = work.loop == Loop::kWgmma ? kWgmmaCosts : kMmaCosts;
  const Tile tile = tile_for(work.loop, work.format, plan.tile);
  // See `multiply` in stage_loop.cuh.
  const bool is_general =
      work.format == Format::kInt4Symmetric && work.loop == Loop::kWgmma && work.experts && tile.is_tall();
  const FormatInfo f = info(is_general ? Format::kInt4 : work.format);
  const Fill fill = fill_of(work, plan, tile);
  const double tiles = fill.token_tiles * plan.channel_tiles;
  const Load load = load_of(work, plan, tile, tiles);
  const double busy = tiles * plan.split / work.gpu.sms() / load.tiles;

  const double fragments = tile.channels() * tile.inputs() / 1024.0;
  const double instructions = f.decode_instructions + (f.scales_sums ? tile.tokens / 8 : 0);
  const double issue = fragments * (c.decode * instructions + c.step * 128 / tile.step);
  const double tokens =
      fill.multiplied * (1 + c.power * busy) + (tile.batch ? c.start : 0) + (tile.tokens > 128) * c.halved;
  const double tensor = fragments * c.tensor * tokens * f.x_bytes / 4;
  const double weights = tile.inputs() * tile.channels() * f.bits / 8,
               x = tile.inputs() * fill.moved * f.x_bytes;
  const double l2 = ((c.l2 + c.busy * busy) * (weights + x / plan.pair) + c.ingest * (weights + x)) / 64;
  const double stage =
      soft_max(issue + c.hold * tensor, tensor, l2) * (1 + c.stall / (tile.warps() * load.together));
  const int steps = ceil_div(ceil_div(work.k, tile.inputs()), plan.split);
  const double dram = c.dram * fill.weights * channels(work) * work.k * f.bits / 8 / work.gpu.sms() / 13;

  const double results = fill.moved * tile.channels();
  const double end = c.tile + ((plan.split > 1 ? c.reduce : c.local) + c.deep * (tile.warps_k - 1)) * results;
  const double turns = (load.rounds - 1) * c.turn + std::max(load.tiles - 1, 0.0) * c.store * results;
  double meeting = plan.split > 1 ? c.split + c.peers * plan.split * plan.split + plan.mail * c.mail : 0;
  if (plan.share) {
    const int journeys = 1 + ceil_div(steps - std::gcd(steps, plan.share), plan.share);
    meeting += journeys * (c.relay + c.relayed * results * load.together);
    meeting += c.apart * plan.share * load.together * stage * (1 - 1.0 / plan.token_tiles);
  }
  const double ends = (plan.reduces ? load.rounds * end : end + turns) + load.is_late * c.late;
  return (soft_max(load.tiles * steps * stage, dram) + ends + meeting) * handicap(work, plan, tile, load);
}

}  // namespace qops
