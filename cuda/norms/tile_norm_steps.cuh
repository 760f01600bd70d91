// The steps of both passes on one thread's batches, in whatever order those arrive.
#pragma once

#include "common/element.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {

// Has one thread call `use(set, moments)` for the block's part of each set. `peek(visit)` visits
// the first batch and `for_each_batch(visit)` all. `pivot_of(set)` is a place in shared memory, and
// `own_pivot(own)` reads the one for a channel of this thread. `element_of(set)` is an index in x.
template <typename V, typename Peek, typename ForEachBatch, typename PivotOf, typename OwnPivot,
          typename ElementOf, typename Use>
__device__ __forceinline__ void measure_sets(const TileNormForward& norm,
                                             const typename V::Block& tile, int sets,
                                             int set_channels, Peek peek,
                                             ForEachBatch for_each_batch, PivotOf pivot_of,
                                             OwnPivot own_pivot, ElementOf element_of, Use use) {
  using Real = typename V::Real;
  constexpr int kOwn = V::Block::kOwn, kChunk = V::F::kChunk;

  // The mean of the first batch is near enough to the mean of all, even if it has an outlier.
  Real first[1][kOwn] = {};
  peek([&](const auto& batch) {
    tile.template for_each_item<true>(batch, [&](const auto& item) {
      Real x[kChunk];
      tile.read(item, 0, norm.x, x);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) first[0][i % kOwn] += x[i];
    });
  });
  tile.sum_sets(sets, set_channels, first, [&](int set, const Real(&total)[1]) {
    const Real count = tile.first_batch_positions(set * set_channels) * set_channels;
    Real mean = norm.centered ? divide(total[0], count) : 0;
    if (mean_error(mean) * mean_error(mean) > static_cast<Real>(norm.epsilon)) [[unlikely]] {
      Loading<typename V::F> element;
      element.start(norm.x, element_of(set));
      mean = exact_if_constant(mean, element.value(norm.x));
    }
    pivot_of(set) = mean;
  });
  __syncthreads();

  Real pivot[kOwn], sums[2][kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) pivot[i] = own_pivot(i);
  for_each_batch([&](const auto& batch) {
    tile.template for_each_item<true>(batch, [&](const auto& item) {
      if (!item.run.mask) return;
      Real x[kChunk];
      tile.read(item, 0, norm.x, x);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const Real distance = V::kAligned || item.run.has(i) ? x[i] - pivot[i % kOwn] : 0;
        sums[0][i % kOwn] += distance;
        sums[1][i % kOwn] = fma(distance, distance, sums[1][i % kOwn]);
      }
    });
  });
  tile.sum_sets(sets, set_channels, sums, [&](int set, const Real(&totals)[2]) {
    const Real count = tile.positions_in(tile.part) * set_channels;
    use(set, Moments<Real>::around(pivot_of(set), count, norm.centered ? totals[0] : 0, totals[1]));
  });
}

template <typename V>
__device__ __forceinline__ void normalize_batch(const TileNormForward& norm,
                                                const typename V::Block& tile,
                                                const ChannelMap<V>& map, uint32_t group,
                                                const typename V::Block::Batch& batch) {
  const PositionParameters<V> parameters(norm.affine, tile, group, batch);
  tile.for_each_item(batch, [&](const auto& item) {
    typename V::Real x[V::F::kChunk];
    tile.read(item, 0, norm.x, x);
#pragma unroll
    for (int i = 0; i < V::F::kChunk; ++i) {
      x[i] = map.from_distance(map.distance(x[i], i), i);
      if constexpr (V::kOnBefore)
        x[i] = fma(x[i], parameters.scale[item.nth], parameters.bias[item.nth]);
    }
    activate(norm.affine.activation, x);
    tile.store(item, norm.y, x);
  });
}

// Calls `visit(item, distance, g, scale)` for each item, where `distance` is x - pivot, and `scale`
// is the position's, or 1.
template <typename V, typename Visit>
__device__ __forceinline__ void for_each_gradient(const TileNormBackward& norm,
                                                  const typename V::Block& tile,
                                                  const ChannelMap<V>& map, uint32_t group,
                                                  const typename V::Block::Batch& batch,
                                                  Visit visit) {
  using Real = typename V::Real;
  constexpr int kChunk = V::F::kChunk;
  const PositionParameters<V> parameters(norm.affine, tile, group, batch);
  tile.for_each_item(batch, [&](const auto& item) {
    Real distance[kChunk], g[kChunk];
    tile.read(item, 0, norm.x, distance);
    tile.read(item, 1, norm.d_y, g);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) distance[i] = map.distance(distance[i], i);
    backpropagate(norm.affine.activation, g, [&](int i) {
      const Real mapped = map.from_distance(distance[i], i);
      return V::kOnBefore ? fma(mapped, parameters.scale[item.nth], parameters.bias[item.nth])
                          : mapped;
    });
    const Real scale = V::kOnBefore ? parameters.scale[item.nth] : Real{1};
    visit(item, distance, g, scale);
  });
}

// Adds an item to each channel's sums of scale * g * distance and of scale * g.
template <typename V, typename Real = typename V::Real>
__device__ __forceinline__ void add_to_sums(const typename V::Block::Item& item,
                                            const typename V::Block::Values& distance,
                                            const typename V::Block::Values& g, Real scale,
                                            Real (&sums)[2][V::Block::kOwn]) {
  constexpr int kOwn = V::Block::kOwn;
  if (!item.run.mask) return;
#pragma unroll
  for (int i = 0; i < V::F::kChunk; ++i) {
    const Real scaled = V::kAligned || item.run.has(i) ? g[i] * scale : 0;
    sums[0][i % kOwn] = fma(scaled, distance[i], sums[0][i % kOwn]);
    sums[1][i % kOwn] += scaled;
  }
}

template <typename Real>
struct SetTerms {
  SetStatistics<Real> statistics;
  Real slope, intercept;
};

// The slope and the intercept of a thread's channels, restated for the distance from the pivot.
template <typename V>
struct GradientTerms {
  using Real = typename V::Real;
  using Values = typename V::Block::Values;
  static constexpr int kOwn = V::Block::kOwn;
  Real slope[kOwn], intercept[kOwn];

  // `terms_of(own)` gives the SetTerms of one of the thread's channels.
  template <typename TermsOf>
  __device__ __forceinline__ explicit GradientTerms(TermsOf terms_of) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const SetTerms<Real> own = terms_of(i);
      slope[i] = own.slope * own.statistics.rstd;
      intercept[i] = fma(-own.statistics.offset, slope[i], own.intercept);
    }
  }

  // Turns `g` into d_x.
  __device__ __forceinline__ void apply(const ChannelMap<V>& map, const Values& distance,
                                        Real scale, Values& g) const {
#pragma unroll
    for (int i = 0; i < V::F::kChunk; ++i) {
      g[i] = fma(g[i] * scale, map.gain[i % kOwn],
                 fma(slope[i % kOwn], distance[i], intercept[i % kOwn]));
    }
  }
};

}  // namespace jax_norms
