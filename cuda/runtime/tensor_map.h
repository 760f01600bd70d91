// Tells Hopper's tensor memory accelerator how to move boxes of a bfloat16 matrix.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_norms {

// In shared memory, the 16-byte chunks of row r of a box are in the order of their index ^ r % 8.
constexpr int kBoxColumns = 64, kBoxRowBytes = 2 * kBoxColumns;

// A kernel's argument. Encoding it needs the driver, so a plan leaves that to the launch.
struct TensorMap {
  TensorMap(void* data, int64_t rows, int64_t columns, int box_rows)
      : data(data), rows(rows), columns(columns), box_rows(box_rows) {}

  CUtensorMap encoded = {};
  void* data;  // Null if the kernel does not use it.
  int64_t rows, columns;
  int box_rows;
};

void encode(TensorMap& map);

}  // namespace jax_norms
