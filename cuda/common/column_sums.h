// The last step of a deterministic sum: adds the partial sums that blocks left in scratch memory.
#pragma once

#include "common/array.h"
#include "common/row_walk.h"

namespace jax_norms {

struct ColumnSum {
  Array partials;  // [groups, rows, width], in the compute dtype.
  Array total;     // [groups, width]. Null skips this sum.
};

// For a width of 1, which gets a whole block: `partials` is [groups, tiles].
void sum_tiles(int64_t groups, int64_t tiles, Array partials, Array totals, cudaStream_t stream);

// Runs one or two sums of the same shape in one launch.
void sum_columns(RowsShape shape, ColumnSum first, ColumnSum second, cudaStream_t stream);

}  // namespace jax_norms
