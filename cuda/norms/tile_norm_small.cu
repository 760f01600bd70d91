// The norms of tile_norm.h on inputs so small that only latency counts. A block takes one set, or a
// few that share their sectors, with an element or a few for each thread, and does without tables
// and staging.
#include "common/element.cuh"
#include "common/tuning.h"
#include "norms/moments.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxThreads = 1024;
// Elements for each thread, if not one. Many are only for sets with one entry of the parameters.
constexpr int kFewOwn = 4, kManyOwn = 16;
constexpr int kMaxElements = kMaxThreads * kFewOwn;  // In a block.

constexpr int kFewestBlocks = 32;  // Below this, more blocks beat fewer accesses.

template <int kOwn>
constexpr int kThreadBound = std::min(kMaxThreads, kMaxElements / kOwn);

struct SmallPlan {
  int set_bits;  // A block has 2^set_bits sets.
  uint32_t set_size, all_sets;
  Divisor sets, samples, run, after;  // A run is a set's elements at one `before`.
  uint32_t gap, sample_size;          // The gap is from the end of a run to the start of the next.
};

// What a thread knows of each of its elements.
template <typename F, int kOwn>
struct Elements {
  using Real = typename F::Real;
  using Values = Real[kOwn];
  static constexpr int kCount = kOwn;
  uint32_t set, member, members;  // The set counts across samples.
  uint32_t sample, first_channel;
  uint32_t index[kOwn];
  bool has[kOwn];
  Loading<F> loading[kOwn];  // Until it is `x`.
  Real x[kOwn], scale[kOwn], bias[kOwn];

  __device__ __forceinline__ Elements(const TileNorm& norm, const SmallPlan& plan) {
    member = threadIdx.x >> plan.set_bits;
    members = blockDim.x >> plan.set_bits;
    set = ((blockIdx.x - member) << plan.set_bits) + threadIdx.x;
    sample = plan.sets.quotient(set);
    first_channel =
        (set - sample * plan.sets.value()) * static_cast<uint32_t>(norm.shape.set_channels);
    const uint32_t group = plan.samples.quotient(sample);
    const uint32_t first = sample * plan.sample_size + first_channel * plan.after.value();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      has[i] = member + i * members < plan.set_size;
      const uint32_t element = has[i] ? member + i * members : 0;
      const uint32_t position = plan.run.quotient(element),
                     within = element - position * plan.run.value();
      index[i] = first + position * plan.gap + element;
      const uint32_t entry =
          norm.shape.parameters_on_before ? position : first_channel + plan.after.quotient(within);
      const bool again = kOwn == kManyOwn && i > 0;
      scale[i] = again ? scale[0] : entry_or<Real>(norm.affine.scale, group, entry, 1);
      bias[i] = again ? bias[0] : entry_or<Real>(norm.affine.bias, group, entry, 0);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) loading[i].start(norm.x, index[i]);
  }

  __device__ __forceinline__ void subtract_inside(Values& values, Real amount) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] -= has[i] ? amount : 0;
  }

  // Loads the cotangent of the activation's input, normalizes `x`, and returns the set's rstd.
  __device__ __forceinline__ Real load_gradients(const TileNormBackward& norm, Real (&g)[kOwn]) {
    Loading<F> d_y[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) d_y[i].start(norm.d_y, index[i]);
    const SetStatistics<Real> statistics = given_statistics<Real>(norm, sample, first_channel);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      g[i] = d_y[i].value(norm.d_y);
      x[i] = statistics.normalize(loading[i].value(norm.x));
    }
    backpropagate(norm.affine.activation, g, [&](int i) { return fma(x[i], scale[i], bias[i]); });
    return statistics.rstd;
  }
};

template <typename F, int kOwn, bool kMeasures>
__global__ void __launch_bounds__(kThreadBound<kOwn>)
    small_forward_kernel(const __grid_constant__ SmallPlan plan,
                         const __grid_constant__ TileNormForward norm) {
  using Real = typename F::Real;
  SetStatistics<Real> statistics;
  Elements<F, kOwn> own(norm, plan);
  if (!kMeasures) statistics = given_statistics<Real>(norm, own.sample, own.first_channel);
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    own.x[i] = !kMeasures || own.has[i] ? own.loading[i].value(norm.x) : 0;
  if constexpr (kMeasures) {
    InterleavedTeams<Real> teams(plan.set_bits);
    const Moments<Real> moments =
        measure(norm.centered, own, teams, static_cast<Real>(plan.set_size), own.x);
    statistics = {moments.inverse_deviation(norm.epsilon), 0, moments.offset};
    store_statistics(norm, own.set, statistics.rstd, moments, own.member, own.members);
    if (!norm.y) return;
  }
  const Real scale_offset = norm.affine.scale_offset;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    own.x[i] = fma(statistics.normalize(own.x[i]), own.scale[i] + scale_offset, own.bias[i]);
  }
  activate(norm.affine.activation, own.x);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (own.has[i]) store_element<F>(norm.y, own.index[i], own.x[i]);
  }
}

// For batch norm. With kMeasures the slope and the intercept are not given, but follow from the
// sums.
template <typename F, int kOwn, bool kMeasures>
__global__ void __launch_bounds__(kThreadBound<kOwn>)
    small_backward_kernel(const __grid_constant__ SmallPlan plan,
                          const __grid_constant__ TileNormBackward norm) {
  using Real = typename F::Real;
  Elements<F, kOwn> own(norm, plan);
  Real terms[2] = {};
  if constexpr (!kMeasures) {
    terms[0] = entry_or<Real>(norm.slope, own.sample, own.first_channel, 0);
    terms[1] = entry_or<Real>(norm.intercept, own.sample, own.first_channel, 0);
  }
  Real g[kOwn], sums[2] = {};
  const Real rstd = own.load_gradients(norm, g);
  const auto store_gradient = [&](int i) {
    const Real through_statistics =
        kMeasures || norm.slope.values ? fma(terms[0], own.x[i], terms[1]) : terms[1];
    if (norm.d_x)
      store_element<F>(norm.d_x, own.index[i], fma(g[i], rstd * own.scale[i], through_statistics));
  };
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (!own.has[i]) continue;
    sums[0] = fma(g[i], own.x[i], sums[0]);
    sums[1] += g[i];
    if (!kMeasures) store_gradient(i);
  }
  if (!kMeasures && !norm.d_scale && !norm.d_bias) return;
  InterleavedTeams<Real>(plan.set_bits).template reduce<Sum>(sums);
  if (own.member == 0 && norm.d_scale) norm.d_scale.as<Real>()[own.set] = sums[0];
  if (own.member == 0 && norm.d_bias) norm.d_bias.as<Real>()[own.set] = sums[1];
  if constexpr (kMeasures) {
    terms[0] = sums[0] * own.scale[0];
    terms[1] = sums[1] * own.scale[0];
    sums_to_terms(norm, rstd, terms);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (own.has[i]) store_gradient(i);
    }
  }
}

// The gradient of the parameters at one position on `before`, from a warp.
template <typename F>
__device__ __forceinline__ void sum_position(const SmallPlan& plan, const TileNormBackward& norm,
                                             uint32_t position) {
  using Real = typename F::Real;
  const uint32_t before = norm.shape.before, channels = norm.shape.channels;
  const Real scale_offset = norm.affine.scale_offset;
  const Real scale = entry_or<Real>(norm.affine.scale, 0, position, 1) + scale_offset;
  const Real bias = entry_or<Real>(norm.affine.bias, 0, position, 0);
  Real sums[2] = {};
#pragma unroll 1
  for (uint32_t first = threadIdx.x % kWarp; first < plan.all_sets; first += kFewOwn * kWarp) {
    Real normalized[kFewOwn], g[kFewOwn];
#pragma unroll
    for (int i = 0; i < kFewOwn; ++i) {
      const uint32_t set = min(first + i * kWarp, plan.all_sets - 1);
      const uint32_t index = set + (plan.sets.quotient(set) * (before - 1) + position) * channels;
      const SetStatistics<Real> statistics = {norm.given.rstd.values.as<Real>()[set],
                                              entry_or<Real>(norm.given.pivot, 0, set, 0),
                                              entry_or<Real>(norm.given.offset, 0, set, 0)};
      Loading<F> d_y, x;
      d_y.start(norm.d_y, index);
      x.start(norm.x, index);
      g[i] = d_y.value(norm.d_y);
      normalized[i] = statistics.normalize(x.value(norm.x));
    }
    backpropagate(norm.affine.activation, g,
                  [&](int i) { return fma(normalized[i], scale, bias); });
#pragma unroll
    for (int i = 0; i < kFewOwn; ++i) {
      if (first + i * kWarp >= plan.all_sets) continue;
      sums[0] = fma(g[i], normalized[i], sums[0]);
      sums[1] += g[i];
    }
  }
  reduce_lanes<Sum>(sums, kWarp);
  if (threadIdx.x % kWarp == 0 && norm.d_scale) norm.d_scale.as<Real>()[position] = sums[0];
  if (threadIdx.x % kWarp == 0 && norm.d_bias) norm.d_bias.as<Real>()[position] = sums[1];
}

// For one group with its parameters on `before`. The blocks after those of the sets read the data
// again for the parameters' gradients, which is quicker than a second launch.
template <typename F, int kOwn>
__global__ void __launch_bounds__(kThreadBound<kOwn>)
    small_column_backward_kernel(const __grid_constant__ SmallPlan plan,
                                 const __grid_constant__ TileNormBackward norm) {
  using Real = typename F::Real;
  const uint32_t set_blocks = plan.all_sets >> plan.set_bits;
  if (blockIdx.x >= set_blocks) {
    const uint32_t position = ((blockIdx.x - set_blocks) * blockDim.x + threadIdx.x) / kWarp;
    if (position < plan.set_size) sum_position<F>(plan, norm, position);
    return;
  }
  Elements<F, kOwn> own(norm, plan);
  Real g[kOwn], terms[2] = {};
  const Real scale_offset = norm.affine.scale_offset;
#pragma unroll
  for (Real& scale : own.scale) scale += scale_offset;
  const Real rstd = own.load_gradients(norm, g);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (!own.has[i]) continue;
    g[i] *= own.scale[i];
    terms[0] = fma(g[i], own.x[i], terms[0]);
    terms[1] += g[i];
  }
  InterleavedTeams<Real>(plan.set_bits).template reduce<Sum>(terms);
  sums_to_terms(norm, rstd, terms);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (own.has[i])
      store_element<F>(norm.d_x, own.index[i], fma(g[i], rstd, fma(terms[0], own.x[i], terms[1])));
  }
}

// Elements for each thread. Its fixed costs count once the threads no longer all run at once.
int choose_own(int64_t elements, int64_t block_elements, bool one_entry) {
  const int usual = elements > 1 << 19 && block_elements > kFewOwn * kWarp ? kManyOwn
                    : elements > 1 << 16 && block_elements > 2 * kWarp     ? kFewOwn
                                                                           : 1;
  const int wanted = tuned("tile_small", "own", usual);
  if (wanted > kFewOwn && one_entry) return kManyOwn;
  return wanted > 1 || block_elements > kMaxThreads ? kFewOwn : 1;
}

// Launches `pick(format, own)`, the kernel for `own` elements a thread, if the input is small.
// After the blocks of the sets come at least `extra_warps` warps.
template <typename Norm, typename Pick>
bool run_if_small(const Norm& norm, std::initializer_list<Array> arrays, SmallJob job,
                  int64_t extra_warps, cudaStream_t stream, Pick pick) {
  const SetsShape shape = norm.shape;
  const int64_t sets = shape.statistics() / shape.set_channels, size = shape.set_size();
  if (size > kMaxElements) return false;
  // Sets whose elements lie alone share a block with their neighbours in the sector.
  const int64_t run = shape.set_channels * shape.after;
  const int64_t neighbours =
      std::min({kMaxInterleaved / run, kMaxElements / size, sets & -sets, sets / kFewestBlocks});
  const int set_bits = std::bit_width<uint64_t>(std::max<int64_t>(neighbours, 1)) - 1;
  // Blocks of less than a warp waste threads, and those that use little of a sector waste accesses.
  const int64_t cost = (sets >> set_bits) * std::max<int64_t>(size << set_bits, kWarp);
  const bool one_entry = shape.set_channels == 1 && !shape.parameters_on_before;
  // Training otherwise takes three or four launches, so this one pays for longer.
  const bool trains = job == SmallJob::kTrain && shape.before > 1 && size << set_bits >= 256;
  const int most = run << set_bits < 4 ? 1 << 16
                   : !one_entry        ? 1 << 18
                   : run < kWarp       ? 1 << (trains ? 20 : 19)
                                       : 1 << (trains ? 22 : 20);
  if (cost > tuned("tile_small", "elements", most)) return false;
  const int own = choose_own(cost, size << set_bits, one_entry);
  const int threads = round_up(ceil_div(size, own) << set_bits, kWarp);
  const SmallPlan plan = {set_bits,
                          static_cast<uint32_t>(size),
                          static_cast<uint32_t>(sets),
                          Divisor(shape.channels / shape.set_channels),
                          Divisor(shape.samples),
                          Divisor(run),
                          Divisor(shape.after),
                          static_cast<uint32_t>(shape.channels * shape.after - run),
                          static_cast<uint32_t>(shape.before * shape.channels * shape.after)};
  with_format(arrays, [&](auto format) {
    launch(own == 1         ? pick(format, std::integral_constant<int, 1>())
           : own == kFewOwn ? pick(format, std::integral_constant<int, kFewOwn>())
                            : pick(format, std::integral_constant<int, kManyOwn>()),
           (sets >> set_bits) + ceil_div(extra_warps, threads / kWarp), {threads}, stream, plan,
           norm);
  });
  return true;
}

}  // namespace

bool small_tile_forward(const TileNormForward& norm, SmallJob job, cudaStream_t stream) {
  return run_if_small(norm, {norm.x, norm.y}, job, 0, stream,
                      [&]<typename F, typename Own>(F, Own) {
                        return job != SmallJob::kApply ? small_forward_kernel<F, Own::value, true>
                                                       : small_forward_kernel<F, Own::value, false>;
                      });
}

bool small_batch_backward(const TileNormBackward& norm, SmallJob job, cudaStream_t stream) {
  return run_if_small(
      norm, {norm.x, norm.d_y, norm.d_x}, job, 0, stream, [&]<typename F, typename Own>(F, Own) {
        return job != SmallJob::kApply ? small_backward_kernel<F, Own::value, true>
                                       : small_backward_kernel<F, Own::value, false>;
      });
}

bool small_column_backward(const TileNormBackward& norm, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  // One warp goes through all the sets, so they must be few.
  constexpr int kMostSets = 4 * kFewOwn * kWarp;
  if (!shape.parameters_on_before || shape.groups > 1 || !norm.d_x ||
      shape.statistics() > kMostSets)
    return false;
  return run_if_small(norm, {norm.x, norm.d_y, norm.d_x}, SmallJob::kMeasure,
                      norm.d_scale || norm.d_bias ? shape.before : 0, stream,
                      []<typename F, typename Own>(F, Own) {
                        return small_column_backward_kernel<F, std::min(Own::value, kFewOwn)>;
                      });
}

}  // namespace jax_norms
