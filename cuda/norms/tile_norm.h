// Norms whose statistics belong to channels: group, instance and batch norm, and layer and RMS
// norm over a middle axis.
//
// The data is [groups, samples, before, channels, after]. Each sample has statistics for every set
// of `set_channels` neighbouring channels, over `before` and `after`.
// Batch norm has one sample. A norm over a middle axis has that axis as `before`, and all that
// follows it as channels.
#pragma once

#include <numeric>

#include "common/column_sums.h"
#include "common/scratch.h"
#include "common/tiling.h"
#include "norms/affine.h"

namespace jax_norms {

struct SetsShape {
  int64_t groups, samples, before, channels, after;
  int64_t set_channels = 1;
  bool parameters_on_before = false;  // Rather than on the channels. `after` is then 1.

  SlabsShape slabs() const {
    if (after == 1) return {groups * samples, before, channels, true};
    return {groups * samples * before, after, channels, false};
  }
  ColumnsShape columns() const { return {groups, samples, before, channels}; }
  __host__ __device__ int64_t slabs_per_sample() const { return after == 1 ? 1 : before; }
  __host__ __device__ int64_t set_size() const { return before * set_channels * after; }
  int64_t statistics() const { return groups * samples * channels; }
};

// Statistics that a pass is given, with a vector for each sample. `var` stands in for `rstd`.
struct GivenStatistics {
  Parameter rstd, var, pivot, offset;
};

struct TileNorm {
  SetsShape shape;
  bool centered = true;
  // Whether a collective's kernels may hold multiprocessors meanwhile. Blocks must then not wait
  // for each other, since not all of them may be resident.
  bool beside_collectives = false;
  double epsilon;
  Affine affine;
  GivenStatistics given;
  Array x;
  // After `in_whole_chunks`, each entry of the vectors serves `repeats` neighbouring channels, or
  // comes again after every `period` channels, `folds` times in all.
  Divisor repeats{1}, period{1};
  int folds = 1;
  // A set's statistics are stored once, or once for each of its channels.
  int statistic_copies = 1;
  Divisor by_set_channels{1};

  __host__ __device__ int64_t set_of(int64_t channel) const {
    return by_set_channels.value() > 1 ? by_set_channels.quotient(channel) : channel;
  }

  // For batch norm, where only training has an offset.
  bool just_measured() const { return static_cast<bool>(given.offset.values); }

  // The shape of a summing pass's results: the folds of a part count as more parts.
  SetsShape unfolded() const {
    SetsShape result = shape;
    result.before *= folds;
    result.channels /= folds;
    return result;
  }

  // Where a channel's statistics start among those of its sample.
  __host__ __device__ int64_t statistic_of(int64_t channel) const {
    return set_of(channel) * statistic_copies;
  }
};

// Short rows that are not whole chunks move slowly, but batch norm can join them into longer ones.
// This restates such a problem with channels last: each position on `after` becomes a channel, or
// a few positions on `before` share a row.
template <typename Norm>
std::optional<Norm> in_whole_chunks(Norm norm) {
  constexpr int64_t kChunk = kChunkBytes / 2, kLongestRow = 2048, kFewestRows = 16;
  const SetsShape shape = norm.shape;
  const int64_t row = shape.after == 1 ? shape.channels : shape.after;
  const int64_t folds = shape.after == 1 ? kChunk / std::gcd(row, kChunk) : 1;
  const int64_t channels = folds * shape.channels * shape.after;
  const bool ragged = row * bytes_of(norm.x.dtype) % kChunkBytes != 0;
  if (shape.samples > 1 || shape.set_channels > 1 || shape.parameters_on_before || !ragged ||
      row > kLongestRow || shape.before % folds != 0 || shape.before / folds < kFewestRows ||
      channels % kChunk != 0 || channels >> 31) {
    return std::nullopt;
  }
  norm.shape = {shape.groups, 1, shape.before / folds, channels, 1, shape.after};
  norm.repeats = Divisor(shape.after);
  norm.period = Divisor(shape.channels);
  norm.folds = folds;
  return norm;
}

// The parts that a summing pass over `joined` may have, in the scratch memory of `shape`. It is 0
// if they would be too few to occupy a GPU.
inline int64_t parts_for_joined(SetsShape shape, SetsShape joined) {
  constexpr int64_t kTileChannels = 512, kFewestBlocks = 96, kShortPart = 64;
  const int64_t room = shape.slabs_per_sample() * max_summing_parts(shape.slabs()) * shape.channels;
  const int64_t parts = room / joined.channels;
  const int64_t tiles = shape.groups * ceil_div(joined.channels, kTileChannels);
  return parts * tiles >= kFewestBlocks || parts * kShortPart >= joined.before ? parts : 0;
}

struct TileNormForward : TileNorm {
  Array y;
  Statistics statistics;
  Array var;
};

// d_x = rstd * scale * g + slope * normalized + intercept, where g is the cotangent of the
// activation's input. The last two terms are what flows back through the statistics.
struct TileNormBackward : TileNorm {
  Parameter slope, intercept;
  Array d_y, d_x;
  Array d_scale, d_bias;
};

struct TileNormForwardScratch {
  TileNormForwardScratch(Scratch& scratch, SetsShape shape, DType compute) {
    const SlabsShape slabs = shape.slabs();
    parts = scratch.take(slabs.slabs * max_summing_parts(slabs) * shape.channels * 4, compute);
    for (Array* array : {&spare.rstd, &spare.pivot, &spare.offset}) {
      *array = scratch.take(shape.statistics(), compute);
    }
  }

  Array parts;       // The Moments of each block's part of each channel.
  Statistics spare;  // For those that are not results.
};

struct TileTrainScratch {
  TileTrainScratch(Scratch& scratch, SetsShape shape, DType compute)
      : spare_var(scratch.take(shape.statistics(), compute)),
        for_measuring(scratch),
        spare(TileNormForwardScratch(scratch, shape, compute).spare) {}

  Array spare_var;
  Scratch for_measuring;
  Statistics spare;
};

struct TileNormBackwardScratch {
  TileNormBackwardScratch(Scratch& scratch, SetsShape shape, DType compute) {
    const SlabsShape slabs = shape.slabs();
    const int64_t tiles = ceil_div(shape.channels, kMinLaneChannels);
    for (int i = 0; i < 2; ++i) {
      parts[i] = scratch.take(slabs.slabs * max_summing_parts(slabs) * shape.channels, compute);
      sums[i] = scratch.take(shape.statistics(), compute);
      terms[i] = scratch.take(shape.statistics(), compute);
      by_tile[i] =
          scratch.take(shape.parameters_on_before * slabs.slabs * tiles * shape.before, compute);
    }
  }

  // Each pair is for g * normalized, then for g.
  Array parts[2];    // Sums over each block's part of each channel.
  Array sums[2];     // Sums over each sample.
  Array terms[2];    // The slope and the intercept.
  Array by_tile[2];  // Sums over each tile's channels, for parameters on `before`.
};

// Where a launch leaves each sample's sums of g * normalized and of g, [samples, channels]. They
// are null if nobody needs them, and the parameters' gradients themselves if a group has one
// sample.
struct SampleSums {
  SampleSums(const TileNormBackward& norm, const TileNormBackwardScratch& scratch) {
    const Array totals[] = {norm.d_scale, norm.d_bias};
    for (int i = 0; i < 2; ++i)
      arrays[i] = totals[i] && norm.shape.samples > 1 ? scratch.sums[i] : totals[i];
  }

  void add_up(const TileNormBackward& norm, cudaStream_t stream) const {
    const SetsShape& shape = norm.shape;
    if (shape.samples == 1) return;
    sum_columns({shape.groups, shape.samples, shape.channels}, {arrays[0], norm.d_scale},
                {arrays[1], norm.d_bias}, stream);
  }

  Array arrays[2];
};

// For parameters on `before`: launches a kernel whose squads each leave their sums for those, and
// adds them up.
template <typename Plan, typename Kernel>
void launch_summing_squads(const Plan& plan, Kernel kernel, const TileNormBackward& norm,
                           const TileNormBackwardScratch& scratch, cudaStream_t stream) {
  const Array products = norm.d_scale ? scratch.by_tile[0] : Array();
  const Array sums = norm.d_bias ? scratch.by_tile[1] : Array();
  plan.launch(kernel, stream, norm, products, sums);
  sum_columns({norm.shape.groups, plan.squads.value(), norm.shape.before}, {products, norm.d_scale},
              {sums, norm.d_bias}, stream);
}

// Measures the statistics, and normalizes with them unless `y` is null.
void tile_norm_forward(const TileNormForward& norm, Scratch scratch, cudaStream_t stream);
void tile_norm_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream);

// The same for batch norm, which has `var` in place of `rstd`.
void tile_train_forward(TileNormForward norm, Scratch scratch, cudaStream_t stream);
void tile_train_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream);

// Batch norm with statistics, slope and intercept that are given.
void tile_apply_forward(const TileNormForward& norm, cudaStream_t stream);
void tile_apply_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream);

// Whether the statistics are given, are measured, or are measured as in tile_train_forward.
enum class SmallJob { kApply, kMeasure, kTrain };

// These do the same as the above if the problem suits them, and say whether it did.
bool small_tile_forward(const TileNormForward& norm, SmallJob job, cudaStream_t stream);
bool small_batch_backward(const TileNormBackward& norm, SmallJob job, cudaStream_t stream);
bool small_column_backward(const TileNormBackward& norm, cudaStream_t stream);
bool few_rows_forward(const TileNormForward& norm, cudaStream_t stream);
bool direct_apply_forward(const TileNormForward& norm, cudaStream_t stream);
bool whole_set_forward(const TileNormForward& norm, cudaStream_t stream);
bool whole_set_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                        cudaStream_t stream);
bool band_forward(const TileNormForward& norm, cudaStream_t stream);
bool band_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                   cudaStream_t stream);
bool strip_forward(const TileNormForward& norm, cudaStream_t stream);
bool strip_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                    cudaStream_t stream);
bool crew_forward(const TileNormForward& norm, Scratch scratch, cudaStream_t stream);
bool crew_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream);

}  // namespace jax_norms
