#include "common/row_walk.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "common/error.h"
#include "common/tuning.h"

namespace jax_norms {
namespace {

constexpr int kLargestChunk = kChunkBytes / 2;

// Rows this far apart start equally far into a chunk.
int alignment_period(int64_t width, int chunk) { return chunk / std::gcd<int64_t>(width, chunk); }

int64_t choose_squads(const Walk& walk, int64_t resident_squads, int waves, WalkNeeds needs) {
  const auto [groups, rows, width] = walk.shape;
  int64_t squads = resident_squads * waves / groups;
  // Groups that do not divide the GPU evenly leave part of it idle. Several waves even that out.
  if (squads * groups * 8 < resident_squads * waves * 7) {
    squads = ceil_div(resident_squads * std::max(waves, 4), groups);
  }
  if (needs.sums_columns) squads = std::min(squads, max_summing_squads(walk.shape));

  const int64_t one_row_each = ceil_div(rows, walk.team.per_block);
  const int period = alignment_period(width, needs.chunk);
  const int multiple = period / std::gcd(period, walk.team.per_block);
  if (squads >= one_row_each) return one_row_each;
  return std::min(std::max<int64_t>(squads / multiple, 1) * multiple, one_row_each);
}

}  // namespace

WalkChoices tuned(const char* kernel, WalkChoices chosen) {
  return {tuned(kernel, "elements", chosen.elements), tuned(kernel, "max_block", chosen.max_block),
          tuned(kernel, "stages", chosen.stages), tuned(kernel, "waves", chosen.waves)};
}

Walk plan_walk(const void* kernel, RowsShape shape, WalkChoices choices, WalkNeeds needs) {
  const Device device = current_device();
  const int chunks = choices.elements / needs.chunk;
  const int real_bytes = needs.chunk == 2 ? 8 : 4;
  // A stage holds a thread's chunks of each array, and one of the row's scalars.
  const int stage_bytes = needs.arrays * chunks * kChunkBytes + real_bytes;
  // Column sums leave through shared memory.
  const int sums_bytes = needs.sums_columns ? choices.elements * real_bytes : 0;

  Walk walk = {.shape = shape, .arrays = needs.arrays};
  walk.team = shape_team(ceil_div(chunks_per_row(shape.width, needs.chunk), chunks),
                         std::min(choices.max_block, device.shared_bytes / stage_bytes),
                         needs.reduces_rows ? device.max_cluster : 1, shape.rows);
  const int threads = walk.team.block_threads();
  walk.stages = std::clamp(device.shared_bytes / (threads * stage_bytes), 1, choices.stages);
  walk.shared_bytes = threads * std::max(walk.stages * stage_bytes, sums_bytes);

  const int64_t resident = resident_blocks(kernel, walk.block());
  require(resident > 0, "the launch plan does not fit this GPU");
  walk.squads =
      choose_squads(walk, std::max<int64_t>(resident / walk.team.blocks, 1), choices.waves, needs);
  require(shape.rows / walk.squads < std::numeric_limits<int>::max() / 2, "too many rows");
  return walk;
}

int64_t max_summing_squads(RowsShape shape) {
  // Enough columns for 192 multiprocessors to hold 8192 each.
  constexpr int64_t kColumnsOnChip = 192 * 8192, kMostSquads = 2048;
  const int64_t filling = std::min(ceil_div(kColumnsOnChip, shape.groups * shape.width),
                                   ceil_div(kMostSquads, shape.groups));
  return std::min(shape.rows, round_up(filling, alignment_period(shape.width, kLargestChunk)));
}

}  // namespace jax_norms
