#include "common/column_sums.h"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

// Where a launch leaves its sums of g * normalized and of g.
struct SumBuffers {
  Array by_channel[2];  // [slabs, parts, channels], or [slabs, channels] from a kept tile.
  Array by_tile[2];     // [slabs, tiles, before]
};

// The slope and the intercept of a set, from the sums over it of scale times each of those.
template <typename Real>
__device__ __forceinline__ void sums_to_terms(const TileNorm& norm, Real rstd, Real (&sums)[2]) {
  const Real factor = -rstd * fast_reciprocal(static_cast<Real>(norm.shape.set_size()));
  sums[0] *= factor;
  sums[1] = norm.centered ? sums[1] * factor : 0;
}

// Adds up the sums in the cluster's tables, and turns them into each channel's terms.
template <typename V>
__device__ __forceinline__ void merge_kept_sets(const TileNormBackward& norm, const Tiling& tiling,
                                                const typename V::Block& tile,
                                                const SumBuffers& buffers) {
  using Real = typename V::Real;
  for (int c = threadIdx.x; c < tile.channels; c += blockDim.x) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Real total = fold<Sum, kMaxCluster>([&](int part) {
        return part < tiling.parts ? peer_value(tile.entry(kOwn0 + i, c), part, tiling.parts) : 0;
      });
      tile.entry(kSlope + i, c) = total * tile.entry(kScale, c);
      if (tile.part == 0 && buffers.by_channel[i]) {
        buffers.by_channel[i].as<Real>()[tile.slab * norm.shape.channels + tile.first_channel + c] =
            total;
      }
    }
  }
  __syncthreads();
  const int set_channels = norm.shape.set_channels, sets = tile.channels / set_channels;
  tile.share(sets, [&](int set, int member, int lanes) {
    const int first = set * set_channels, end = set < sets ? first + set_channels : 0;
    Real terms[2] = {};
    for (int c = first + member; c < end; c += lanes) {
      terms[0] += tile.entry(kSlope, c);
      terms[1] += tile.entry(kIntercept, c);
    }
    sum_shared_task(terms, lanes);
    if (set < sets) sums_to_terms(norm, tile.entry(kRstd, first), terms);
    for (int c = first + member; c < end; c += lanes) {
      tile.entry(kSlope, c) = terms[0];
      tile.entry(kIntercept, c) = terms[1];
    }
  });
}

// A launch that measures and applies without keeping its tile does both in one pass. That is
// right only if the slope and the intercept are 0.
template <typename V>
__global__ void __launch_bounds__(kMaxTileBlock)
    tile_norm_backward_kernel(const __grid_constant__ Tiling tiling,
                              const __grid_constant__ TileNormBackward norm, Phases phases,
                              const __grid_constant__ SumBuffers buffers) {
  using Real = typename V::Real;
  constexpr int kOwn = V::Block::kOwn, kChunk = V::F::kChunk;
  const typename V::Block tile(tiling);
  const auto fetch = [&](const auto& batch) {
    tile.fetch(batch, 0, norm.x);
    tile.fetch(batch, 1, norm.d_y);
  };
  tile.start(fetch);
  const TileOwner owner(norm.shape, tile.slab);
  load_table<V>(norm, tile, owner);
  __syncthreads();
  const ChannelMap<V> map(tile);

  // Calls `visit(item, distance, g, scale)`, where `scale` is the position's, or 1.
  const auto for_each_chunk = [&](auto visit) {
    tile.for_each_batch(fetch, [&](const auto& batch) {
      const PositionParameters<V> parameters(norm.affine, tile, owner, batch);
      int k = 0;
      tile.for_each_item(batch, [&](const auto& item) {
        Real distance[kChunk], g[kChunk];
        tile.read(item, 0, norm.x, distance);
        tile.read(item, 1, norm.d_y, g);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) distance[i] = map.distance(distance[i], i);
        backpropagate(norm.affine.activation, g, [&](int i) {
          const Real mapped = map.from_distance(distance[i], i);
          return V::kOnBefore ? fma(mapped, parameters.scale[k], parameters.bias[k]) : mapped;
        });
        visit(item, distance, g, V::kOnBefore ? parameters.scale[k] : Real{1});
        ++k;
      });
    });
  };

  if (phases.measures) {
    Real sums[2][kOwn] = {};
    for_each_chunk([&](const auto& item, const auto& distance, auto& g, Real scale) {
      if (!item.run.mask) return;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const Real scaled = V::kAligned || item.run.has(i) ? g[i] * scale : 0;
        sums[0][i % kOwn] = fma(scaled, distance[i], sums[0][i % kOwn]);
        sums[1][i % kOwn] += scaled;
      }
      if (!V::kOnBefore && phases.applies && !tiling.kept) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) g[i] *= map.gain[i % kOwn];
        tile.store(item, norm.d_x, g);
      }
    });
    tile.sum_channels(sums, [&](int c, Real(&totals)[2]) {
      totals[0] = fma(-tile.entry(kOffset, c), totals[1], totals[0]) * tile.entry(kRstd, c);
      const int64_t row = int64_t{tile.slab} * tiling.parts + tile.part;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (tiling.kept) {
          tile.entry(kOwn0 + i, c) = totals[i];
        } else {
          buffers.by_channel[i].as<Real>()[row * norm.shape.channels + tile.first_channel + c] =
              totals[i];
        }
      }
    });
    if (!tiling.kept) return;
  }
  const SharedTables tables(tiling.kept ? tiling.parts : 1);
  if (tiling.kept) {
    tables.read([&] { merge_kept_sets<V>(norm, tiling, tile, buffers); });
    __syncthreads();
  }

  if (phases.applies) {
    // The terms, restated for the distance from the pivot.
    Real slope[kOwn], intercept[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      slope[i] = tile.own_entry(kSlope, i) * tile.own_entry(kRstd, i);
      intercept[i] = fma(-tile.own_entry(kOffset, i), slope[i], tile.own_entry(kIntercept, i));
    }
    for_each_chunk([&](const auto& item, const auto& distance, auto& g, Real scale) {
      if (V::kOnBefore && (buffers.by_tile[0] || buffers.by_tile[1])) {
        Real sums[2] = {};
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (!item.run.has(V::kAligned ? 0 : i)) continue;
          sums[0] = fma(g[i], map.from_distance(distance[i], i), sums[0]);
          sums[1] += g[i];
        }
        reduce_lanes<Sum, 1>(sums, tiling.lanes);
        const int64_t index = tile.tile_index * norm.shape.before + tile.position(item);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (tile.lane == 0 && item.run.mask && buffers.by_tile[i])
            buffers.by_tile[i].as<Real>()[index] = sums[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        g[i] = fma(g[i] * scale, map.gain[i % kOwn],
                   fma(slope[i % kOwn], distance[i], intercept[i % kOwn]));
      }
      if (norm.d_x) tile.store(item, norm.d_x, g);
    });
  }
  tables.close();
}

// A team turns one set's sums [samples, channels] into the slope and intercept of its channels.
template <typename Real>
__global__ void __launch_bounds__(1024)
    set_terms_kernel(const __grid_constant__ TileNormBackward norm, TeamShape shape, Array products,
                     Array sums) {
  const TeamPlace place(shape);
  const int64_t channels = norm.shape.channels;
  const int64_t first =
      (int64_t{blockIdx.x} * shape.per_block + place.team) * norm.shape.set_channels;
  const int64_t sample = first / channels, group = sample / norm.shape.samples;
  const int64_t end = group < norm.shape.groups ? first + norm.shape.set_channels : 0;
  Real terms[2] = {};
  for (int64_t i = first + place.member; i < end; i += shape.threads) {
    const Real scale = norm.shape.parameters_on_before
                           ? 1
                           : entry_or<Real>(norm.affine.scale, group, i - sample * channels, 1);
    terms[0] = fma(scale, products.as<Real>()[i], terms[0]);
    terms[1] = fma(scale, sums.as<Real>()[i], terms[1]);
  }
  Team<Real, false>(shape, 0).template reduce<Sum>(terms);
  if (end > 0) sums_to_terms(norm, norm.given.rstd.values.as<Real>()[first], terms);
  for (int64_t i = first + place.member; i < end; i += shape.threads) {
    norm.slope.values.as<Real>()[i] = terms[0];
    norm.intercept.values.as<Real>()[i] = terms[1];
  }
}

// Sums each channel over each sample into `products` and `sums`, in one pass over the data.
template <typename V>
void measure(const TileNormBackward& norm, bool applies, const TileNormBackwardScratch& scratch,
             Array products, Array sums, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const Tiling tiling =
      plan_streamed_tiles(shape.slabs(), V::needs("tile_backward", 2), {true, applies});
  tiling.launch(tile_norm_backward_kernel<V>, stream, norm, Phases{true, applies},
                SumBuffers{{scratch.parts[0], scratch.parts[1]}});
  sum_columns(
      {shape.groups * shape.samples, shape.slabs_per_sample() * tiling.parts, shape.channels},
      {scratch.parts[0], products}, {scratch.parts[1], sums}, stream);
}

template <typename V>
Tiling apply(const TileNormBackward& norm, const SumBuffers& buffers, cudaStream_t stream) {
  Tiling tiling =
      plan_streamed_tiles(norm.shape.slabs(), V::needs("tile_backward", 2), {.applies = true});
  tiling.reversed = true;
  tiling.launch(tile_norm_backward_kernel<V>, stream, norm, Phases{.applies = true}, buffers);
  return tiling;
}

template <typename V>
void run(TileNormBackward norm, const TileNormBackwardScratch& scratch, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const Array totals[] = {norm.d_scale, norm.d_bias};
  SumBuffers buffers = {};
  Array* partials = V::kOnBefore ? buffers.by_tile : buffers.by_channel;
  const bool summed_already = !V::kOnBefore && shape.samples == 1;
  for (int i = 0; i < 2; ++i) {
    if (totals[i])
      partials[i] = V::kOnBefore     ? scratch.by_tile[i]
                    : summed_already ? totals[i]
                                     : scratch.sums[i];
  }
  const bool applies = norm.d_x || V::kOnBefore;

  std::optional<Tiling> tiling;
  if (shape.slabs_per_sample() == 1) {
    tiling = plan_kept_tiles(shape.slabs(), V::needs("tile_backward", 2), shape.set_channels);
  }
  if (tiling) {
    tiling->launch(tile_norm_backward_kernel<V>, stream, norm, Phases{true, applies}, buffers);
  } else {
    const Array products = buffers.by_channel[0] ? buffers.by_channel[0] : scratch.sums[0];
    const Array sums = buffers.by_channel[1] ? buffers.by_channel[1] : scratch.sums[1];
    measure<V>(norm, false, scratch, products, sums, stream);
    if (applies) {
      norm.slope = {scratch.terms[0], shape.channels};
      norm.intercept = {scratch.terms[1], shape.channels};
      const int64_t sets = shape.statistics() / shape.set_channels;
      const TeamShape team = plan_set_merge(sets, shape.set_channels);
      launch(set_terms_kernel<typename V::Real>, ceil_div(sets, team.per_block),
             {team.block_threads()}, stream, norm, team, products, sums);
      tiling = apply<V>(norm, buffers, stream);
    }
  }
  if (summed_already) return;
  const RowsShape rows = V::kOnBefore
                             ? RowsShape{shape.groups, shape.samples * tiling->tiles, shape.before}
                             : RowsShape{shape.groups, shape.samples, shape.channels};
  sum_columns(rows, {partials[0], totals[0]}, {partials[1], totals[1]}, stream);
}

}  // namespace

void tile_norm_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  const TileNormBackwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  with_variant(norm.shape, {norm.x, norm.d_y, norm.d_x},
               [&]<typename V>(V) { run<V>(norm, parts, stream); });
}

void tile_apply_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  const TileNormBackwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (small_tile_apply_backward(norm, stream)) return;
  const bool sums = norm.d_scale || norm.d_bias;
  const bool one_pass = sums && !norm.slope.values && !norm.intercept.values;
  with_variant(norm.shape, {norm.x, norm.d_y, norm.d_x}, [&]<typename V>(V) {
    if (sums) measure<V>(norm, one_pass && norm.d_x, parts, norm.d_scale, norm.d_bias, stream);
    if (norm.d_x && !one_pass) apply<V>(norm, {}, stream);
  });
}

}  // namespace jax_norms
