// What every op on a softmax is told about its logits.
#pragma once

#include "plan/plan.h"

namespace jax_norms {

// The softmax is over the middle axis of [rows, classes, inner], and of z = cap(logits) /
// temperature.
struct LogitRows {
  int64_t rows, classes, inner;
  double softcap;  // 0 for none.
  double temperature;
  Array logits;
  const uint8_t* selected;     // Null selects every row.
  const int32_t* class_count;  // For each row, where its padding starts. Null if there is none.

  __host__ __device__ int64_t positions() const { return rows * inner; }
};

}  // namespace jax_norms
