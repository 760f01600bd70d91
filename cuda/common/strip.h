// Plans strips of [groups, samples, rows, columns]: all rows of as many neighbouring columns as
// give each lane of a warp one 4-byte word. Words count across samples, so any number of columns
// fills the lanes. A squad, which is a block or a cluster, keeps one strip after another in shared
// memory, and each of its warps has the same rows throughout.
#pragma once

#include <cstdint>
#include <optional>

#include "common/array.h"
#include "common/device.h"
#include "common/divisor.h"
#include "common/team.h"

namespace jax_norms {

constexpr int kMaxStripBlock = 384;
constexpr int kWordBytes = 4;
constexpr int kSectorWords = 8;
constexpr int kStripBatch = 8;  // Rows that a warp fetches together.
constexpr int kStripBatchBytes = kStripBatch * kWarp * kWordBytes;

// A batch's room in shared memory, with its rows' entries.
constexpr int strip_stage_bytes(int arrays, int row_fields) {
  return round_up(arrays * kStripBatchBytes + row_fields * kStripBatch * sizeof(float), 128);
}

struct StripNeeds {
  const char* name;  // For `tuned`.
  const void* kernel;
  int word_columns;
  int arrays;      // Arrays fetched for each batch.
  int row_fields;  // Values for each row that a warp keeps in shared memory.
};

struct Strips {
  int64_t groups;
  int samples, rows, columns;
  uint32_t group_words, group_strips;  // In one row.
  // Words from one strip to the next. Less than a warp makes them overlap.
  int advance;
  // Whether a strip writes the sectors that start in its words, rather than its words.
  bool whole_sectors;
  int copy_words;  // The most that the alignment of the rows lets one copy move.
  int batches;     // For each warp.
  int warps, shared_bytes;
  Divisor row_words;
  Divisor blocks;  // In a squad.
  Divisor squads;  // For each group: at most one for each kWarp columns of a sample, rounded up.

  BlockShape block() const {
    return {warps * kWarp, shared_bytes, static_cast<int>(blocks.value())};
  }

  // The kernel's parameters are a Strips, then `arguments`.
  template <typename... Arguments>
  void launch(void (*kernel)(Strips, Arguments...), cudaStream_t stream,
              Arguments... arguments) const {
    jax_norms::launch(kernel, groups * squads.value() * blocks.value(), block(), stream, *this,
                      arguments...);
  }
};

// Strips, if they suit the shape and fit the GPU.
std::optional<Strips> plan_strips(ColumnsShape shape, StripNeeds needs);

}  // namespace jax_norms
