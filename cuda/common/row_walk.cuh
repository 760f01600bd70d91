// One thread's part in a Walk.
//
// Accesses are aligned chunks whatever the width, so a row may start part-way into one. A team's
// rows lie a whole number of chunks apart, which keeps that phase, and each thread's columns,
// fixed.
#pragma once

#include "common/row_walk.h"
#include "common/staging.cuh"

namespace jax_norms {

template <typename F, int kElements>
class RowWalker {
 public:
  using Real = typename F::Real;
  static constexpr int kChunks = kElements / F::kChunk;
  using Run = ChunkRun<F, kChunks>;
  using Values = Real[kElements];

  struct Row {
    int64_t index;  // Counting across groups.
    bool exists;    // Teams in a block keep step, so some run past their last row.
    int stage;
    Run run;
  };

  __device__ explicit RowWalker(const Walk& walk) : place(walk.team), walk_(walk) {
    group = place.squad / walk.squads;
    const int64_t stride = row_stride(), first = first_row_of_block();
    steps_ = count_rows_from(first, stride);
    own_steps_ = steps_ - (first + place.team + (steps_ - 1) * stride >= walk.shape.rows);
    first_row_ = group * walk.shape.rows + first + place.team;
    first_column_ = block_start() + place.member * F::kChunk - phase_of(first_row_);
    mask_ = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      mask_ |= F::mask_at(first_column_ + c * spacing(), walk.shape.width) << c * F::kChunk;
    }
  }

  // Starts the first loads. `fetch(row)` calls this class's `fetch` functions.
  template <typename Fetch>
  __device__ __forceinline__ void start(Fetch fetch) const {
#pragma unroll 1
    for (int step = 0; step < max(walk_.stages - 1, 1); ++step) prefetch(fetch, step, step);
  }

  // Calls `visit(row)` for each row, once what `fetch` asked for has arrived.
  template <typename Fetch, typename Visit>
  __device__ __forceinline__ void for_each_row(Fetch fetch, Visit visit) const {
    const int ahead = walk_.stages - 1;
    int stage = 0, free_stage = ahead;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      if (step + ahead > 0) prefetch(fetch, step + ahead, free_stage);
      await_copies(ahead);
      visit(row_at(step, stage));
      free_stage = stage;
      stage = stage == ahead ? 0 : stage + 1;
    }
  }

  __device__ __forceinline__ void fetch(const Row& row, int which, Array array) const {
    slot(row, which).fetch(array, row.run);
  }

  // Values outside the row are 0.
  __device__ __forceinline__ void read(const Row& row, int which, Array array,
                                       Values& values) const {
    slot(row, which).read(array.dtype, values);
    row.run.fill_outside(values, 0);
  }

  // Prefetches up to kMinTeam arrays that hold one value for each row, a lane for each.
  // `source` is the array for this lane's `scalar_lane()`, or null.
  __device__ __forceinline__ void fetch_scalar(const Row& row, const Real* source) const {
    if (source) copy_async<sizeof(Real)>(scalar_slot(row), source + row.index);
  }

  __device__ int scalar_lane() const { return place.member % kWarp; }

  // The value that lane `which` fetched.
  __device__ __forceinline__ Real read_scalar(const Row& row, int which) const {
    const Real own = row.exists ? *scalar_slot(row) : 0;
    return __shfl_sync(~0u, own, which, min(walk_.team.threads, kWarp));
  }

  // Loads this thread's columns of its group's vector. Without one, they are all `absent`.
  __device__ __forceinline__ void load_columns(Parameter parameter, Real absent,
                                               Values& values) const {
    const int64_t first = group * parameter.group_stride + first_column_;
    const Real* from = parameter.values.as<Real>() + first;
    constexpr int kPerLoad = kChunkBytes / sizeof(Real);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const uint32_t mask = parameter.values ? F::chunk_mask(mask_, c) : 0;
      const Real* chunk = from + c * spacing();
      if (mask == F::kWholeChunk && first % kPerLoad == 0) {
#pragma unroll
        for (int i = 0; i < F::kChunk; i += kPerLoad) {
          const uint4 words = __ldg(reinterpret_cast<const uint4*>(chunk + i));
          memcpy(&values[c * F::kChunk + i], &words, kChunkBytes);
        }
      } else {
#pragma unroll
        for (int i = 0; i < F::kChunk; ++i) {
          values[c * F::kChunk + i] = mask >> i & 1 ? __ldg(chunk + i) : absent;
        }
      }
    }
  }

  // How many of the row's columns this block has.
  __device__ int block_columns() const {
    const int64_t start = block_start() - phase_of(first_row_);
    return max(min(start + block_span(), walk_.shape.width) - max(start, int64_t{0}), int64_t{0});
  }

  // Adds up the block's teams and writes this squad's row of `partials` [groups, squads, width].
  // The whole block calls it, after the last row.
  __device__ __forceinline__ void store_column_sums(const Values& sums, Real* partials) const {
    Real* shared = dynamic_shared<Real>();
    const int span = block_span();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const int position = i / F::kChunk * spacing() + place.member * F::kChunk + i % F::kChunk;
      shared[place.team * span + position] = sums[i];
    }
    __syncthreads();
    // Only teams that span the whole row share a block, and each has its own phase.
    const int64_t first_row = first_row_ - place.team;
    const int first_phase = phase_of(first_row), phase_step = phase_of(1);
    for (int position = threadIdx.x; position < span; position += blockDim.x) {
      const int64_t column = block_start() + position - first_phase;
      if (column < 0 || column >= walk_.shape.width) continue;
      Real sum = 0;
      for (int team = 0; team < walk_.team.per_block; ++team) {
        const int phase = (first_phase + team * phase_step) % F::kChunk;
        sum += shared[team * span + position - first_phase + phase];
      }
      partials[place.squad * walk_.shape.width + column] = sum;
    }
  }

  const TeamPlace place;
  uint32_t group;

 private:
  __device__ int spacing() const { return walk_.team.threads * F::kChunk; }
  __device__ int block_span() const { return walk_.team.threads * kElements; }
  __device__ int64_t block_start() const { return int64_t{place.block} * block_span(); }
  __device__ int row_stride() const { return walk_.squads * walk_.team.per_block; }

  __device__ int64_t first_row_of_block() const {
    return int64_t{place.squad - group * walk_.squads} * walk_.team.per_block;
  }

  __device__ int count_rows_from(int64_t first, int64_t stride) const {
    const int64_t left = walk_.shape.rows - first;
    return left <= stride ? 1 : ceil_div(left, stride);
  }

  __device__ int phase_of(int64_t row) const {
    return static_cast<uint32_t>(row) * static_cast<uint32_t>(walk_.shape.width) % F::kChunk;
  }

  __device__ __forceinline__ Row row_at(int step, int stage) const {
    const int64_t index = first_row_ + int64_t{step} * row_stride();
    const bool exists = step < own_steps_;
    const int64_t element = index * walk_.shape.width + first_column_;
    return {index, exists, stage, {element, spacing(), exists ? mask_ : 0}};
  }

  template <typename Fetch>
  __device__ __forceinline__ void prefetch(Fetch fetch, int step, int stage) const {
    if (step < own_steps_) fetch(row_at(step, stage));
    commit_copies();
  }

  __device__ Slot<F, kChunks> slot(const Row& row, int which) const {
    return Slot<F, kChunks>(row.stage * walk_.arrays + which);
  }

  __device__ Real* scalar_slot(const Row& row) const {
    Bits* past_chunks = dynamic_shared<Bits>() + walk_.stages * walk_.arrays * kChunks * blockDim.x;
    return reinterpret_cast<Real*>(past_chunks) + row.stage * blockDim.x + threadIdx.x;
  }

  const Walk& walk_;
  int64_t first_row_, first_column_;
  int steps_, own_steps_;
  uint32_t mask_;
};

}  // namespace jax_norms
