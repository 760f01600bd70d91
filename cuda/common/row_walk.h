// Plans a walk: teams that stay on the GPU and take row after row of an array [groups, rows,
// width]. A thread meets the same columns in every row, so it keeps their parameters and sums
// in registers.
#pragma once

#include <cstdint>

#include "common/device.h"
#include "common/team.h"

namespace jax_norms {

struct RowsShape {
  int64_t groups, rows, width;
};

// The free choices of a walk. `tuned` can override each.
struct WalkChoices {
  int elements;   // Columns per thread.
  int max_block;  // Wider rows are shared by several blocks.
  int stages;     // Rows in each thread's prefetch ring.
  int waves;      // Blocks launched for each one that the GPU can hold.
};

WalkChoices tuned(const char* kernel, WalkChoices chosen);

// What a kernel needs of its walk.
struct WalkNeeds {
  int chunk;
  int arrays;         // Arrays prefetched for each row.
  bool reduces_rows;  // If not, clusters are of no use.
  bool sums_columns;
};

struct Walk {
  RowsShape shape;
  TeamShape team;
  int squads;  // Sets of `team.blocks` blocks that work on each group.
  int stages;
  int arrays;
  int shared_bytes;

  int64_t blocks() const { return shape.groups * squads * team.blocks; }
  BlockShape block() const { return {team.block_threads(), shared_bytes, team.cluster()}; }
  // Whether a row's reduction has to go through global memory, between two launches.
  bool splits_rows() const { return team.blocks > 1 && !team.clustered; }
};

Walk plan_walk(const void* kernel, RowsShape shape, WalkChoices choices, WalkNeeds needs);

// The most squads that a walk which sums columns has for each group, on any GPU. Each writes one
// partial sum for every column.
int64_t max_summing_squads(RowsShape shape);

}  // namespace jax_norms
