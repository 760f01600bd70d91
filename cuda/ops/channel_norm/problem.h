// Norms whose statistics belong to channels: group, instance and batch norm, and layer and RMS
// norm over a middle axis.
//
// The data is [segments, samples, before, channels, after]. Each sample has statistics for every
// group of `group_channels` neighbouring channels, over `before` and `after`. Batch norm has one
// sample. A norm over a middle axis has that axis as `before`, and all that follows it as channels.
#pragma once

#include "layouts/channel_tiles.h"
#include "ops/norm/affine.h"
#include "plan/plan.h"

namespace jax_norms {

// Each is also a feature, so a family lists those that it does. Training measures the statistics,
// and normalizes with them unless `y` is null. Applying is given them.
enum class Job { kGroupNorm, kMiddleAxis, kBatchTraining, kBatchApply };

inline const char* feature(Job job) {
  constexpr const char* kNames[] = {"group_norm", "middle_axis", "batch_training", "batch_apply"};
  return kNames[static_cast<int>(job)];
}

// What every family handles, in the jobs that have it.
constexpr Features kChannelNormCommon =
    "x epsilon centered set_channels scale scale_offset bias activation rstd var mean pivot offset "
    "slope intercept y d_y d_x d_scale d_bias";

struct ChannelsShape {
  int64_t segments, samples, before, channels, after;
  int64_t group_channels = 1;
  bool parameters_on_before = false;  // Rather than on the channels. `after` is then 1.

  MatricesShape matrices() const {
    if (after == 1) return {segments * samples, before, channels, true};
    return {segments * samples * before, after, channels, false};
  }
  ColumnsShape columns() const { return {segments, samples, before, channels}; }
  __host__ __device__ int64_t matrices_per_sample() const { return after == 1 ? 1 : before; }
  __host__ __device__ int64_t group_size() const { return before * group_channels * after; }
  int64_t statistics() const { return segments * samples * channels; }
  int64_t groups() const { return statistics() / group_channels; }
  int64_t elements() const { return groups() * group_size(); }
};

// Statistics that a pass is given, with a vector for each sample. `var` stands in for `rstd`.
struct GivenStatistics {
  Parameter rstd, var, pivot, offset;
};

struct ChannelNorm {
  ChannelsShape shape;
  Job job;
  bool centered = true;
  double epsilon;
  Affine affine;
  GivenStatistics given;
  Array x;
  // After `tuning::join_rows`, each entry of the vectors serves `repeats` neighbouring channels, or
  // comes again after every `period` channels, `folds` times in all.
  Divisor repeats{1}, period{1};
  int folds = 1;
  Divisor by_group_channels{1};

  __host__ __device__ int64_t group_of(int64_t channel) const {
    return by_group_channels.value() > 1 ? by_group_channels.quotient(channel) : channel;
  }

  // For batch norm, where only training has an offset.
  bool just_measured() const { return static_cast<bool>(given.offset.values); }

  bool joined() const { return repeats.value() > 1 || folds > 1; }
};

struct ChannelNormForward : ChannelNorm {
  Array y;
  Statistics statistics;
  Array var;
  Array residual;  // Added before the activation.
};

// d_x = rstd * scale * g + slope * normalized + intercept, where g is the cotangent of the
// activation's input. The last two terms are what flows back through the statistics.
struct ChannelNormBackward : ChannelNorm {
  Parameter slope, intercept;
  Array d_y, d_x;
  Array d_scale, d_bias;
  // After a residual, the activation's slope comes from one of these: from `y` for ReLU, and
  // otherwise from `residual`.
  Array y_or_residual;
  Array d_residual;  // It is g.

  int arrays() const { return 2 + !!y_or_residual; }
};

struct ChannelNormForwardScratch {
  ChannelNormForwardScratch(Scratch& scratch, ChannelsShape shape, DType compute) {
    const MatricesShape matrices = shape.matrices();
    parts =
        scratch.take(matrices.matrices * max_summing_parts(matrices) * shape.channels * 4, compute);
    for (Array* array : {&spare.rstd, &spare.pivot, &spare.offset}) {
      *array = scratch.take(shape.statistics(), compute);
    }
  }

  Array parts;       // The Moments of each block's part of each channel.
  Statistics spare;  // For those that are not results.
};

struct ChannelNormBackwardScratch {
  ChannelNormBackwardScratch(Scratch& scratch, ChannelsShape shape, DType compute) {
    const MatricesShape matrices = shape.matrices();
    const int64_t tiles = ceil_div(shape.channels, kMinLaneChannels);
    for (int i = 0; i < 2; ++i) {
      parts[i] =
          scratch.take(matrices.matrices * max_summing_parts(matrices) * shape.channels, compute);
      sums[i] = scratch.take(shape.statistics(), compute);
      terms[i] = scratch.take(shape.statistics(), compute);
      by_tile[i] = scratch.take(
          shape.parameters_on_before * matrices.matrices * tiles * shape.before, compute);
    }
  }

  // Each pair is for g * normalized, then for g.
  Array parts[2];    // Sums over each block's part of each channel.
  Array sums[2];     // Sums over each sample.
  Array terms[2];    // The slope and the intercept.
  Array by_tile[2];  // Sums over each tile's channels, for parameters on `before`.
};

namespace channel_norm {

extern const Family<ChannelNormForward> kFewRows, kElementwise, kGroupInRegistersForward,
    kLowLatencyForward, kRowTilesForward, kColumnTilesForward, kCooperativeForward,
    kResidentForward, kStreamedForward;
extern const Family<ChannelNormBackward> kGroupInRegistersBackward, kLowLatencyBackward,
    kRowTilesBackward, kColumnTilesBackward, kCooperativeBackward, kResidentBackward,
    kStreamedBackward;

// Of kLowLatency: a thread's elements, if more than one, and a block's.
constexpr int kFewOwn = 4, kManyOwn = 16, kMaxLowLatencyElements = 4096;

}  // namespace channel_norm
}  // namespace jax_norms
