#include "common/strip.h"

#include <algorithm>

#include "common/tuning.h"

namespace jax_norms {

std::optional<Strips> plan_strips(ColumnsShape shape, StripNeeds needs) {
  constexpr int kChunkWords = kChunkBytes / kWordBytes;
  const Device device = current_device();
  const char* name = needs.name;
  const int64_t row_words = ceil_div(shape.columns, needs.word_columns);
  const bool odd = shape.columns % needs.word_columns != 0;
  // Words have 32-bit indices, which go a little past the last.
  if (shape.samples * row_words >> 28) return std::nullopt;
  // The last word must be inside the array.
  if (odd && shape.groups * shape.samples * shape.rows % 2 != 0) return std::nullopt;
  // Tiles are quicker on rows of one chunk, and on odd ones of less.
  const int min_words = odd ? kChunkWords : row_words == kChunkWords ? kSectorWords : 1;
  if (row_words < tuned(name, "min_words", min_words)) return std::nullopt;

  // Sectors that two strips write in part cost a forward pass half its time again, and computing
  // some words twice costs less. A backward pass, or odd rows, have no instructions to spare.
  const bool forward = needs.arrays == 1;
  const int alignment = odd ? 1 : std::min<int64_t>(row_words & -row_words, kSectorWords);
  const bool ragged = alignment < kSectorWords, whole_sectors = ragged && forward && !odd;
  const int advance = kWarp - (odd ? 2 : whole_sectors ? kSectorWords - alignment : 0);
  const int64_t group_strips = ceil_div(shape.samples * row_words, advance);

  // A few strips must spread out. Narrow copies need the L1 cache, which has what shared memory
  // leaves.
  const bool few = shape.groups * group_strips * 4 <= device.multiprocessors;
  const int wanted_batches = tuned(name, "batches", few ? 2 : ragged && !forward ? 3 : 4);
  const int64_t all_batches = ceil_div(shape.rows, kStripBatch);
  const int64_t all_warps = ceil_div(all_batches, wanted_batches);
  // Odd strips still share sectors, which measured less costly with small blocks.
  const int wanted_warps = whole_sectors ? 12 : odd && forward && all_warps <= 16 ? 4 : 8;
  const int64_t blocks = std::min<int64_t>(ceil_div(all_warps, tuned(name, "warps", wanted_warps)),
                                           device.max_cluster);
  const int64_t warps = std::min<int64_t>(ceil_div(all_warps, blocks), kMaxStripBlock / kWarp);
  const int64_t batches = ceil_div(all_batches, blocks * warps);
  const int64_t sum_slots = warps + (blocks > 1 ? 2 * blocks : 0);
  const int64_t shared_bytes = warps * batches * strip_stage_bytes(needs.arrays, needs.row_fields) +
                               sum_slots * kWarp * 2 * needs.word_columns * sizeof(float);
  if (shared_bytes > device.shared_bytes) return std::nullopt;

  Strips strips = {
      .groups = shape.groups,
      .samples = static_cast<int>(shape.samples),
      .rows = static_cast<int>(shape.rows),
      .columns = static_cast<int>(shape.columns),
      .group_words = static_cast<uint32_t>(shape.samples * row_words),
      .group_strips = static_cast<uint32_t>(group_strips),
      .advance = advance,
      .whole_sectors = whole_sectors,
      .copy_words = std::min(alignment, kChunkWords),
      .batches = static_cast<int>(batches),
      .warps = static_cast<int>(warps),
      .shared_bytes = static_cast<int>(shared_bytes),
      .row_words = Divisor(row_words),
      .blocks = Divisor(blocks),
  };
  const int64_t resident = resident_blocks(needs.kernel, strips.block()) / blocks;
  if (resident == 0) return std::nullopt;
  // Squads that start in order keep neighbouring strips close in time. More trips pay only if
  // strips are short, so that fewer squads leave sums, or so tall that few are resident.
  const int wanted_trips = shape.rows < kStripBatch || (forward && batches > 4) ? 16
                           : forward ? 1
                                     : std::min<int64_t>(ceil_div(256, shape.rows), 4);
  const int64_t trips = std::min<int64_t>(ceil_div(shape.groups * group_strips, resident),
                                          tuned(name, "trips", wanted_trips));
  strips.squads = Divisor(
      std::min(ceil_div(group_strips, trips), shape.samples * ceil_div(shape.columns, kWarp)));
  return strips;
}

}  // namespace jax_norms
