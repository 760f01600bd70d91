// A cooperative launch whose blocks form workers, larger than any cluster. Each takes one matrix
// after another, and keeps as much of it on the chip as fits. All blocks are resident together, so
// they can wait for each other. With channels first, a matrix is one group.
#pragma once

#include "layouts/channel_tiles.h"

namespace jax_norms {

constexpr int kMaxCooperativeBlock = 320, kCooperativeBlocks = 2;  // The launch bounds.

// Three values that blocks pass through global memory. They and the round travel in one access,
// so a reader needs no flag and a writer no fence.
struct alignas(kChunkBytes) Message {
  float values[3];
  uint32_t round;
};

struct CooperativeNeeds {
  TileNeeds tile;
  int channel_fields;  // Rows of the block's table.
  int group_tables;    // Tables in shared memory with a Message for each group.
};

struct CooperativeTiles {
  Tiling tiling;  // One tile of all channels, and a part for each block of a worker.
  int workers;
  int groups;
  int merged_groups;  // By one block.
  int group_tables;   // Where they start in the block's table.
  // Nanoseconds between the starts of two workers. Those that start together stay in step, and then
  // all leave the memory idle together while they exchange.
  uint32_t stagger;
  int ahead;  // Batches of the next matrix that come into the L2 cache during the exchange.
  Divisor group_channels;
  Message* slots;  // For each worker, [groups, parts] from its blocks and then [groups] merged.

  int64_t slot_count() const { return int64_t{workers} * groups * (tiling.parts + 1); }

  LaunchShape launch_shape() const {
    return {workers * tiling.parts, tiling.threads(), tiling.shared_bytes, 1, true};
  }
};

}  // namespace jax_norms
