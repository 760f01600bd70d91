// All of these were measured on an H100, and scale with the facts of the device.
#include "plan/tuning.h"

#include <algorithm>
#include <numeric>

namespace jax_norms::tuning {

// Persistent rows.

namespace {

struct Candidate {
  PersistentRows layout;
  int64_t workers;  // That are resident at once.

  int64_t rows() const { return workers * layout.per_row.rows_per_block; }
};

// Two half-size blocks on a multiprocessor overlap each other's reductions. Blocks of less than 256
// threads measured faster only on ragged rows.
Candidate shape_blocks(RowsShape shape, PersistentNeeds needs, PersistentVariant variant,
                       const Planner& planner) {
  const int most = std::min(variant.bounded_threads, 512), half = most / 2;
  const int64_t threads =
      ceil_div(chunks_per_row(shape.width, needs.chunk), variant.elements / needs.chunk);
  const bool fits = !needs.reduces_rows || threads <= half * planner.device.max_cluster;
  const bool halves =
      variant.elements > 8 && fits && (half >= 256 || shape.width % needs.chunk != 0);
  const PersistentRows layout(
      shape, needs, variant.elements,
      std::min(most, planner.knobs.max_block.value_or(halves ? half : most)), planner.device);
  const int64_t blocks =
      resident_blocks(planner.device, layout.launch_shape(), variant.bounded_threads);
  return {layout, blocks == 0 ? 0 : std::max<int64_t>(blocks / layout.per_row.blocks, 1)};
}

// The best variant keeps the most rows on the GPU at once, up to a point.
bool is_better(const Candidate& next, const Candidate& best, PersistentNeeds needs,
               int multiprocessors) {
  if (next.layout.splits_rows() != best.layout.splits_rows()) return best.layout.splits_rows();
  // If all rows start at once, the time is all latency, and fewer columns a thread are quicker.
  const auto [segments, rows, width] = best.layout.shape;
  const int blocks = best.layout.per_row.blocks;
  if (best.rows() >= segments * rows && blocks == 1) return false;
  // Over a few steps, more workers would mostly add sums to store, which is slow on ragged rows.
  if (needs.sums_columns && width % needs.chunk != 0 && 4 * best.rows() >= segments * rows)
    return false;
  // Beyond about 8 KB of each array on a multiprocessor, more in flight measured slower. With
  // 16-bit data, though, a lone block or a cluster then spends too long in its reductions.
  const bool overlaps = blocks == 1 && best.workers >= 2 * multiprocessors * 7 / 8;
  const int64_t bytes = best.rows() * width * (kChunkBytes / needs.chunk) / multiprocessors;
  if (needs.sums_columns && (needs.chunk < 8 || overlaps) && bytes >= 7500) return false;
  return next.rows() * 8 > best.rows() * 9;
}

// Blocks that start in order keep the accesses in flight close together, which is worth 3%. So a
// worker takes only as many rows as pay for its start: `small_rows` with up to 128 threads for a
// row, and otherwise `large_rows`. With 0, and on ragged rows, there is only one wave.
std::optional<PersistentRows> persistent_rows(RowsShape shape, PersistentNeeds needs,
                                              Variants variants, int small_rows, int large_rows,
                                              const Planner& planner) {
  std::optional<Candidate> best;
  for (int i = 0; i < std::ssize(variants); ++i) {
    Candidate next = shape_blocks(shape, needs, variants.begin()[i], planner);
    next.layout.variant = i;
    if (next.workers == 0 || planner.knobs.variant.value_or(i + 1) != i + 1) continue;
    if (!best || is_better(next, *best, needs, planner.device.multiprocessors)) best = next;
  }
  if (!best) return std::nullopt;

  const RowThreads per_row = best->layout.per_row;
  const int rows_each = per_row.blocks == 1 && per_row.threads <= 128 ? small_rows : large_rows;
  const int64_t steps = shape.segments * shape.rows / best->rows();
  const bool restarts = rows_each > 0 && shape.width % needs.chunk == 0;
  const int waves =
      planner.knobs.waves.value_or(restarts ? std::clamp<int64_t>(steps / rows_each, 1, 64) : 1);
  int64_t workers = best->workers * waves / shape.segments;
  // Segments that do not divide the GPU evenly leave part of it idle. Several waves even that out.
  if (workers * shape.segments * 8 < best->workers * waves * 7)
    workers = ceil_div(best->workers * std::max(waves, 4), shape.segments);
  best->layout.assign_workers(workers, needs);
  return best->layout;
}

}  // namespace

std::optional<PersistentRows> persistent_rows(const RowNormForward& norm, Variants variants,
                                              bool split, const Planner& planner) {
  const PersistentNeeds needs = {.chunk = planner.dtypes.chunk(),
                                 .arrays = 1 + !!norm.residual + !!norm.neighbours.gate,
                                 .reduces_rows = !split,
                                 .pairs_halves = !!norm.neighbours.rotary.cos};
  if (!split && norm.neighbours.kind() != Neighbour::kNone)
    return persistent_rows(norm.shape, needs, variants, 8, 8, planner);
  return persistent_rows(norm.shape, needs, variants, split ? 0 : 4,
                         !split && norm.plain() ? 20 : 0, planner);
}

std::optional<PersistentRows> persistent_rows(const RowNormBackward& norm, Variants variants,
                                              bool split, const Planner& planner) {
  const PersistentNeeds needs = {
      .chunk = planner.dtypes.chunk(),
      .arrays = 2 + !!norm.d_total + !!norm.neighbours.gate + !!norm.update,
      .reduces_rows = !split && norm.reduces_rows(),
      .sums_columns = norm.d_scale || norm.d_bias || norm.d_update_scale,
      .pairs_halves = !!norm.neighbours.rotary.cos};
  return persistent_rows(norm.shape, needs, variants, 0, 0, planner);
}

// Rows and groups in registers.

int register_chunks(const RowNormForward& norm, const Planner& planner) {
  constexpr int kBlock = row_norm::kMaxRegistersBlock, kMost = row_norm::kMaxRegisterChunks;
  if (planner.knobs.chunks) return std::min(*planner.knobs.chunks, kMost);
  const int64_t row_chunks = norm.shape.width / planner.dtypes.chunk();
  // This balances a thread's fixed costs against the rows in flight.
  const int ideal = row_norm::is_light(norm.plain(), planner.dtypes.chunk()) ? 2 : 4;
  // With few rows the time is all latency, so every row should start at once.
  const int64_t at_once =
      ceil_div(norm.shape.rows * row_chunks, planner.device.multiprocessors * 2 * kBlock);
  const int fewest = ceil_div(row_chunks, at_once < ideal ? kBlock : kBlock / 2);
  int best = std::clamp<int64_t>(std::min<int64_t>(at_once, ideal), std::min(fewest, kMost), kMost);
  if (at_once < ideal) return best;
  const auto slots = [&](int chunks) {
    return chunks * spread_row(ceil_div(row_chunks, chunks), kBlock, 1, 1).threads;
  };
  for (int chunks = kMost; chunks >= fewest; --chunks) {
    // Idle threads cost as much as busy ones, and fewer than 8 read only part of a cache line.
    const bool narrow = row_chunks < 8 * best && chunks < best && slots(chunks) <= slots(best);
    if (narrow || (chunks > 1 && slots(chunks) * 8 <= slots(best) * 7)) best = chunks;
  }
  return best;
}

// Enough to keep the memory busy, so that a thread's fixed costs count for more than its latency.
bool is_large(ChannelsShape shape, int chunk) {
  return shape.groups() * chunks_per_row(shape.group_size(), chunk) >= 1 << 19;
}

int register_chunks(ChannelsShape shape, bool forward, const Planner& planner) {
  const int chunk = planner.dtypes.chunk();
  const bool many =
      forward && is_large(shape, chunk) && chunks_per_row(shape.group_size(), chunk) > 16;
  return planner.knobs.chunks.value_or(many ? 4 : 2);
}

// Small inputs.

SmallGroups small_groups(ChannelsShape shape, const Planner& planner) {
  using namespace channel_norm;
  // Groups whose elements lie alone share a block with their neighbours in the sector. Below 32
  // blocks, though, more blocks beat fewer accesses.
  const int64_t groups = shape.groups(), size = shape.group_size();
  const int64_t neighbours =
      floor_power(std::min({kMaxInterleaved / (shape.group_channels * shape.after),
                            kMaxLowLatencyElements / size, groups & -groups, groups / 32}));
  const int64_t block = size * neighbours,
                slots = groups / neighbours * std::max<int64_t>(block, kWarp);
  // A thread's fixed costs count once the threads no longer all run at once.
  const int own = slots > 1 << 19 && block > kFewOwn * kWarp ? kManyOwn
                  : slots > 1 << 16 && block > 2 * kWarp     ? kFewOwn
                                                             : 1;
  return {std::countr_zero<uint64_t>(neighbours), slots, planner.knobs.elements.value_or(own)};
}

// Smaller blocks spread a small input over more multiprocessors.
int elementwise_threads(int64_t chunks) { return chunks > 1 << 19 ? 256 : 128; }

// Tiles of a middle axis.

std::optional<RowTiles> row_tiles(ColumnsShape shape, RowTileNeeds needs, const Planner& planner) {
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  const int64_t samples = shape.segments * shape.samples;
  const int64_t bytes = needs.arrays * shape.rows * shape.columns * needs.element_bytes;
  if (bytes > int64_t{device.max_cluster} * device.shared_bytes) return std::nullopt;
  // Several blocks must fit a multiprocessor, so that some compute while others load. A few samples
  // spread out further.
  const int64_t to_fit = ceil_power(ceil_div(bytes, 84 << 10));
  const int64_t to_spread = std::min(device.multiprocessors / samples, bytes / (4 << 10));
  const int blocks =
      std::min(knobs.blocks.value_or(std::max(to_fit, to_spread)), device.max_cluster);
  // More rows for each thread spread its fixed costs, as long as there are warps enough.
  const int own_rows =
      samples * blocks <= device.multiprocessors
          ? kRowTileBatch
          : std::min<int64_t>(ceil_div(shape.rows * shape.columns, blocks * kWarp),
                              needs.element_bytes == 2 && shape.columns >= kWarp ? 64 : 32);
  RowTiles layout(shape, needs, blocks, knobs.elements.value_or(own_rows));
  const int64_t resident =
      resident_blocks(device, layout.launch_shape(), kMaxRowTileBlock * kRowTileBlocks) /
      layout.blocks.value();
  if (layout.shared_bytes > device.shared_bytes || resident == 0) return std::nullopt;
  // Workers that start in order share out the work evenly, but backward each leaves a row of sums.
  const int iterations = knobs.iterations.value_or(
      needs.arrays == 1 ? ceil_div(16 << 10, layout.tile_bytes) : shape.samples);
  layout.workers =
      Divisor(ceil_div(shape.samples, std::min<int64_t>(ceil_div(samples, resident), iterations)));
  return layout;
}

std::optional<ColumnTiles> column_tiles(ColumnsShape shape, ColumnTileNeeds needs,
                                        const Planner& planner) {
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  if (shape.rows * kWarp * kWordBytes > int64_t{device.max_cluster} * device.shared_bytes)
    return std::nullopt;
  // Sectors that two tiles write in part cost a forward pass half its time again, and computing
  // some words twice costs less. A backward pass has no instructions to spare.
  const bool forward = needs.arrays == 1, odd = shape.columns % needs.word_columns != 0;
  ColumnTiles layout(shape, needs.word_columns, forward);
  const int64_t tiles = shape.segments * layout.segment_tiles;
  // A few tiles must spread out. Narrow copies need the L1 cache, which has what shared memory
  // leaves.
  const bool ragged = odd || layout.row_words.value() % kSectorWords != 0;
  const int batches = knobs.batches.value_or(tiles * 4 <= device.multiprocessors ? 2
                                             : ragged && !forward                ? 3
                                                                                 : 4);
  const int64_t warps = ceil_div(ceil_div(shape.rows, kColumnTileBatch), batches);
  // Odd tiles still share sectors, which measured less costly with small blocks.
  const int threads = knobs.threads.value_or(layout.whole_sectors            ? 384
                                             : odd && forward && warps <= 16 ? 128
                                                                             : 256);
  layout.assign_warps(
      warps,
      std::min<int64_t>(ceil_div(warps * kWarp, round_up(threads, kWarp)), device.max_cluster),
      needs);
  const int64_t resident =
      resident_blocks(device, layout.launch_shape(), needs.bounded_threads) / layout.blocks.value();
  if (layout.shared_bytes > device.shared_bytes || resident == 0) return std::nullopt;
  // Workers that start in order keep neighbouring tiles close in time. More iterations pay only if
  // tiles are short, so that fewer workers leave sums, or so tall that few are resident.
  const int wanted = shape.rows < kColumnTileBatch || (forward && layout.batches > 4) ? 16
                     : forward ? 1
                               : std::min<int64_t>(ceil_div(256, shape.rows), 4);
  const int64_t iterations =
      std::min<int64_t>(ceil_div(tiles, resident), knobs.iterations.value_or(wanted));
  layout.workers = Divisor(std::min(ceil_div(layout.segment_tiles, iterations),
                                    shape.samples * ceil_div(shape.columns, kWarp)));
  return layout;
}

// Channel tiles.

namespace {

// How the blocks of a cooperative launch share the work.
struct Division {
  int64_t workers, parts, iterations;
  int64_t batches;  // For each block, in each matrix.
};

// As many workers as can give their blocks about `wanted` batches, with equal numbers of matrices.
Division divide(int64_t matrices, int64_t all_batches, int64_t blocks, int wanted) {
  const int64_t iterations =
      ceil_div(matrices, std::max<int64_t>(blocks / ceil_div(all_batches, wanted), 1));
  const int64_t workers = ceil_div(matrices, iterations),
                batches = ceil_div(all_batches, blocks / workers);
  return {workers, ceil_div(all_batches, batches), iterations, batches};
}

// In units of the time that all blocks take to move one batch of one array.
double time_of(Division division, int64_t blocks, const Tiling& tiling, int chunk) {
  constexpr double kSecondRead = 0.4;
  // The backward pass on 16-bit data is bound by instructions, of which an iteration has many.
  const double fixed = tiling.arrays > 1 && chunk == kChunkBytes / 2 ? 2 : 1.2;
  const double busy = static_cast<double>(division.workers * division.parts) / blocks;
  const double batches =
      division.batches + kSecondRead * std::max<int64_t>(division.batches - tiling.stages, 0);
  return division.iterations * (fixed + tiling.arrays * batches * (1 + busy) / 2);
}

// With channels first, short rows need several to a block.
int64_t rows_to_fill(MatricesShape shape, TileNeeds needs, int threads, int items) {
  const int64_t lanes = ceil_power(ceil_div(shape.positions, needs.chunk * items));
  return std::max<int64_t>(threads / std::max<int64_t>(lanes, kMinRowThreads), 1);
}

}  // namespace

std::optional<CooperativeTiles> cooperative_tiles(ChannelsShape channels, CooperativeNeeds needs,
                                                  const Planner& planner) {
  constexpr int kMessageValues = sizeof(Message) / sizeof(float);
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  const MatricesShape shape = channels.after == 1 ? channels.matrices()
                                                  : MatricesShape{channels.groups(), channels.after,
                                                                  channels.group_channels, false};
  const int arrays = needs.tile.arrays, groups = shape.channels / channels.group_channels;
  // A block spans all channels. If they come first, each needs a cache line's worth of threads.
  const int64_t across =
      shape.channels_last ? shape.channels / needs.tile.chunk * arrays : shape.channels * 8;
  if (across > kMaxCooperativeBlock || device.bytes_per_nanosecond == 0) return std::nullopt;

  Tiling tiling(shape, needs.tile, shape.channels,
                std::min(knobs.threads.value_or(kMaxCooperativeBlock), kMaxCooperativeBlock));
  const int each = std::max(
      knobs.resident_threads.value_or(shape.channels_last ? 640 : 512) / tiling.threads(), 1);
  const int group_tables = round_up(needs.channel_fields * tiling.pitch, kMessageValues);
  tiling.table_size = group_tables + needs.group_tables * groups * kMessageValues;
  // Messages are merged where the threads' sums were staged.
  const int most_blocks = each * device.multiprocessors;
  const int staged =
      std::max(2 * tiling.contributors() * tiling.pitch, (groups + most_blocks) * kMessageValues);
  const int fixed_bytes = (tiling.table_size + staged) * sizeof(float);
  const int stage_bytes = tiling.threads() * arrays * kTileBatch * kChunkBytes;
  const int room = (device.shared_bytes / each - fixed_bytes) / stage_bytes;
  if (room < 1) return std::nullopt;
  tiling.stages = std::min(room, knobs.stages.value_or(room));
  const LaunchShape block = {1, tiling.threads(), fixed_bytes + tiling.stages * stage_bytes};
  const int64_t blocks = std::min<int64_t>(
      resident_blocks(device, block, kMaxCooperativeBlock * kCooperativeBlocks), most_blocks);
  if (blocks == 0) return std::nullopt;

  // With more than two thirds of the data read twice, two plain passes are quicker.
  const int most_batches = 3 * tiling.stages;
  const int64_t all_batches = ceil_div(shape.positions, tiling.step * kTileBatch);
  const auto cost = [&](Division division) {
    return time_of(division, blocks, tiling, needs.tile.chunk);
  };
  Division best = {};
  for (int wanted = 1; wanted <= most_batches; ++wanted) {
    const Division next =
        divide(shape.matrices, all_batches, blocks, knobs.batches.value_or(wanted));
    if (best.workers == 0 || cost(next) < cost(best)) best = next;
  }
  if (best.batches > most_batches && !planner.forced) return std::nullopt;
  tiling.divide_positions(best.parts);
  tiling.stages = std::min<int64_t>(tiling.stages, best.batches);
  tiling.shared_bytes = fixed_bytes + tiling.stages * stage_bytes;

  // Each worker starts a little more than a matrix's load after the one before. That delay is lost
  // at the end, so it is worth less with fewer iterations.
  const int64_t load_time =
      tiling.parts * tiling.stages * stage_bytes / device.bytes_per_nanosecond;
  const int64_t percent = 130 * arrays * std::min<int64_t>(best.iterations - 1, 3) / 3;
  // More than this, or any beside a second read, pushes useful data out of the L2 cache.
  const int ahead = best.batches > tiling.stages ? 0 : best.workers <= 2 && arrays == 1 ? 2 : 1;
  return CooperativeTiles{.tiling = tiling,
                          .workers = static_cast<int>(best.workers),
                          .groups = groups,
                          .merged_groups = static_cast<int>(ceil_div(groups, tiling.parts)),
                          .group_tables = group_tables,
                          .stagger = static_cast<uint32_t>(load_time * percent / 100),
                          .ahead = ahead,
                          .group_channels = Divisor(channels.group_channels)};
}

std::optional<Tiling> resident_tiles(ChannelsShape all, TileNeeds needs, const Planner& planner) {
  if (all.matrices_per_sample() > 1) return std::nullopt;
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  const MatricesShape shape = all.matrices();
  // A block's fixed costs need about this many chunks to pay for them, if there are enough for all.
  constexpr int kBlockChunks = 1280;
  const bool plentiful = all.elements() / needs.chunk >= 8 * kBlockChunks * device.multiprocessors;
  int threads;
  int64_t channels;
  if (shape.channels_last) {
    // Tiles start on whole sectors, and are about a cache line wide, or wider if they are short.
    const int64_t unit = std::lcm<int64_t>(all.group_channels, needs.aligned ? 2 * needs.chunk : 1);
    const int64_t paying = plentiful ? kBlockChunks / shape.positions : 0;
    const int lanes = std::clamp<int64_t>(
        needs.shuffles_lanes ? floor_power(paying * 3 / 2) : paying / needs.arrays, 8, kWarp);
    channels =
        round_up(std::max(lanes * needs.chunk, needs.shuffles_lanes ? kMinLaneChannels : 1), unit);
    const bool small =
        lanes > 8 || (needs.shuffles_lanes && (needs.arrays > 1 || shape.positions > 1024));
    threads = knobs.threads.value_or(small ? 128 : 256);
  } else {
    threads = knobs.threads.value_or(plentiful || needs.arrays > 1 ? 128 : 256);
    channels = std::max<int64_t>(rows_to_fill(shape, needs, threads, 8) / all.group_channels, 1) *
               all.group_channels;
    threads = threads * 3 / 2;  // Lanes are a power of two, so take the count that comes nearest.
  }
  channels = std::min(channels, shape.channels);
  if (channels > kMaxTileBlock) return std::nullopt;

  Tiling tiling(shape, needs, channels, std::min(threads, kMaxTileBlock));
  const int64_t batch_positions = tiling.step * kTileBatch;
  if (shape.channels_last && shape.positions < 4 * batch_positions) {
    // A few batches should be full ones.
    const int64_t few =
        std::max<int64_t>((shape.positions + batch_positions / 2) / batch_positions, 1);
    threads = std::min<int64_t>(ceil_div(shape.positions, few * kTileBatch) * tiling.lanes,
                                kMaxTileBlock);
    tiling = Tiling(shape, needs, channels, threads);
  }
  tiling.resident = true;
  const int64_t all_batches =
      ceil_div(shape.positions + tiling.max_phase, tiling.step * kTileBatch);
  const int64_t filling = device.multiprocessors / (shape.matrices * tiling.tiles);
  const int64_t wanted =
      ceil_div(all_batches, knobs.batches.value_or(all_batches <= 3 ? 3 : 4 / needs.arrays));
  const int64_t batches = tiling.divide_positions(
      std::min<int64_t>({std::max(wanted, filling), all_batches, device.max_cluster}));
  // A block that has the multiprocessor to itself leaves the memory idle while it reduces.
  const int64_t bytes = tiling.shared_bytes_with(batches, needs);
  if (bytes > device.shared_bytes / (planner.forced ? 1 : 2)) return std::nullopt;
  tiling.stages = batches;
  tiling.shared_bytes = bytes;
  return tiling;
}

Tiling streamed_tiles(MatricesShape shape, TileNeeds needs, Phases phases, int64_t most_parts,
                      const Planner& planner) {
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  const bool sums = phases.measures;
  // Short blocks keep reads and writes close together, which a pass that only reads does not need.
  // With channels last, a block's table and sums grow with the row, so it needs more data to pay.
  const int64_t row_chunks = shape.channels_last ? ceil_div(shape.channels, needs.chunk) : kWarp;
  const int items = kTileBatch * knobs.batches.value_or(!phases.applies      ? 8
                                                        : row_chunks > kWarp ? 4
                                                                             : 2);
  // Input that fits the L2 cache arrives quickly, so fewer and smaller blocks sum it sooner.
  const bool cached = shape.matrices * shape.positions * shape.channels / needs.chunk < 2 << 20;
  const int usual_threads = !phases.applies && shape.channels_last && !cached ? 512
                            : row_chunks <= 16 && !sums                       ? 128
                                                                              : 256;
  const int waves = knobs.waves.value_or(!sums || !cached ? 4 : shape.channels_last ? 1 : 2);
  const int threads = std::min(knobs.threads.value_or(usual_threads), kMaxTileBlock);

  // Equal tiles, each a whole number of sectors.
  const int64_t most = !shape.channels_last
                           ? rows_to_fill(shape, needs, threads, items)
                           : (needs.shuffles_lanes ? kWarp : 2 * kWarp) * needs.chunk;
  const int64_t even = ceil_div(shape.channels, ceil_div(shape.channels, most));
  const int64_t channels =
      std::min(shape.channels_last ? round_up(even, 2 * needs.chunk) : even, shape.channels);
  Tiling tiling(shape, needs, channels, threads);
  // GPUs with less shared memory take smaller blocks, and fewer stages.
  const auto fits = [&](int stages) {
    return tiling.shared_bytes_with(stages, needs) <= device.shared_bytes;
  };
  for (int fewer = threads / 2; fewer >= kWarp && !fits(1); fewer /= 2)
    tiling = Tiling(shape, needs, channels, fewer);

  const int64_t filling = ceil_div(waves * device.multiprocessors, shape.matrices * tiling.tiles);
  const int64_t parts =
      std::max(ceil_div(shape.positions, int64_t{tiling.step} * items),
               std::min(filling, ceil_div(shape.positions, tiling.step * kTileBatch)));
  tiling.stages =
      std::min<int64_t>(tiling.divide_positions(sums ? std::min(parts, most_parts) : parts),
                        knobs.stages.value_or(2));
  while (tiling.stages > 1 && !fits(tiling.stages)) --tiling.stages;
  require(fits(tiling.stages),
          "streamed_tiles cannot run, because a tile does not fit shared memory");
  tiling.shared_bytes = tiling.shared_bytes_with(tiling.stages, needs);
  return tiling;
}

int64_t join_rows(ChannelNorm& norm, bool sums) {
  constexpr int64_t kChunk = kChunkBytes / 2, kLongestRow = 2048, kFewestRows = 16;
  const ChannelsShape shape = norm.shape;
  const int64_t usual_parts = max_summing_parts(shape.matrices());
  const int64_t row = shape.after == 1 ? shape.channels : shape.after;
  const int64_t folds = shape.after == 1 ? kChunk / std::gcd(row, kChunk) : 1;
  const int64_t rows = shape.before / folds, channels = folds * shape.channels * shape.after;
  const bool ragged = row * bytes_of(norm.x.dtype) % kChunkBytes != 0;
  if (shape.samples > 1 || shape.group_channels > 1 || shape.parameters_on_before || !ragged ||
      row > kLongestRow || shape.before % folds != 0 || rows < kFewestRows ||
      channels % kChunk != 0 || channels >> 31) {
    return usual_parts;
  }
  // Longer rows leave room for fewer parts, which must still occupy a GPU, or be short.
  const int64_t parts = shape.matrices_per_sample() * usual_parts * shape.channels / channels;
  const int64_t blocks = parts * shape.segments * ceil_div(channels, 512);
  if (sums && blocks < 96 && parts * 64 < rows) return usual_parts;
  norm.shape = {shape.segments, 1, rows, channels, 1, shape.after};
  norm.repeats = Divisor(shape.after);
  norm.period = Divisor(shape.channels);
  norm.folds = folds;
  return parts;
}

// Staged rows.

namespace {

struct StagedChoice {
  int batches;                // For each thread, if the row can have threads enough.
  int max_block;              // Rows that need more threads take several blocks.
  bool whole_blocks = false;  // Whether over half a block of threads rounds to whole ones.
  int stages = 2;             // For a row that is not kept whole.
};

StagedRows staged_rows(int64_t rows, int64_t width, StagedNeeds needs, StagedChoice choice,
                       const Planner& planner) {
  constexpr int kLineChunks = 128 / kChunkBytes;
  const Device& device = planner.device;
  const Knobs& knobs = planner.knobs;
  // Accesses that straddle cache lines, or worse sectors, are slower. So rows are read from the
  // start of a line, unless that adds much to a short row.
  const auto batches_from = [&](int alignment) {
    return ceil_div(chunks_per_row(width, needs.chunk, alignment), kBatchChunks);
  };
  const int64_t fewest = batches_from(needs.chunk);
  const auto adds_much = [&](int alignment) {
    return fewest < kLineChunks || (fewest < 512 && round_up(batches_from(alignment), kLineChunks) >
                                                        round_up(fewest, kLineChunks));
  };
  uint32_t alignment = needs.chunk * kLineChunks;
  while (static_cast<int>(alignment) > needs.chunk && adds_much(alignment)) alignment /= 2;
  const int64_t all_batches = batches_from(alignment);
  const int batch_bytes = needs.arrays * kBatchChunks * kChunkBytes;
  const int max_block = std::min({knobs.max_block.value_or(choice.max_block), needs.max_block,
                                  device.shared_bytes / batch_bytes}) /
                        kWarp * kWarp;
  int64_t threads = ceil_div(all_batches, knobs.batches.value_or(choice.batches));
  if (choice.whole_blocks && 2 * threads > max_block)
    threads = (threads + max_block / 2) / max_block * max_block;

  // Few rows fill the GPU only if each has more threads, and fewer than a cache line's worth waste
  // it.
  const int64_t filling = ceil_div(int64_t{device.multiprocessors} * kMaxStagedBlock, rows);
  threads = std::min(all_batches, std::max<int64_t>({threads, filling, kLineChunks}));
  if (needs.reduces_rows) threads = std::min<int64_t>(threads, max_block * device.max_cluster);
  const RowThreads per_row = spread_row(
      threads, max_block, needs.reduces_rows ? device.max_cluster : 1, rows, kMinStagedThreads);
  const int batches = ceil_div(all_batches, int64_t{per_row.threads} * per_row.blocks);
  const int room = device.shared_bytes / (per_row.block_threads() * batch_bytes);
  const int stages = needs.revisits && batches <= room
                         ? batches
                         : std::min({knobs.stages.value_or(choice.stages), batches, room});
  return {rows, width, per_row, alignment, batches, stages, needs.arrays};
}

}  // namespace

StagedRows softmax_rows(const LogitRows& logits, SoftmaxPasses passes, const Planner& planner) {
  StagedNeeds needs = {planner.dtypes.chunk(), passes.arrays, passes.measures, passes.revisits,
                       passes.max_block};
  const int64_t row_batches = ceil_div(logits.classes, needs.chunk * kBatchChunks);
  StagedChoice choice = {.batches = 2, .max_block = 128};
  if (passes.revisits && passes.arrays > 1) {
    // Four batches make up for a thread's reductions, and whole blocks load the four schedulers
    // evenly.
    int batches = 4, max_block = passes.max_block;
    if (passes.bound_by_instructions && row_batches > 4 * 256) {
      // Reading again costs little here, so a cluster is a power of two, with up to seven batches.
      const int64_t blocks = std::bit_floor<uint64_t>(row_batches / (7 * 128));
      batches = ceil_div(row_batches, blocks * 256);
    } else if (row_batches > 5 * 256 && row_batches <= 8 * 256) {
      max_block = 128;  // A second large block would be half idle.
    }
    // Keeping more than lets two blocks share a multiprocessor is slower than reading it again.
    const int block = row_batches <= 4 * 128 ? 128 : max_block;
    const int stage_bytes = block * passes.arrays * kBatchChunks * kChunkBytes;
    choice = {.batches = batches,
              .max_block = max_block,
              .whole_blocks = true,
              .stages = std::clamp(planner.device.shared_bytes / 2 / stage_bytes, 2, 4)};
    needs.revisits = false;
  } else if (passes.revisits) {
    // Small blocks overlap their phases best, as long as a cluster of them holds the row.
    choice.max_block = row_batches <= 2 * 128 * kMaxCluster   ? 128
                       : row_batches <= 4 * 256 * kMaxCluster ? 256
                                                              : 512;
    choice.batches = choice.max_block == 256 ? 4 : 2;
  } else if (passes.measures) {
    // Up to 128 threads for a row measured fastest, unless they leave a second wave half empty.
    const int threads = logits.rows < 16 * planner.device.multiprocessors ? 256 : 128;
    choice.batches = std::clamp<int64_t>(ceil_div(row_batches, threads), 2, 32);
    choice.max_block = 256;
  }
  return staged_rows(logits.rows, logits.classes, needs, choice, planner);
}

StagedRows staged_rows(const Sparsemax& problem, const Planner& planner) {
  const StagedNeeds needs = {planner.dtypes.chunk(), problem.d_y ? 2 : 1, true, true};
  // The forward pass on 16-bit data is bound by instructions, and a lone warp needs no barriers.
  const int64_t warp_batches =
      ceil_div(chunks_per_row(problem.width, needs.chunk), kBatchChunks * kWarp);
  const bool one_warp = !problem.d_y && needs.chunk == 8 && warp_batches <= 5;
  return staged_rows(problem.rows, problem.width, needs,
                     {one_warp ? std::max<int>(warp_batches, 2) : 2, 256}, planner);
}

// Cross-entropy on a middle axis.

// Enough threads to fill the GPU. With the gradient, more may leave so few positions under way that
// the second read comes from the L2 cache.
SplitColumns split_columns(const CrossEntropy& loss, const Planner& planner) {
  constexpr int64_t kEnoughThreads = 1 << 16, kCachedBytesPerRank = 128, kMostForCache = 32;
  const int64_t for_cache = loss.classes * bytes_of(loss.logits.dtype) / kCachedBytesPerRank;
  const bool caches = loss.forward && loss.d_logits && for_cache <= kMostForCache;
  const int64_t ranks =
      std::clamp<int64_t>(std::max(kEnoughThreads / loss.positions(), caches ? for_cache : 1), 1,
                          ceil_div(loss.classes, 2 * cross_entropy::kLongBatch));
  const bool few_blocks = loss.positions() / kWarp < planner.device.multiprocessors * 3 / 4;
  return {planner.knobs.ranks.value_or(ranks), few_blocks ? 4 : 5};
}

// If the threads are too few to keep the memory busy, each needs many loads under way.
int class_batch(const CrossEntropy& loss, const Planner& planner) {
  using namespace cross_entropy;
  const bool few = loss.positions() < 1 << 19, ragged = loss.inner % 4 != 0;
  const bool deep = few ? loss.classes > 2 * kShortBatch : ragged && loss.classes > kLongBatch;
  return planner.knobs.elements.value_or(deep ? kLongBatch : few ? kShortBatch : kPair);
}

// Adding up the blocks' sums counts for more the shorter the rows are.
int total_iterations(const CrossEntropy& loss, int64_t tiles, const Planner& planner) {
  const int fewest = loss.classes <= cross_entropy::kShortBatch && tiles >= 1 << 11 ? 3 : 1;
  return planner.knobs.iterations.value_or(std::max<int64_t>(ceil_div(tiles, 1 << 13), fewest));
}

// Tensor-core tiles.

int64_t tile_rows_together(const LinearSoftmax& problem, const Planner& planner) {
  // They are read again for each tile of classes, so they should stay in the L2 cache.
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t tiles = ceil_div(problem.rows, kLinearTileRows);
  const int64_t most = std::max<int64_t>(kCachedBytes / (kLinearTileRows * problem.width * 2), 1);
  return ceil_div(tiles, ceil_div(tiles, planner.knobs.batches.value_or(most)));
}

}  // namespace jax_norms::tuning
