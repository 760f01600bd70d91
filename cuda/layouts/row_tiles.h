// Tiles of [segments, samples, rows, columns] with few columns. A tile is a run of whole rows of
// one sample, so it moves through shared memory in aligned chunks however short the rows are. A
// worker, which is a block or a cluster, takes one sample after another with a tile for each block.
// Threads go down its columns or along its rows, whichever they must sum.
#pragma once

#include "device/divisor.h"
#include "runtime/array.h"
#include "runtime/device.h"

namespace jax_norms {

constexpr int kMaxRowTileBlock = 512, kRowTileBlocks = 2;  // The launch bounds.
constexpr int kRowTileBatch = 8;                           // Rows that a thread reads together.

struct RowTileNeeds {
  int element_bytes;
  int arrays;                   // Arrays fetched for each tile.
  int row_bytes, column_bytes;  // In the kernel's tables, for each row and each column.
};

struct RowTiles {
  int64_t segments;
  int samples, rows;
  int tile_rows;        // Whole batches for every thread. The last tile may have fewer.
  int ranks;            // So many threads share a column, and take its rows in turn.
  int lane_bits;        // Of the threads that add up a column's sums.
  uint32_t tile_bytes;  // The room for one array.
  // Offsets in shared memory, which starts with the arrays.
  uint32_t row_table, column_table, sum_slots;
  int threads, shared_bytes;
  Divisor columns;
  Divisor blocks;   // In a worker.
  Divisor workers;  // For each segment: at most one for each sample.

  // The slots for a column's sums. An odd number keeps neighbouring columns in different banks.
  __host__ __device__ int column_slots() const { return ranks | 1; }

  // For at most `blocks` in a worker, and about `own_rows` for a thread. It has no workers yet.
  RowTiles(ColumnsShape shape, RowTileNeeds needs, int blocks, int own_rows);

  LaunchShape launch_shape() const {
    return {segments * workers.value() * blocks.value(), threads, shared_bytes, blocks.value()};
  }
};

}  // namespace jax_norms
