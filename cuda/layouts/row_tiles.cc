#include "layouts/row_tiles.h"

#include <algorithm>

namespace jax_norms {

RowTiles::RowTiles(ColumnsShape shape, RowTileNeeds needs, int most_blocks, int wanted_rows)
    : segments(shape.segments),
      samples(shape.samples),
      rows(shape.rows),
      columns(shape.columns),
      workers(1) {
  const int64_t block_rows = ceil_div(rows, most_blocks);
  const int64_t wanted_ranks =
      std::min(ceil_div(block_rows, wanted_rows), kMaxRowTileBlock / shape.columns);
  const int64_t own_rows = round_up(ceil_div(block_rows, wanted_ranks), kRowTileBatch);
  ranks = ceil_div(block_rows, own_rows);
  tile_rows = ranks * own_rows;
  blocks = Divisor(ceil_div(rows, tile_rows));
  threads = round_up(ranks * shape.columns, kWarp);
  lane_bits =
      std::bit_width<unsigned>(std::min({std::max<int>(ranks / 4, blocks.value()), ranks, kWarp})) -
      1;
  tile_bytes = tile_rows * shape.columns * needs.element_bytes;
  row_table = needs.arrays * tile_bytes;
  column_table = row_table + tile_rows * needs.row_bytes;
  sum_slots = column_table + round_up(shape.columns * needs.column_bytes, kChunkBytes);
  shared_bytes =
      sum_slots + shape.columns * (column_slots() + 2 * blocks.value()) * 2 * sizeof(float);
}

}  // namespace jax_norms
