// The Euclidean projection of each row of [rows, width] onto the simplex.
#pragma once

#include "common/array.h"

namespace jax_norms {

// All arrays have one dtype. The forward pass has no `d_y`.
struct Sparsemax {
  int64_t rows, width;
  Array input;  // x forward, y backward.
  Array d_y;
  Array output;  // y forward, d_x backward.
};

void sparsemax(const Sparsemax& problem, cudaStream_t stream);

}  // namespace jax_norms
