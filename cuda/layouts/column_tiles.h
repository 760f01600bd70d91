// Tiles of [segments, samples, rows, columns] that have all rows of as many neighbouring columns as
// give each lane of a warp one 4-byte word. Words count across samples, so any number of columns
// fills the lanes. A worker, which is a block or a cluster, keeps one tile after another in shared
// memory, and each of its warps has the same rows throughout.
#pragma once

#include "device/divisor.h"
#include "runtime/array.h"
#include "runtime/device.h"

namespace jax_norms {

constexpr int kMaxColumnTileBlock = 384;
constexpr int kWordBytes = 4;
constexpr int kSectorWords = 8;
constexpr int kColumnTileBatch = 8;  // Rows that a warp fetches together.
constexpr int kColumnBatchBytes = kColumnTileBatch * kWarp * kWordBytes;

// A batch's room in shared memory, with its rows' entries.
constexpr int column_stage_bytes(int arrays, int row_fields) {
  return round_up(arrays * kColumnBatchBytes + row_fields * kColumnTileBatch * sizeof(float), 128);
}

struct ColumnTileNeeds {
  int word_columns;
  int arrays;      // Arrays fetched for each batch.
  int row_fields;  // Values for each row that a warp keeps in shared memory.
  int bounded_threads;
};

struct ColumnTiles {
  int64_t segments;
  int samples, rows, columns;
  uint32_t segment_words, segment_tiles;  // In one row.
  // Words from one tile to the next. Less than a warp makes them overlap.
  int advance;
  // Whether a tile writes the sectors that start in its words, rather than its words.
  bool whole_sectors;
  int copy_words;  // The most that the alignment of the rows lets one copy move.
  int batches;     // For each warp.
  int warps, shared_bytes;
  Divisor row_words;
  Divisor blocks;   // In a worker.
  Divisor workers;  // For each segment: at most one for each kWarp columns of a sample, rounded up.

  // Places the tiles, and no threads yet. With `aligns`, ragged rows get `whole_sectors` if they
  // can.
  ColumnTiles(ColumnsShape shape, int word_columns, bool aligns);

  // Shares a tile's rows among about so many warps, in so many blocks.
  void assign_warps(int64_t all_warps, int64_t worker_blocks, ColumnTileNeeds needs);

  LaunchShape launch_shape() const {
    return {segments * workers.value() * blocks.value(), warps * kWarp, shared_bytes,
            blocks.value()};
  }
};

}  // namespace jax_norms
