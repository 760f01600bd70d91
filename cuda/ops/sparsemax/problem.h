// The Euclidean projection of each row of [rows, width] onto the simplex.
#pragma once

#include "plan/plan.h"

namespace jax_norms {

// All arrays have one dtype. The forward pass has no `d_y`.
struct Sparsemax {
  int64_t rows, width;
  Array input;  // x forward, y backward.
  Array d_y;
  Array output;  // y forward, d_x backward.
};

namespace sparsemax {
extern const Family<Sparsemax> kStagedRows;
}

}  // namespace jax_norms
