// Layer and RMS norm over the last axis of [segments, rows, width], with an optional residual.
#pragma once

#include "layouts/persistent_rows.h"
#include "ops/norm/affine.h"
#include "plan/plan.h"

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

  bool reduces_rows() const { return d_x || d_residual; }
};

// A row too wide for a block or a cluster takes two passes, with a merge between them.
enum class Pass : int { kWhole, kMeasure, kApply };

// Such a row gives each block at least this many columns, on average.
constexpr int64_t kMinSplitColumns = 512;

inline int64_t max_row_parts(RowsShape shape) {
  return shape.width < 2 * kMinSplitColumns ? 0 : shape.width / kMinSplitColumns;
}

struct RowNormForwardScratch {
  RowNormForwardScratch(Scratch& scratch, RowsShape shape, DType compute)
      : parts(scratch.take(shape.segments * shape.rows * max_row_parts(shape) * 4, compute)) {}

  Array parts;  // The Moments of each block's part of each row.
};

struct RowNormBackwardScratch {
  RowNormBackwardScratch(Scratch& scratch, RowsShape shape, DType compute) {
    const int64_t workers = max_summing_workers(shape);
    const int64_t sums = workers > 1 ? shape.segments * workers * shape.width : 0;
    const int64_t count = shape.segments * shape.rows * max_row_parts(shape);
    parts[0] = parts[1] = scratch.take(2 * count, compute);
    if (parts[0]) parts[1].data = parts[0].as<char>() + count * bytes_of(compute);
    d_scale = scratch.take(sums, compute);
    d_bias = scratch.take(sums, compute);
  }

  Array parts[2];         // Two sums over each block's part of each row.
  Array d_scale, d_bias;  // Each worker's partial sums.
};

namespace row_norm {

extern const Family<RowNormForward> kLowLatencyForward, kRowInRegisters, kPersistentForward,
    kSplitForward;
extern const Family<RowNormBackward> kLowLatencyBackward, kPersistentBackward, kSplitBackward;

// The accesses in which the low-latency kernels move a row.
constexpr int64_t row_pieces(int64_t width, int chunk) {
  return width % chunk ? width : width / chunk;
}

constexpr int kMaxRegistersBlock = 512, kMaxRegisterChunks = 4;  // Of kRowInRegisters.

// The other instances of kRowInRegisters leave room for only one of the largest blocks.
constexpr bool is_light(bool plain, int chunk) { return plain || chunk == 4; }

}  // namespace row_norm
}  // namespace jax_norms
