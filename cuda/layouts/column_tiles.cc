#include "layouts/column_tiles.h"

#include <algorithm>

namespace jax_norms {

ColumnTiles::ColumnTiles(ColumnsShape shape, int word_columns, bool aligns)
    : segments(shape.segments),
      samples(shape.samples),
      rows(shape.rows),
      columns(shape.columns),
      workers(1) {
  const int words = ceil_div(columns, word_columns);
  const bool odd = columns % word_columns != 0;
  const int alignment = odd ? 1 : std::min(words & -words, kSectorWords);
  whole_sectors = aligns && alignment < kSectorWords && !odd;
  advance = kWarp - (odd ? 2 : whole_sectors ? kSectorWords - alignment : 0);
  copy_words = std::min(alignment, kChunkBytes / kWordBytes);
  row_words = Divisor(words);
  segment_words = samples * words;
  segment_tiles = ceil_div(segment_words, advance);
}

void ColumnTiles::assign_warps(int64_t all_warps, int64_t worker_blocks, ColumnTileNeeds needs) {
  blocks = Divisor(worker_blocks);
  warps = std::min<int64_t>(ceil_div(all_warps, worker_blocks), kMaxColumnTileBlock / kWarp);
  batches = ceil_div(ceil_div(rows, kColumnTileBatch), worker_blocks * warps);
  const int64_t sum_slots = warps + (worker_blocks > 1 ? 2 * worker_blocks : 0);
  shared_bytes = warps * batches * column_stage_bytes(needs.arrays, needs.row_fields) +
                 sum_slots * kWarp * 2 * needs.word_columns * sizeof(float);
}

}  // namespace jax_norms
