// The softmax statistics of `hidden @ kernel + bias`, for bfloat16 matrices. The logits are in
// float32, and never reach memory.
#pragma once

#include "plan/plan.h"

namespace jax_norms::linear_softmax {

// The size of the tile of logits that one cluster computes at a time.
constexpr int kLinearTileRows = 256, kLinearTileClasses = 192;

// All stored exponentials of a row are relative to one offset, so that the backward products can
// use them as they are. The offset is only an estimate of the row's maximum, so the exponentials
// are also divided by 2^kOffsetBits, which leaves room for logits far above it.
constexpr int kOffsetBits = 56;

// Statistics of some classes of each row, in float32. With x for a logit after the softcap, a gap
// is (peak - x) / temperature. Only the first two are always present.
struct Statistics {
  float* peak;      // max(x), ignoring NaN. It is never -inf.
  float* others;    // sum(exp(-gap)) without the label's term. NaN if the row has NaN or +inf.
  float* moment;    // sum(exp(-gap) * gap), without the label's term too.
  float* mean;      // sum(x) / the row's number of classes
  int32_t* argmax;  // The key of ops/token_statistics/problem.h.
};

// The operands and the results of one call.
struct LinearSoftmax {
  int64_t rows, width, classes;
  double softcap, temperature;  // A softcap of 0 means none.
  bool nan_is_max;              // Whether `argmax` finds the first NaN.
  bool is_transposed;           // Whether `kernel` is stored as [classes, width].
  Array hidden, kernel;         // [rows, width] and [width, classes]
  const float* bias;            // [classes], or null.
  const int32_t* labels;        // A label that is out of range is ignored.
  const int32_t* class_count;   // Each row's number of classes before its padding, or null.
  Statistics statistics;        // Of each whole row.
  float* picked;                // The label's x, or -inf if the label is ignored.
  float* tile_peaks;            // [tiles of classes, rows]: each tile's peak, without the label.

  // For a gradient, a call stores one of two arrays [rows, classes]. Either buffer may have more
  // rows, which are not written. Both are typed as bfloat16, so that the gradient can overwrite
  // them.
  //
  // In bfloat16, exp((x - offset) / temperature) / 2^kOffsetBits times the softcap's derivative. It
  // is 0 at the label and in the padding. A row with NaN or +inf is all 0, and its offset is NaN.
  Array exponentials;
  float* offset;
  // In float16, each class's gap below its tile's peak. It is +inf at the label and in the padding.
  Array gaps;
};

struct LinearSoftmaxScratch {
  LinearSoftmaxScratch(Scratch& scratch, int64_t rows, int64_t classes) {
    const int64_t partials = ceil_div(classes, kLinearTileClasses) * rows;
    const auto take = [&](int64_t count) { return scratch.take(count, DType::kFloat32); };
    tiles = {nullptr, take(partials).as<float>(), take(partials).as<float>(),
             take(partials).as<float>(), take(partials).as<int32_t>()};
    recompute = take(2 * ceil_div(rows, kLinearTileRows)).as<uint64_t>();
  }

  Statistics tiles;     // [tiles of classes, rows], before the merge. The peaks are `tile_peaks`.
  uint64_t* recompute;  // For each row of tiles, whether its exponentials must be computed again.
};

// Turns stored exponentials or gaps into the logits' gradient, in place. Each row gets `at_label`
// at its label. Every other entry of a row that `rewrites` selects becomes
//   cotangent * (exp(-gap) * (factor + gap_factor * gap) - uniform) * the softcap's derivative,
// or 0 if the cotangent is 0. Stored exponentials already include that derivative, and take neither
// `gap_factor` nor `uniform`.
struct LogitsGradient {
  int64_t rows, classes;
  double softcap, temperature, uniform;
  Array stored;  // It may have more than `rows` rows, which are left as they are.
  const float *offset, *tile_peaks;  // The first comes with exponentials, the second with gaps.
  const int32_t* labels;
  const uint8_t* rewrites;  // Null selects every row.
  const float *peak, *cotangent, *factor, *at_label;
  const float* gap_factor;  // Null stands for 0.
  Array d_logits;           // It must alias `stored` unless every row is rewritten.
};

extern const Family<LinearSoftmax> kTensorCores;
extern const Family<LogitsGradient> kInPlace;

// The policy, which policy.cc defines.
Plan select(const LinearSoftmax& problem, Planner& planner);
Plan select(const LogitsGradient& problem, Planner& planner);

// Returns the number of rows of tiles in each band of the tile scheduler.
int64_t tile_rows_together(const LinearSoftmax& problem, const Planner& planner);

}  // namespace jax_norms::linear_softmax
