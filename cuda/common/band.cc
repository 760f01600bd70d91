#include "common/band.h"

#include <algorithm>

#include "common/tuning.h"

namespace jax_norms {
namespace {

// Strips are quicker on long or aligned rows. A backward pass also goes along the rows, so it needs
// more of them, and its lanes share banks if their length is even.
bool suits(ColumnsShape shape, BandNeeds needs) {
  const int most_columns = shape.columns % 2                      ? (needs.forward() ? 255 : 95)
                           : shape.columns % 4                    ? 62
                           : needs.forward() || shape.columns % 8 ? 12
                                                                  : 0;
  if (shape.columns > std::min(tuned(needs.name, "most_columns", most_columns), kMaxBandBlock))
    return false;
  const int columns = shape.columns;
  const int min_rows = needs.forward() ? 16 : std::max(64, columns * 3 / 2);
  return shape.rows * columns >=
         tuned(needs.name, "min_elements", std::max(256, min_rows * columns));
}

// Several blocks must fit a multiprocessor, so that some compute while others load. A few samples
// spread out further.
int64_t choose_blocks(ColumnsShape shape, BandNeeds needs, const Device& device) {
  constexpr int64_t kMostBytes = 84 << 10, kFewestBytes = 4 << 10;
  const int64_t bytes = needs.arrays * shape.rows * shape.columns * needs.element_bytes;
  const int64_t to_fit = std::bit_ceil<uint64_t>(ceil_div(bytes, kMostBytes));
  const int64_t to_spread = device.multiprocessors / (shape.groups * shape.samples);
  return std::max(to_fit, std::min(to_spread, bytes / kFewestBytes));
}

// More rows for each thread spread its fixed costs, as long as there are warps enough.
int64_t choose_own_rows(ColumnsShape shape, int64_t blocks, BandNeeds needs, const Device& device) {
  if (shape.groups * shape.samples * blocks <= device.multiprocessors) return kBandBatch;
  return std::min<int64_t>(ceil_div(shape.rows * shape.columns, blocks * kWarp),
                           needs.element_bytes == 2 && shape.columns >= kWarp ? 64 : 32);
}

}  // namespace

std::optional<Bands> plan_bands(ColumnsShape shape, BandNeeds needs) {
  const Device device = current_device();
  const char* name = needs.name;
  const int64_t sample_bytes = shape.rows * shape.columns * needs.element_bytes;
  // Every sample must start a chunk.
  if (!suits(shape, needs) || sample_bytes % kChunkBytes != 0 || shape.samples >> 30 ||
      needs.arrays * sample_bytes > int64_t{device.max_cluster} * device.shared_bytes)
    return std::nullopt;

  const int columns = shape.columns;
  const int wanted_blocks =
      std::min(tuned(name, "blocks", choose_blocks(shape, needs, device)), device.max_cluster);
  const int64_t rows = ceil_div(shape.rows, wanted_blocks);
  const int wanted_rows =
      tuned(name, "own_rows", choose_own_rows(shape, wanted_blocks, needs, device));
  const int64_t wanted_members =
      std::min<int64_t>(ceil_div(rows, wanted_rows), kMaxBandBlock / columns);
  const int64_t own_rows = round_up(ceil_div(rows, wanted_members), kBandBatch);
  const int64_t members = ceil_div(rows, own_rows), band_rows = members * own_rows;
  const int64_t blocks = ceil_div(shape.rows, band_rows);
  const unsigned lanes = std::min<int64_t>({std::max(members / 4, blocks), members, kWarp});

  Bands bands = {
      .groups = shape.groups,
      .samples = static_cast<int>(shape.samples),
      .rows = static_cast<int>(shape.rows),
      .band_rows = static_cast<int>(band_rows),
      .members = static_cast<int>(members),
      .lane_bits = static_cast<int>(std::bit_width(lanes)) - 1,
      .band_bytes = static_cast<uint32_t>(band_rows * columns * needs.element_bytes),
      .threads = static_cast<int>(round_up(members * columns, kWarp)),
      .columns = Divisor(columns),
      .blocks = Divisor(blocks),
  };
  bands.row_table = needs.arrays * bands.band_bytes;
  bands.column_table = bands.row_table + band_rows * needs.row_bytes;
  bands.sum_slots = bands.column_table + round_up(columns * needs.column_bytes, kChunkBytes);
  bands.shared_bytes =
      bands.sum_slots + columns * (bands.column_slots() + 2 * blocks) * 2 * sizeof(float);
  if (bands.shared_bytes > device.shared_bytes) return std::nullopt;
  const int64_t resident = resident_blocks(needs.kernel, bands.block()) / blocks;
  if (resident == 0) return std::nullopt;
  // Squads that start in order share out the work evenly, but backward each leaves a row of sums.
  const int wanted_trips = needs.forward() ? ceil_div(16 << 10, bands.band_bytes) : bands.samples;
  const int64_t trips = std::min<int64_t>(ceil_div(shape.groups * shape.samples, resident),
                                          tuned(name, "trips", wanted_trips));
  bands.squads = Divisor(ceil_div(shape.samples, trips));
  return bands;
}

}  // namespace jax_norms
