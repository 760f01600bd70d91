// One thread's part in a Stream.
#pragma once

#include "common/row_stream.h"
#include "common/staging.cuh"

namespace jax_norms {

template <typename F>
class RowStreamer {
 public:
  using Real = typename F::Real;
  using Run = ChunkRun<F, kBatchChunks>;
  static constexpr int kCount = Run::kCount;
  using Values = Real[kCount];

  struct Batch {
    // Of the first element, counted from the start of the chunk in which the row starts.
    uint32_t position;
    int stage;
    Run run;
  };

  __device__ explicit RowStreamer(const Stream& stream)
      : place(stream.team),
        row(int64_t{place.squad} * stream.team.per_block + place.team),
        exists(row < stream.rows),
        stream_(stream) {
    const int64_t start = row * stream.width;
    phase_ = static_cast<uint32_t>(start) % F::kChunk;
    origin_ = start - phase_;
    end_ = phase_ + stream.width;
    const uint32_t batch_span = spacing() * kBatchChunks;
    const uint32_t block_start = place.block * stream.batches * batch_span;
    first_position_ = block_start + place.member * F::kChunk;
    batches_ = exists ? stream.batches : 0;
  }

  // Starts the first loads of a pass. `fetch(batch)` calls this class's `fetch`.
  template <typename Fetch>
  __device__ __forceinline__ void start(Fetch fetch) const {
#pragma unroll 1
    for (int i = 0; i < min(stream_.stages, batches_); ++i) prefetch(fetch, i, i);
  }

  // Starts another pass, which loads nothing if the row was kept.
  template <typename Fetch>
  __device__ __forceinline__ void restart(Fetch fetch) const {
    if (stream_.stages < batches_) start(fetch);
  }

  // Calls `visit(batch)` for each batch, once what `fetch` asked for has arrived. Teams in a warp
  // may differ in whether they call this, so `visit` must not reduce.
  template <typename Fetch, typename Visit>
  __device__ __forceinline__ void for_each_batch(Fetch fetch, Visit visit) const {
    int stage = 0;
#pragma unroll 1
    for (int i = 0; i < batches_; ++i) {
      await_copies(min(stream_.stages, batches_ - i) - 1);
      visit(batch_at(i, stage));
      if (i + stream_.stages < batches_) prefetch(fetch, i + stream_.stages, stage);
      stage = stage + 1 == stream_.stages ? 0 : stage + 1;
    }
  }

  __device__ __forceinline__ void fetch(const Batch& batch, int which, Array array) const {
    slots_.fetch(slot(batch, which), array, batch.run);
  }

  // Values outside the row are `filler`.
  __device__ __forceinline__ void read(const Batch& batch, int which, Array array, Real filler,
                                       Values& values) const {
    slots_.read(slot(batch, which), array, batch.run, filler, values);
  }

  __device__ __forceinline__ void store_zeros(Array array) const {
    const Bits zeros[kBatchChunks] = {};
#pragma unroll 1
    for (int i = 0; i < batches_; ++i) batch_at(i, 0).run.store_bits(array, zeros);
  }

  // Calls `function(value)` on the value in `column`, if this batch has it.
  template <typename Function>
  __device__ __forceinline__ void at_column(const Batch& batch, uint32_t column, Values& values,
                                            Function function) const {
    const uint32_t distance = column + phase_ - batch.position;
    if (distance >= kBatchChunks * spacing()) return;
#pragma unroll
    for (int c = 0; c < kBatchChunks; ++c) {
      const uint32_t within = distance - c * spacing();
      if (within >= F::kChunk) continue;
#pragma unroll
      for (int i = 0; i < F::kChunk; ++i) {
        if (i == within) function(values[c * F::kChunk + i]);
      }
    }
  }

  const TeamPlace place;
  const int64_t row;
  const bool exists;  // The last block may have more teams than rows.

 private:
  __device__ uint32_t spacing() const { return stream_.team.threads * F::kChunk; }

  __device__ __forceinline__ Batch batch_at(int index, int stage) const {
    const uint32_t position = first_position_ + index * kBatchChunks * spacing();
    return {position, stage, Run::at(origin_, position, spacing(), phase_, end_)};
  }

  template <typename Fetch>
  __device__ __forceinline__ void prefetch(Fetch fetch, int index, int stage) const {
    fetch(batch_at(index, stage));
    commit_copies();
  }

  __device__ int slot(const Batch& batch, int which) const {
    return which * stream_.stages + batch.stage;
  }

  const Stream& stream_;
  const Slots<F, kBatchChunks> slots_;
  int64_t origin_;
  uint32_t phase_, end_, first_position_;
  int batches_;
};

}  // namespace jax_norms
