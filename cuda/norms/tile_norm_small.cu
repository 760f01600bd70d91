// The norms of tile_norm.h on inputs so small that only latency counts. A block takes one set, with
// an element or a few for each thread, and does without tables, staging and coalescing.
#include "common/tuning.h"
#include "norms/moments.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxOwn = 4;

template <typename Real>
__device__ __forceinline__ Real load_element(Array array, uint32_t index) {
  if (sizeof(Real) == 8 || array.dtype == DType::kFloat32) return array.as<Real>()[index];
  const uint16_t bits = array.as<uint16_t>()[index];
  return array.dtype == DType::kBFloat16 ? __uint_as_float(bits << 16)
                                         : __half2float(__ushort_as_half(bits));
}

template <typename Real>
__device__ __forceinline__ void store_element(Array array, uint32_t index, Real value) {
  if (sizeof(Real) == 8 || array.dtype == DType::kFloat32) {
    array.as<Real>()[index] = value;
  } else {
    array.as<uint16_t>()[index] = array.dtype == DType::kBFloat16
                                      ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                      : __half_as_ushort(__float2half_rn(value));
  }
}

struct SmallPlan {
  TeamShape team;
  uint32_t set_size;
  Divisor sets, samples, run, after;  // A run is a set's elements at one `before`.
};

// What a thread knows of each of its elements.
template <typename Real, int kOwn>
struct Elements {
  uint32_t sample, first_channel;
  uint32_t index[kOwn];
  bool has[kOwn];
  Real x[kOwn], scale[kOwn], bias[kOwn];

  __device__ __forceinline__ Elements(const TileNorm& norm, const SmallPlan& plan) {
    const uint32_t before = norm.shape.before, channels = norm.shape.channels;
    sample = plan.sets.quotient(blockIdx.x);
    first_channel =
        (blockIdx.x - sample * plan.sets.value()) * static_cast<uint32_t>(norm.shape.set_channels);
    const uint32_t group = plan.samples.quotient(sample);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      has[i] = threadIdx.x + i * blockDim.x < plan.set_size;
      const uint32_t element = has[i] ? threadIdx.x + i * blockDim.x : 0;
      const uint32_t position = plan.run.quotient(element),
                     within = element - position * plan.run.value();
      index[i] =
          ((sample * before + position) * channels + first_channel) * plan.after.value() + within;
      const uint32_t entry =
          norm.shape.parameters_on_before ? position : first_channel + plan.after.quotient(within);
      scale[i] = entry_or<Real>(norm.affine.scale, group, entry, 1);
      bias[i] = entry_or<Real>(norm.affine.bias, group, entry, 0);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = load_element<Real>(norm.x, index[i]);
  }
};

template <typename Real, int kOwn, bool kMeasures>
__global__ void __launch_bounds__(kMaxThreads)
    small_forward_kernel(const __grid_constant__ SmallPlan plan,
                         const __grid_constant__ TileNormForward norm) {
  ChannelStatistics<Real> statistics;
  Elements<Real, kOwn> own(norm, plan);
  if constexpr (kMeasures) {
    Team<Real, false> team(plan.team, 0);
    const Moments<Real> moments = merge_moments<Real>(
        [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kOwn; ++i) {
            const Real x = own.x[i];
            if (own.has[i]) visit({1, norm.centered ? x : 0, 0, norm.centered ? 0 : x * x});
          }
        },
        [&](auto& values) { team.template reduce<Sum>(values); });
    statistics = {moments.inverse_deviation(norm.epsilon), moments.pivot, moments.offset};
    for (uint32_t c = threadIdx.x; c < norm.shape.set_channels; c += blockDim.x) {
      store_statistics(norm, own.sample * norm.shape.channels + own.first_channel + c, moments);
    }
    if (!norm.y) return;
  } else {
    statistics = given_statistics<Real>(norm, own.sample, own.first_channel);
  }
  const Real scale_offset = norm.affine.scale_offset;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    own.x[i] = fma(statistics.normalize(own.x[i]), own.scale[i] + scale_offset, own.bias[i]);
  }
  activate(norm.affine.activation, own.x);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (own.has[i]) store_element(norm.y, own.index[i], own.x[i]);
  }
}

// For one sample, and sets of one channel.
template <typename Real, int kOwn>
__global__ void __launch_bounds__(kMaxThreads)
    small_backward_kernel(const __grid_constant__ SmallPlan plan,
                          const __grid_constant__ TileNormBackward norm) {
  Elements<Real, kOwn> own(norm, plan);
  const ChannelStatistics<Real> statistics =
      given_statistics<Real>(norm, own.sample, own.first_channel);
  const Real slope = entry_or<Real>(norm.slope, own.sample, own.first_channel, 0);
  const Real intercept = entry_or<Real>(norm.intercept, own.sample, own.first_channel, 0);
  Real g[kOwn], sums[2] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    g[i] = load_element<Real>(norm.d_y, own.index[i]);
    own.x[i] = statistics.normalize(own.x[i]);
  }
  backpropagate(norm.affine.activation, g,
                [&](int i) { return fma(own.x[i], own.scale[i], own.bias[i]); });
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (!own.has[i]) continue;
    sums[0] = fma(g[i], own.x[i], sums[0]);
    sums[1] += g[i];
    const Real through_statistics = norm.slope.values ? fma(slope, own.x[i], intercept) : intercept;
    if (norm.d_x)
      store_element(norm.d_x, own.index[i],
                    fma(g[i], statistics.rstd * own.scale[i], through_statistics));
  }
  if (!norm.d_scale && !norm.d_bias) return;
  Team<Real, false>(plan.team, 0).template reduce<Sum>(sums);
  if (threadIdx.x == 0 && norm.d_scale) norm.d_scale.as<Real>()[blockIdx.x] = sums[0];
  if (threadIdx.x == 0 && norm.d_bias) norm.d_bias.as<Real>()[blockIdx.x] = sums[1];
}

// Launches `pick(Real(), own)`, the kernel for `own` elements a thread, if the input is small.
template <typename Norm, typename Pick>
bool run_if_small(const Norm& norm, cudaStream_t stream, Pick pick) {
  const SetsShape shape = norm.shape;
  const int64_t sets = shape.statistics() / shape.set_channels, size = shape.set_size();
  // Blocks of less than a warp would waste most of their threads.
  const int64_t cost = sets * std::max<int64_t>(size, kWarp);
  // Elements that lie alone in their sectors cost several times as much.
  const int most = shape.set_channels * shape.after < 8 ? 1 << 15 : 1 << 18;
  if (size > kMaxThreads * kMaxOwn || cost > tuned("tile_small", "elements", most)) return false;
  const bool single = size <= kMaxThreads;
  const int threads = round_up(ceil_div(size, single ? 1 : kMaxOwn), kWarp);
  const SmallPlan plan = {{threads, 1, 1, false},
                          static_cast<uint32_t>(size),
                          Divisor(shape.channels / shape.set_channels),
                          Divisor(shape.samples),
                          Divisor(shape.set_channels * shape.after),
                          Divisor(shape.after)};
  const auto with_real = [&](auto real) {
    return single ? pick(real, std::integral_constant<int, 1>())
                  : pick(real, std::integral_constant<int, kMaxOwn>());
  };
  launch(norm.x.dtype == DType::kFloat64 ? with_real(0.0) : with_real(0.0f), sets, {threads},
         stream, plan, norm);
  return true;
}

}  // namespace

bool small_tile_forward(const TileNormForward& norm, bool measures, cudaStream_t stream) {
  return run_if_small(norm, stream, [&]<typename Real, typename Own>(Real, Own) {
    return measures ? small_forward_kernel<Real, Own::value, true>
                    : small_forward_kernel<Real, Own::value, false>;
  });
}

bool small_tile_apply_backward(const TileNormBackward& norm, cudaStream_t stream) {
  return run_if_small(norm, stream, []<typename Real, typename Own>(Real, Own) {
    return small_backward_kernel<Real, Own::value>;
  });
}

}  // namespace jax_norms
