// Layer and RMS norm over the last axis of [groups, rows, width], with an optional residual.
#pragma once

#include "common/array.h"
#include "common/row_walk.h"
#include "common/scratch.h"
#include "norms/affine.h"

namespace jax_norms {

struct RowNormForward {
  RowsShape shape;
  bool centered;  // Layer norm, rather than RMS norm.
  double epsilon;
  Affine affine;
  Array x, residual;
  Array y, total;
  Statistics statistics;

  // The usual RMS norm, which has kernels of its own with fewer registers and instructions.
  bool plain() const {
    return !centered && !affine.bias.values && affine.activation == Activation::kNone;
  }
};

struct RowNormBackward {
  RowsShape shape;
  bool centered;
  Affine affine;
  Statistics statistics;
  Array x;  // What was normalized: the total, if there was a residual.
  Array d_y, d_total;
  Array d_x, d_residual;  // The same values, each in its own dtype.
  Array d_scale, d_bias;
};

// A row too wide for a block or a cluster takes two passes, with a merge between them.
enum class Pass : int { kWhole, kMeasure, kApply };

// Such a row gives each block at least this many columns, on average.
constexpr int64_t kMinSplitColumns = 512;

inline int64_t max_row_parts(RowsShape shape) {
  return shape.width < 2 * kMinSplitColumns ? 0 : shape.width / kMinSplitColumns;
}

// The team that merges the parts of one row.
inline TeamShape plan_merge(const Walk& walk) {
  require(walk.team.blocks <= max_row_parts(walk.shape), "the launch plan splits rows too finely");
  return {walk.team.blocks > 256 ? 1024 : kWarp, 1, 1, false};
}

struct RowNormForwardScratch {
  RowNormForwardScratch(Scratch& scratch, RowsShape shape, DType compute)
      : parts(scratch.take(shape.groups * shape.rows * max_row_parts(shape) * 4, compute)) {}

  Array parts;  // The Moments of each block's part of each row.
};

struct RowNormBackwardScratch {
  RowNormBackwardScratch(Scratch& scratch, RowsShape shape, DType compute) {
    const int64_t squads = max_summing_squads(shape);
    const int64_t sums = squads > 1 ? shape.groups * squads * shape.width : 0;
    parts = scratch.take(shape.groups * shape.rows * max_row_parts(shape) * 2, compute);
    d_scale = scratch.take(sums, compute);
    d_bias = scratch.take(sums, compute);
  }

  Array parts;            // Two sums over each block's part of each row.
  Array d_scale, d_bias;  // Each squad's partial sums.
};

// These run the problem if it is narrow and regular enough, and say whether they did.
bool row_norm_forward_small(const RowNormForward& norm, cudaStream_t stream);
bool row_norm_backward_small(const RowNormBackward& norm, cudaStream_t stream);
bool row_norm_forward_direct(const RowNormForward& norm, cudaStream_t stream);

void row_norm_forward(const RowNormForward& norm, Scratch scratch, cudaStream_t stream);
void row_norm_backward(const RowNormBackward& norm, Scratch scratch, cudaStream_t stream);

}  // namespace jax_norms
