#include "common/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/error.h"
#include "common/team.h"
#include "common/tuning.h"

namespace jax_norms {
namespace {

int floor_power(int64_t value) { return std::bit_floor<uint64_t>(std::max<int64_t>(value, 1)); }
int64_t ceil_power(int64_t value) { return std::bit_ceil<uint64_t>(value); }

int64_t shared_bytes(const Tiling& tiling, TileNeeds needs, int64_t stages) {
  const int64_t ring =
      block_shape(tiling).threads * stages * needs.arrays * kTileBatch * kChunkBytes;
  return ring + (tiling.table_size + 2 * tiling.contributors() * tiling.pitch) *
                    (needs.chunk == 2 ? 8 : 4);
}

// With channels first, short rows need several to a block.
int64_t rows_to_fill(SlabsShape shape, TileNeeds needs, int threads, int items) {
  const int64_t lanes = ceil_power(ceil_div(shape.positions, needs.chunk * items));
  return std::max<int64_t>(threads / std::max<int64_t>(lanes, kMinTeam), 1);
}

}  // namespace

Tiling arrange_tiles(SlabsShape shape, TileNeeds needs, int channels, int threads) {
  Tiling tiling = {.shape = shape, .tile_channels = channels, .arrays = needs.arrays};
  if (shape.channels_last) {
    tiling.lanes = ceil_div(channels, needs.chunk);
    if (needs.shuffles_lanes) tiling.lanes = ceil_power(tiling.lanes);
    tiling.depth =
        std::clamp<int64_t>(threads / tiling.lanes, 1, ceil_div(shape.positions, kTileBatch));
    tiling.step = tiling.depth;
  } else {
    tiling.max_phase = needs.chunk - std::gcd<int64_t>(shape.positions, needs.chunk);
    const int64_t batches = ceil_div(shape.positions + tiling.max_phase, needs.chunk * kTileBatch);
    tiling.lanes = std::min<int64_t>(floor_power(threads / channels), ceil_power(batches));
    tiling.depth = channels;
    tiling.step = tiling.lanes * needs.chunk;
  }
  tiling.item_stride = tiling.step * (shape.channels_last ? shape.channels : 1);
  tiling.tiles = ceil_div(shape.channels, channels);
  tiling.by_lanes = Divisor(tiling.lanes);
  tiling.by_step = Divisor(tiling.step);
  tiling.by_tiles = Divisor(tiling.tiles);
  // An entry of padding for each chunk, and an odd length, spread the threads over the banks.
  const int entries = shape.channels_last ? tiling.lanes * needs.chunk : channels;
  tiling.pitch = (entries + entries / needs.chunk) | 1;
  tiling.table_size = kTableFields * tiling.pitch;
  return tiling;
}

int64_t divide_positions(Tiling& tiling, int64_t parts) {
  const int64_t positions =
      round_up(ceil_div(tiling.shape.positions, parts) + tiling.max_phase, tiling.step);
  tiling.part_positions = std::min<int64_t>(positions, 1 << 30) - tiling.max_phase;
  tiling.parts = ceil_div(tiling.shape.positions, tiling.part_positions);
  tiling.by_parts = Divisor(tiling.parts);
  return ceil_div(positions, tiling.step * kTileBatch);
}

BlockShape block_shape(const Tiling& tiling) {
  return {static_cast<int>(round_up(tiling.lanes * tiling.depth, kWarp)), tiling.shared_bytes,
          tiling.kept ? static_cast<int>(tiling.parts) : 1};
}

std::optional<Tiling> plan_kept_tiles(SlabsShape shape, TileNeeds needs, int64_t set_channels) {
  const Device device = current_device();
  // A block's fixed costs need about this many chunks to pay for them, if there are enough for all.
  constexpr int kBlockChunks = 1280;
  const int64_t chunks = shape.slabs * shape.positions * shape.channels / needs.chunk;
  const bool plentiful = chunks >= 8 * kBlockChunks * device.multiprocessors;
  int threads;
  int64_t channels;
  if (shape.channels_last) {
    // Tiles start on whole sectors, and are about a cache line wide, or wider if they are short.
    const int64_t unit = std::lcm<int64_t>(set_channels, needs.aligned ? 2 * needs.chunk : 1);
    const int64_t paying = plentiful ? kBlockChunks / shape.positions : 0;
    const int lanes = std::clamp<int64_t>(
        needs.shuffles_lanes ? floor_power(paying * 3 / 2) : paying / needs.arrays, 8, kWarp);
    const int least = std::max(tuned(needs.name, "lanes", lanes) * needs.chunk,
                               needs.shuffles_lanes ? kMinLaneChannels : 1);
    channels = round_up(needs.shuffles_lanes ? std::min(least, kWarp * needs.chunk) : least, unit);
    const bool small =
        lanes > 8 || (needs.shuffles_lanes && (needs.arrays > 1 || shape.positions > 1024));
    threads = tuned(needs.name, "threads", small ? 128 : 256);
  } else {
    threads = tuned(needs.name, "threads", plentiful || needs.arrays > 1 ? 128 : 256);
    channels =
        std::max<int64_t>(rows_to_fill(shape, needs, threads, 8) / set_channels, 1) * set_channels;
    // Lanes are a power of two, so take the count that comes nearest.
    threads = threads * 3 / 2;
  }
  threads = std::min(threads, kMaxTileBlock);
  channels = std::min(channels, shape.channels);
  if (channels > kMaxTileBlock) return std::nullopt;

  Tiling tiling = arrange_tiles(shape, needs, channels, threads);
  const int64_t batch_positions = tiling.step * kTileBatch;
  if (shape.channels_last && shape.positions < 4 * batch_positions) {
    // A few batches should be full ones.
    const int64_t few =
        std::max<int64_t>((shape.positions + batch_positions / 2) / batch_positions, 1);
    threads = std::min<int64_t>(ceil_div(shape.positions, few * kTileBatch) * tiling.lanes,
                                kMaxTileBlock);
    tiling = arrange_tiles(shape, needs, channels, threads);
  }
  tiling.kept = true;
  const int64_t all_batches =
      ceil_div(shape.positions + tiling.max_phase, tiling.step * kTileBatch);
  const int64_t filling = device.multiprocessors / (shape.slabs * tiling.tiles);
  const int64_t wanted =
      ceil_div(all_batches, tuned(needs.name, "batches", all_batches <= 3 ? 3 : 4 / needs.arrays));
  const int64_t batches = divide_positions(
      tiling, std::min<int64_t>({std::max(wanted, filling), all_batches, device.max_cluster}));
  const int64_t bytes = shared_bytes(tiling, needs, batches);
  // A block that has the multiprocessor to itself leaves the memory idle while it reduces.
  if (bytes > device.shared_bytes / tuned(needs.name, "min_blocks", 2)) return std::nullopt;
  tiling.stages = batches;
  tiling.shared_bytes = bytes;
  return tiling;
}

Tiling plan_streamed_tiles(SlabsShape shape, TileNeeds needs, Phases phases, int64_t most_parts) {
  const bool sums = phases.measures;
  const Device device = current_device();
  const char* name = sums ? "tile_sums" : "tile_apply";
  // Short blocks keep reads and writes close together, which a pass that only reads does not need.
  // With channels last, a block's table and sums grow with the row, so it needs more data to pay.
  const int64_t row_chunks = shape.channels_last ? ceil_div(shape.channels, needs.chunk) : kWarp;
  // Input that fits the L2 cache arrives quickly, so fewer and smaller blocks sum it sooner.
  const bool cached = shape.slabs * shape.positions * shape.channels / needs.chunk < 2 << 20;
  const int usual_threads = !phases.applies && shape.channels_last && !cached ? 512
                            : row_chunks <= 16 && !sums                       ? 128
                                                                              : 256;
  const int threads = std::min(tuned(name, "threads", usual_threads), kMaxTileBlock);
  const int items = tuned(name, "batches",
                          !phases.applies      ? 8
                          : row_chunks > kWarp ? 4
                                               : 2) *
                    kTileBatch;
  int64_t most = rows_to_fill(shape, needs, threads, items);
  if (shape.channels_last) most = (needs.shuffles_lanes ? kWarp : 2 * kWarp) * needs.chunk;
  // Equal tiles, each a whole number of sectors.
  const int64_t even = ceil_div(shape.channels, ceil_div(shape.channels, most));
  const int64_t channels = shape.channels_last ? round_up(even, 2 * needs.chunk) : even;
  Tiling tiling = arrange_tiles(shape, needs, std::min(channels, shape.channels), threads);
  // GPUs with less shared memory take smaller blocks.
  for (int fewer = threads / 2;
       fewer >= kWarp && shared_bytes(tiling, needs, 1) > device.shared_bytes; fewer /= 2) {
    tiling = arrange_tiles(shape, needs, tiling.tile_channels, fewer);
  }

  const int64_t filling = ceil_div(tuned(name, "filling",
                                         !sums || !cached      ? 4
                                         : shape.channels_last ? 1
                                                               : 2) *
                                       device.multiprocessors,
                                   shape.slabs * tiling.tiles);
  int64_t parts = std::max(ceil_div(shape.positions, int64_t{tiling.step} * items),
                           std::min(filling, ceil_div(shape.positions, tiling.step * kTileBatch)));
  if (sums) parts = std::min(parts, most_parts);
  tiling.stages = std::min<int64_t>(divide_positions(tiling, parts), tuned(name, "stages", 2));
  while (tiling.stages > 1 && shared_bytes(tiling, needs, tiling.stages) > device.shared_bytes) {
    --tiling.stages;
  }
  tiling.shared_bytes = shared_bytes(tiling, needs, tiling.stages);
  require(tiling.shared_bytes <= device.shared_bytes, "the launch plan does not fit this GPU");
  return tiling;
}

int64_t max_summing_parts(SlabsShape shape) {
  // Small inputs may have many parts, to fill the GPU. In large ones the partial sums must stay
  // a small share of the traffic.
  constexpr int64_t kFewSums = 1 << 19, kFillingBlocks = 768;
  const int64_t filling =
      std::min({ceil_div(shape.positions, 16), kFewSums / (shape.slabs * shape.channels),
                ceil_div(kFillingBlocks, shape.slabs)});
  const int64_t shortest = !shape.channels_last ? 8192 : shape.channels <= 128 ? 1024 : 512;
  return std::max(filling, ceil_div(shape.positions, shortest));
}

}  // namespace jax_norms
