#include "common/row_walk.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "common/error.h"
#include "common/tuning.h"

namespace jax_norms {
namespace {

constexpr int kHalfBlock = 256;
constexpr int kLargestChunk = kChunkBytes / 2;

// Rows this far apart start equally far into a chunk.
int alignment_period(int64_t width, int chunk) { return chunk / std::gcd<int64_t>(width, chunk); }

// A walk whose blocks are shaped but not yet counted.
struct Candidate {
  Walk walk;
  int64_t resident_squads;

  int64_t resident_rows() const { return resident_squads * walk.team.per_block; }
};

Candidate shape_blocks(RowsShape shape, WalkNeeds needs, WalkVariant variant) {
  const Device device = current_device();
  const int chunks = variant.elements / needs.chunk;
  // A stage holds a thread's chunks of each array, and one of the row's scalars.
  const int ring_bytes = walk_stages(chunks, needs.chunk) *
                         (needs.arrays * chunks * kChunkBytes + (needs.chunk == 2 ? 8 : 4));
  const int64_t threads = ceil_div(chunks_per_row(shape.width, needs.chunk), chunks);
  const int max_cluster = needs.reduces_rows ? device.max_cluster : 1;
  // Two half-size blocks on a multiprocessor overlap each other's reductions. Blocks of less than
  // kHalfBlock threads measured faster only on ragged rows.
  const int half = variant.max_block / 2;
  const bool fits = !needs.reduces_rows || threads <= half * max_cluster;
  const bool worthwhile = half >= kHalfBlock || shape.width % needs.chunk != 0;
  const int preferred = variant.elements > 8 && fits && worthwhile ? half : variant.max_block;
  const int max_block = std::min({variant.max_block, device.shared_bytes / ring_bytes,
                                  tuned(needs.name, "max_block", preferred)});
  const TeamShape team = shape_team(threads, max_block, max_cluster, shape.rows);
  const Walk walk = {.kernel = variant.kernel,
                     .shape = shape,
                     .team = team,
                     .arrays = needs.arrays,
                     .shared_bytes = team.block_threads() * ring_bytes};
  const int64_t resident = resident_blocks(variant.kernel, walk.block());
  return {walk, resident == 0 ? 0 : std::max<int64_t>(resident / team.blocks, 1)};
}

bool is_better(const Candidate& next, const Candidate& best, WalkNeeds needs) {
  if (next.resident_squads == 0) return false;
  if (best.resident_squads == 0) return true;
  if (next.walk.splits_rows() != best.walk.splits_rows()) return best.walk.splits_rows();
  // If all rows start at once, the time is all latency, and fewer columns a thread are quicker.
  const RowsShape shape = best.walk.shape;
  if (best.resident_rows() >= shape.groups * shape.rows && best.walk.team.blocks == 1) return false;
  // Over a few steps, more squads would mostly add sums to store, which is slow on ragged rows.
  const bool ragged = shape.width % needs.chunk != 0;
  if (needs.sums_columns && ragged && 4 * best.resident_rows() >= shape.groups * shape.rows)
    return false;
  // Beyond about 8 KB of each array on a multiprocessor, more in flight measured slower. With
  // 16-bit data, though, a lone block or a cluster then spends too long in its reductions.
  const int multiprocessors = current_device().multiprocessors;
  const bool overlaps = best.resident_squads * best.walk.team.blocks >= 2 * multiprocessors * 7 / 8;
  const int64_t bytes =
      best.resident_rows() * shape.width * (kChunkBytes / needs.chunk) / multiprocessors;
  const bool enough = needs.chunk < kLargestChunk || (overlaps && best.walk.team.blocks == 1);
  if (needs.sums_columns && enough && bytes >= 7500) return false;
  return next.resident_rows() * 8 > best.resident_rows() * 9;
}

int64_t choose_squads(const Candidate& candidate, WalkNeeds needs) {
  const auto [groups, rows, width] = candidate.walk.shape;
  // Blocks that start in order keep the accesses in flight close together, which is worth 3% on
  // an H100. So teams take only as many rows as pay for their start. Ragged rows never do.
  const bool small = candidate.walk.team.blocks == 1 && candidate.walk.team.threads <= 128;
  const int rows_each = small ? needs.small_team_rows : needs.large_team_rows;
  const int64_t steps = groups * rows / candidate.resident_rows();
  const bool restarts = rows_each > 0 && width % needs.chunk == 0;
  const int waves =
      tuned(needs.name, "waves", restarts ? std::clamp<int64_t>(steps / rows_each, 1, 64) : 1);
  const int64_t wanted = candidate.resident_squads * waves;
  int64_t squads = wanted / groups;
  // Groups that do not divide the GPU evenly leave part of it idle. Several waves even that out.
  if (squads * groups * 8 < wanted * 7) {
    squads = ceil_div(candidate.resident_squads * std::max(waves, 4), groups);
  }
  if (needs.sums_columns) squads = std::min(squads, max_summing_squads(candidate.walk.shape));

  const int per_block = candidate.walk.team.per_block;
  const int64_t one_row_each = ceil_div(rows, per_block);
  const int period = alignment_period(width, needs.chunk);
  const int multiple = period / std::gcd(period, per_block);
  if (squads >= one_row_each) return one_row_each;
  return std::min(std::max<int64_t>(squads / multiple, 1) * multiple, one_row_each);
}

}  // namespace

Walk plan_walk(RowsShape shape, WalkNeeds needs, std::initializer_list<WalkVariant> variants) {
  const int forced = tuned(needs.name, "elements", 0);
  Candidate best = {};
  for (const WalkVariant& variant : variants) {
    if (forced && variant.elements != forced) continue;
    const Candidate next = shape_blocks(shape, needs, variant);
    if (is_better(next, best, needs)) best = next;
  }
  require(best.resident_squads > 0, "the launch plan does not fit this GPU");

  Walk walk = best.walk;
  walk.squads = choose_squads(best, needs);
  walk.step_rows = walk.squads * walk.team.per_block;
  require(shape.rows / walk.step_rows < std::numeric_limits<int>::max() / 2, "too many rows");
  walk.full_steps = shape.rows / walk.step_rows;
  walk.last_step_rows = shape.rows % walk.step_rows;
  walk.step_elements = walk.step_rows * shape.width;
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
