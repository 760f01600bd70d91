#include "common/crew.h"

#include <algorithm>

#include "common/team.h"
#include "common/tuning.h"

namespace jax_norms {
namespace {

constexpr int kMessageValues = sizeof(Message) / sizeof(float);

// How the blocks share the work.
struct Division {
  int64_t crews, parts, trips;
  int64_t batches;  // For each block, in each slab.
};

// As many crews as can give their blocks about `wanted` batches, with equal numbers of slabs.
Division divide(int64_t slabs, int64_t slab_batches, int64_t blocks, int wanted) {
  const int64_t trips =
      ceil_div(slabs, std::max<int64_t>(blocks / ceil_div(slab_batches, wanted), 1));
  const int64_t crews = ceil_div(slabs, trips), batches = ceil_div(slab_batches, blocks / crews);
  return {crews, ceil_div(slab_batches, batches), trips, batches};
}

// In units of the time that all blocks take to move one batch of one array.
double time_of(Division division, int64_t blocks, const Tiling& tiling, int chunk) {
  constexpr double kSecondRead = 0.4;
  // The backward pass on 16-bit data is bound by instructions, of which a trip has many.
  const double per_trip = tiling.arrays > 1 && chunk == kChunkBytes / 2 ? 2 : 1.2;
  const double busy = static_cast<double>(division.crews * division.parts) / blocks;
  const double batches =
      division.batches + kSecondRead * std::max<int64_t>(division.batches - tiling.stages, 0);
  return division.trips * (per_trip + tiling.arrays * batches * (1 + busy) / 2);
}

}  // namespace

std::optional<Crews> plan_crews(SlabsShape shape, CrewNeeds needs, int64_t set_channels,
                                Scratch& scratch) {
  const Device device = current_device();
  const char* name = needs.tile.name;
  if (!device.cooperative || device.bytes_per_nanosecond == 0) return std::nullopt;
  // A block spans all channels. If they come first, each needs a cache line's worth of threads.
  const int64_t across = shape.channels_last ? shape.channels / needs.tile.chunk * needs.tile.arrays
                                             : shape.channels * 8;
  if (across > kMaxCrewBlock) return std::nullopt;
  // Clusters are quicker on small slabs, and plain launches on small inputs.
  const int64_t slab_bytes = shape.positions * shape.channels / needs.tile.chunk * kChunkBytes;
  if (shape.channels_last
          ? shape.positions < tuned(name, "min_positions", 257)
          : slab_bytes * needs.tile.arrays < tuned(name, "min_set_bytes", 600 << 10))
    return std::nullopt;
  // A lone slab of few channels is quicker in two passes for as long as the L2 cache holds it.
  const bool lone = shape.slabs == 1 && shape.channels_last && shape.channels <= 128;
  if (shape.slabs * slab_bytes / 1024 < tuned(name, "min_kibibytes", lone ? 24 << 10 : 4 << 10))
    return std::nullopt;

  Tiling tiling = arrange_tiles(shape, needs.tile, shape.channels,
                                std::min(tuned(name, "threads", 320), kMaxCrewBlock));
  const int threads = block_shape(tiling).threads;
  const int per_multiprocessor =
      std::max(tuned(name, "resident_threads", shape.channels_last ? 640 : 512) / threads, 1);
  const int sets = shape.channels / set_channels;
  const int set_tables = round_up(needs.channel_fields * tiling.pitch, kMessageValues);
  tiling.table_size = set_tables + needs.set_tables * sets * kMessageValues;
  // Messages are merged where the threads' sums were staged.
  const int most_blocks = per_multiprocessor * device.multiprocessors;
  const int staged =
      std::max(2 * tiling.contributors() * tiling.pitch, (sets + most_blocks) * kMessageValues);
  const int fixed_bytes = (tiling.table_size + staged) * sizeof(float);
  const int stage_bytes = threads * needs.tile.arrays * kTileBatch * kChunkBytes;
  const int room = (device.shared_bytes / per_multiprocessor - fixed_bytes) / stage_bytes;
  if (room < 1) return std::nullopt;
  tiling.stages = std::min(room, tuned(name, "stages", room));
  tiling.shared_bytes = fixed_bytes + tiling.stages * stage_bytes;
  const int64_t blocks =
      std::min<int64_t>(resident_blocks(needs.kernel, block_shape(tiling)), most_blocks);
  if (blocks == 0) return std::nullopt;

  const int64_t all_batches = ceil_div(shape.positions, tiling.step * kTileBatch);
  Division best = {};
  for (int wanted = 1; wanted <= 3 * tiling.stages; ++wanted) {
    const Division next = divide(shape.slabs, all_batches, blocks, tuned(name, "batches", wanted));
    const auto cost = [&](Division division) {
      return time_of(division, blocks, tiling, needs.tile.chunk);
    };
    if (best.crews == 0 || cost(next) < cost(best)) best = next;
  }
  const int count = best.crews;
  const int64_t batches = best.batches;
  if (batches > tuned(name, "most_batches", 3 * tiling.stages)) return std::nullopt;
  divide_positions(tiling, best.parts);
  tiling.stages = std::min<int64_t>(tiling.stages, batches);
  tiling.shared_bytes = fixed_bytes + tiling.stages * stage_bytes;

  const int64_t board_values = int64_t{count} * sets * (tiling.parts + 1) * kMessageValues;
  if (!scratch.has_room(board_values, DType::kFloat32)) return std::nullopt;
  // Each crew starts a little more than a slab's load after the one before. That delay is lost at
  // the end, so it is worth less with fewer trips.
  const int64_t load_time =
      tiling.parts * tiling.stages * stage_bytes / device.bytes_per_nanosecond;
  const int64_t percent =
      tuned(name, "stagger", 130 * needs.tile.arrays) * std::min<int64_t>(best.trips - 1, 3) / 3;
  // More than this, or any beside a second read, pushes useful data out of the L2 cache.
  const int ahead = batches > tiling.stages ? 0 : count <= 2 && needs.tile.arrays == 1 ? 2 : 1;
  return Crews{.tiling = tiling,
               .count = count,
               .sets = sets,
               .merged_sets = static_cast<int>(ceil_div(sets, tiling.parts)),
               .set_tables = set_tables,
               .stagger = static_cast<uint32_t>(load_time * percent / 100),
               .ahead = ahead,
               .set_channels = Divisor(set_channels),
               .board = scratch.take(board_values, DType::kFloat32).as<Message>()};
}

}  // namespace jax_norms
