#include "layouts/channel_tiles.h"

#include <algorithm>
#include <numeric>

namespace jax_norms {

Tiling::Tiling(MatricesShape shape, TileNeeds needs, int channels, int threads)
    : shape(shape), tile_channels(channels), arrays(needs.arrays) {
  if (shape.channels_last) {
    lanes = ceil_div(channels, needs.chunk);
    if (needs.shuffles_lanes) lanes = ceil_power(lanes);
    depth = std::clamp<int64_t>(threads / lanes, 1, ceil_div(shape.positions, kTileBatch));
    step = depth;
  } else {
    max_phase = needs.chunk - std::gcd<int64_t>(shape.positions, needs.chunk);
    const int64_t batches = ceil_div(shape.positions + max_phase, needs.chunk * kTileBatch);
    lanes = std::min(floor_power(threads / channels), ceil_power(batches));
    depth = channels;
    step = lanes * needs.chunk;
  }
  item_stride = step * (shape.channels_last ? shape.channels : 1);
  tiles = ceil_div(shape.channels, channels);
  by_lanes = Divisor(lanes);
  by_step = Divisor(step);
  by_tiles = Divisor(tiles);
  // An entry of padding for each chunk, and an odd length, spread the threads over the banks.
  const int entries = shape.channels_last ? lanes * needs.chunk : channels;
  pitch = (entries + entries / needs.chunk) | 1;
  table_size = kTableFields * pitch;
}

int64_t Tiling::divide_positions(int64_t most_parts) {
  const int64_t positions = round_up(ceil_div(shape.positions, most_parts) + max_phase, step);
  part_positions = std::min<int64_t>(positions, 1 << 30) - max_phase;
  parts = ceil_div(shape.positions, part_positions);
  by_parts = Divisor(parts);
  return ceil_div(positions, step * kTileBatch);
}

int64_t Tiling::shared_bytes_with(int64_t stages, TileNeeds needs) const {
  return threads() * stages * arrays * kTileBatch * kChunkBytes +
         (table_size + 2 * contributors() * pitch) * (needs.chunk == 2 ? 8 : 4);
}

int64_t max_summing_parts(MatricesShape shape) {
  // Small inputs may have many parts, to fill the GPU. In large ones the partial sums must stay
  // a small share of the traffic.
  constexpr int64_t kFewSums = 1 << 19, kFillingBlocks = 768;
  const int64_t filling =
      std::min({ceil_div(shape.positions, 16), kFewSums / (shape.matrices * shape.channels),
                ceil_div(kFillingBlocks, shape.matrices)});
  const int64_t shortest = !shape.channels_last ? 8192 : shape.channels <= 128 ? 1024 : 512;
  return std::max(filling, ceil_div(shape.positions, shortest));
}

}  // namespace jax_norms
