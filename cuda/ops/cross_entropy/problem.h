// Softmax cross-entropy over the middle axis of [rows, classes, inner].
#pragma once

#include "ops/softmax/logits.h"

namespace jax_norms {

// What the loss and its gradient need of one row's z. The parts of a row that lie
// on several devices can be merged from these.
struct SoftmaxStatistics {
  Array peak;    // max(z)
  Array others;  // The sum of exp(z - peak) without the label's term, whose 1 would swamp it.
  Array picked;  // z[label], or NaN if the label is not in the row.
  Array spread;  // sum(peak - z) / all_classes. Computed only for label smoothing.
};

// Forward, a launch writes the loss, the statistics and `d_logits`, each unless it is null. A row
// whose `d_loss` is 0 then has a gradient of 0, even if its loss is NaN. Backward, it writes
// `d_logits` from the statistics.
struct CrossEntropy : LogitRows {
  int64_t all_classes;  // Of the whole row, on all devices and without padding.
  double label_smoothing, z_loss;
  const int32_t* labels;
  Array d_loss;  // The cotangent of each row's loss.
  SoftmaxStatistics statistics;
  Array loss, d_logits;
  bool forward = true;

  // The usual case, which has kernels of its own with fewer registers and instructions.
  bool plain() const {
    return label_smoothing == 0 && softcap == 0 && temperature == 1 && !class_count;
  }
};

// Only the sum of `factor * d_loss * loss` over all rows. The factor is a scalar. Either may be
// null.
struct CrossEntropyTotal : CrossEntropy {
  Array factor, total;
};

// A block takes at least this many positions.
constexpr int64_t kMinTotalTile = 128;

struct CrossEntropyTotalScratch {
  CrossEntropyTotalScratch(Scratch& scratch, int64_t positions, DType compute)
      : partials(scratch.take(ceil_div(positions, kMinTotalTile), compute)) {}

  Array partials;  // The sum of each block's losses.
};

namespace cross_entropy {

extern const Family<CrossEntropy> kRowPerThread, kStagedRows, kSplitColumns, kColumnPerThread;
extern const Family<CrossEntropyTotal> kColumnPerThreadTotal;

// Classes that a thread loads together. A pair must be the whole row.
constexpr int kPair = 2, kShortBatch = 4, kLongBatch = 24;

}  // namespace cross_entropy
}  // namespace jax_norms
