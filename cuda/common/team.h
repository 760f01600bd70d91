// A team is the set of threads that share one row: part of a warp, a block, or several blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/array.h"

namespace jax_norms {

constexpr int kWarp = 32;
constexpr int kMaxCluster = 8;  // The largest that every GPU with clusters can run.
constexpr int kMinTeam = 4;

struct TeamShape {
  int threads;     // In each block: a power of two up to a warp, or whole warps.
  int per_block;   // More than one only for teams within a warp.
  int blocks;      // Blocks that share a row.
  bool clustered;  // Whether those blocks reduce together. If not, each reduces its own part.
  int member_bits = std::bit_width(static_cast<unsigned>(threads - 1));

  __host__ __device__ int block_threads() const { return threads * per_block; }
  int cluster() const { return clustered ? blocks : 1; }
};

// The smallest team with at least `threads` members and at most `max_block` in a block. Teams
// within a warp have at least `fewest` members, and share a block unless `rows` is too few.
inline TeamShape shape_team(int64_t threads, int max_block, int max_cluster, int64_t rows,
                            int fewest = kMinTeam) {
  constexpr int kPackedBlock = 128;
  if (threads <= kWarp) {
    const int lanes = std::bit_ceil(static_cast<unsigned>(std::max<int64_t>(threads, fewest)));
    const int64_t block = std::min<int64_t>(kPackedBlock, rows * lanes);
    return {lanes, static_cast<int>(round_up(block, kWarp) / lanes), 1, false};
  }
  const int blocks = ceil_div(threads, std::max(max_block / kWarp, 2) * kWarp);
  const int block_threads = std::max<int>(round_up(ceil_div(threads, blocks), kWarp), 2 * kWarp);
  return {block_threads, 1, blocks, blocks > 1 && blocks <= max_cluster};
}

// One team that fills its block.
inline TeamShape whole_block(int64_t threads, int most) {
  return {static_cast<int>(std::min<int64_t>(round_up(threads, kWarp), most)), 1, 1, false};
}

// The most chunks that any row of a dense array touches. Unless the width is a whole number of
// chunks, rows start part-way into one. Counting may start at a multiple of `alignment` elements.
inline int64_t chunks_per_row(int64_t width, int chunk, int alignment = 0) {
  alignment = std::max(alignment, chunk);
  return ceil_div(width + alignment - std::min<int64_t>(width & -width, alignment), chunk);
}

}  // namespace jax_norms
