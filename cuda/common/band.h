// Plans bands of [groups, samples, rows, columns] with few columns. A band is a run of whole rows
// of one sample, so it moves through shared memory in aligned chunks however short the rows are. A
// squad, which is a block or a cluster, takes one sample after another with a band for each block.
// Threads go down its columns or along its rows, whichever they must sum.
#pragma once

#include <optional>

#include "common/device.h"
#include "common/divisor.h"
#include "common/team.h"

namespace jax_norms {

constexpr int kMaxBandBlock = 512;
constexpr int kBandBatch = 8;  // Rows that a thread reads together.

struct BandNeeds {
  const char* name;  // For `tuned`.
  const void* kernel;
  int element_bytes;
  int arrays;                   // Arrays fetched for each band.
  int row_bytes, column_bytes;  // In the kernel's tables, for each row and each column.

  bool forward() const { return arrays == 1; }
};

struct Bands {
  int64_t groups;
  int samples, rows;
  int band_rows;        // Whole batches for every member. The last band may have fewer.
  int members;          // So many threads share a column, and take its rows in turn.
  int lane_bits;        // Of the threads that add up a column's sums.
  uint32_t band_bytes;  // The room for one array.
  // Offsets in shared memory, which starts with the arrays.
  uint32_t row_table, column_table, sum_slots;
  int threads, shared_bytes;
  Divisor columns;
  Divisor blocks;  // In a squad.
  Divisor squads;  // For each group: at most one for each sample.

  // The slots for a column's sums. An odd number keeps neighbouring columns in different banks.
  __host__ __device__ int column_slots() const { return members | 1; }

  BlockShape block() const { return {threads, shared_bytes, static_cast<int>(blocks.value())}; }

  // The kernel's parameters are a Bands, then `arguments`.
  template <typename... Arguments>
  void launch(void (*kernel)(Bands, Arguments...), cudaStream_t stream,
              Arguments... arguments) const {
    jax_norms::launch(kernel, groups * squads.value() * blocks.value(), block(), stream, *this,
                      arguments...);
  }
};

// Bands, if they suit the shape and fit the GPU.
std::optional<Bands> plan_bands(ColumnsShape shape, BandNeeds needs);

}  // namespace jax_norms
