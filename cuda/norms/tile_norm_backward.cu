#include "common/column_sums.h"
#include "norms/tile_norm_steps.cuh"

namespace jax_norms {
namespace {

// Where a launch leaves its sums of g * normalized and of g.
struct SumBuffers {
  Array by_channel[2];  // [slabs, parts, channels], or [slabs, channels] from a kept tile.
  Array by_tile[2];     // [slabs, tiles, before]
};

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

// Adds each item's two sums across the tile's channels, and stores them for its position.
template <typename Block, typename Real>
__device__ __forceinline__ void store_position_sums(const Tiling& tiling, const Block& tile,
                                                    int batch, Real (&sums)[2 * kTileBatch],
                                                    const SumBuffers& buffers) {
  const auto store = [&](int which, Real total) {
    const int item = batch * kTileBatch + which / 2;
    Real* to = (which % 2 ? buffers.by_tile[1] : buffers.by_tile[0]).template as<Real>();
    if (to && tile.has_position(item))
      to[tile.tile_index * tiling.shape.positions + tile.position(item)] = total;
  };
  if (tiling.lanes >= 2 * kTileBatch) {
    const Real total = sum_and_scatter(sums, tiling.lanes);
    if (tile.lane < 2 * kTileBatch) store(scattered_index<2 * kTileBatch>(), total);
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * kTileBatch; ++i) {
#pragma unroll 1
    for (int distance = 1; distance < tiling.lanes; distance *= 2)
      sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    if (tile.lane == 0) store(i, sums[i]);
  }
}

// The compiler takes 98 registers for 16-bit data with channels last. A higher bound holds it to
// 96, which leaves room for a quarter more threads.
template <typename V>
constexpr int kThreadBound =
    V::F::kChunk == 8 && V::kLayout == Layout::kChannelsLast ? 640 : kMaxTileBlock;

// A launch that measures and applies without keeping its tile does both in one pass. That is
// right only if the slope and the intercept are 0.
template <typename V>
__global__ void __launch_bounds__(kThreadBound<V>)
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

  if (phases.measures) {
    Real sums[2][kOwn] = {};
    const auto add = [&](const auto& item, const auto& distance, auto& g, Real scale) {
      add_to_sums<V>(item, distance, g, scale, sums);
      if (!V::kOnBefore && phases.applies && !tiling.kept) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) g[i] *= map.gain[i % kOwn];
        tile.store(item, norm.d_x, g);
      }
    };
    tile.for_each_batch(fetch, [&](const auto& batch) {
      for_each_gradient<V>(norm, tile, map, owner.group, batch, add);
    });
    tile.sum_channels(sums, [&](int c, Real(&totals)[2]) {
      totals[0] = statistics_of(tile, c).normalized_sum(totals[0], totals[1]);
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
    const GradientTerms<V> terms([&](int own) {
      return SetTerms<Real>{statistics_of(tile, tile.own_channel(own)), tile.own_entry(kSlope, own),
                            tile.own_entry(kIntercept, own)};
    });
    tile.for_each_batch(fetch, [&](const auto& batch) {
      Real by_position[2 * kTileBatch] = {};
      for_each_gradient<V>(
          norm, tile, map, owner.group, batch,
          [&](const auto& item, const auto& distance, auto& g, Real scale) {
#pragma unroll
            for (int i = 0; i < kChunk; ++i) {
              if (!V::kOnBefore || !item.run.has(V::kAligned ? 0 : i)) continue;
              Real* own = by_position + 2 * item.nth;
              own[0] = fma(g[i], map.from_distance(distance[i], i), own[0]);
              own[1] += g[i];
            }
            if (V::kOnBefore || tiling.kept || norm.slope.values || norm.intercept.values) {
              terms.apply(map, distance, scale, g);
            } else {
          // With given statistics, an x that is not finite must not reach its gradient.
#pragma unroll
              for (int i = 0; i < kChunk; ++i) g[i] *= map.gain[i % kOwn];
            }
            if (norm.d_x) tile.store(item, norm.d_x, g);
          });
      if (V::kOnBefore && (buffers.by_tile[0] || buffers.by_tile[1]))
        store_position_sums(tiling, tile, batch.index, by_position, buffers);
    });
  }
  tables.close();
}

// Turns each set's sums [samples, channels] into the slope and intercept of its channels.
template <typename Real>
__global__ void __launch_bounds__(SetMerge::kMaxThreads)
    set_terms_kernel(const __grid_constant__ SetMerge merge,
                     const __grid_constant__ TileNormBackward norm, Array products, Array sums) {
  const TeamPlace place(merge.team);
  const uint32_t set = merge.set_of(place), count = set < merge.sets ? merge.parts : 0;
  const uint32_t sample = merge.sets_per_sample.quotient(set);
  const uint32_t group =
      norm.shape.groups == 1 ? 0 : sample / static_cast<uint32_t>(norm.shape.samples);
  const int64_t first = int64_t{set} * merge.parts;
  Real terms[2] = {};
#pragma unroll 1
  for (int64_t i = first + place.member; i < first + count; i += merge.team.threads) {
    const Real scale =
        norm.shape.parameters_on_before
            ? 1
            : entry_or<Real>(norm.affine.scale, group, i - sample * merge.channels, 1);
    terms[0] = fma(scale, products.as<Real>()[i], terms[0]);
    terms[1] = fma(scale, sums.as<Real>()[i], terms[1]);
  }
  Team<Real, false>(merge.team, 0).template reduce<Sum>(terms);
  if (count > 0)
    sums_to_terms(norm, given_statistics<Real>(norm, 0, int64_t{set} * norm.statistic_copies).rstd,
                  terms);
#pragma unroll 1
  for (int64_t i = first + place.member; i < first + count; i += merge.team.threads) {
    norm.slope.values.as<Real>()[i] = terms[0];
    norm.intercept.values.as<Real>()[i] = terms[1];
  }
}

// Adds up each set's partial sums. A total may be null.
template <typename Real>
__global__ void __launch_bounds__(SetMerge::kMaxThreads)
    sum_sets_kernel(const __grid_constant__ SetMerge merge, ColumnSum first, ColumnSum second) {
  const TeamPlace place(merge.team);
  const uint32_t set = merge.set_of(place), count = set < merge.sets ? merge.parts : 0;
  Real totals[2] = {};
#pragma unroll 4
  for (uint32_t i = place.member; i < count; i += merge.team.threads) {
    totals[0] += first.partials.as<Real>()[merge.index(set, i)];
    totals[1] += second.partials.as<Real>()[merge.index(set, i)];
  }
  Team<Real, false>(merge.team, 0).template reduce<Sum>(totals);
  if (count == 0 || place.member > 0) return;
  if (first.total) first.total.as<Real>()[set] = totals[0];
  if (second.total) second.total.as<Real>()[set] = totals[1];
}

// Sums each channel over each sample into `products` and `sums`, in one pass over the data.
template <typename V>
void measure(const TileNormBackward& norm, bool applies, const TileNormBackwardScratch& scratch,
             int64_t most_parts, Array products, Array sums, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const Tiling tiling =
      plan_streamed_tiles(shape.slabs(), V::needs("tile_backward", 2), {true, applies}, most_parts);
  tiling.launch(tile_norm_backward_kernel<V>, stream, norm, Phases{true, applies},
                SumBuffers{{scratch.parts[0], scratch.parts[1]}});
  const int64_t rows = shape.slabs_per_sample() * tiling.parts * norm.folds;
  const ColumnSum first = {scratch.parts[0], products}, second = {scratch.parts[1], sums};
  if (norm.repeats.value() > 1) {
    SetMerge(shape, rows).launch(sum_sets_kernel<typename V::Real>, stream, first, second);
  } else {
    sum_columns({shape.groups * shape.samples, rows, norm.unfolded().channels}, first, second,
                stream);
  }
}

template <typename V>
Tiling apply(const TileNormBackward& norm, const SumBuffers& buffers, cudaStream_t stream) {
  Tiling tiling =
      plan_streamed_tiles(norm.shape.slabs(), V::needs("tile_backward", 2), {.applies = true});
  tiling.reversed = true;
  tiling.launch(tile_norm_backward_kernel<V>, stream, norm, Phases{.applies = true}, buffers);
  return tiling;
}

// Gives `norm` the slope and the intercept that follow from each channel's sums, for data of
// `shape`.
template <typename Real>
void derive_terms(TileNormBackward& norm, SetsShape shape, const TileNormBackwardScratch& scratch,
                  Array products, Array sums, cudaStream_t stream) {
  norm.slope = {scratch.terms[0], shape.channels};
  norm.intercept = {scratch.terms[1], shape.channels};
  TileNormBackward whole = norm;
  whole.shape = shape;
  SetMerge(shape, 1).launch(set_terms_kernel<Real>, stream, whole, products, sums);
}

// A batch norm in the shape that is quickest for a pass that sums.
struct SummingLayout {
  explicit SummingLayout(const TileNormBackward& given)
      : norm(given), most_parts(max_summing_parts(given.shape.slabs())) {
    const auto longer = in_whole_chunks(given);
    const int64_t parts = longer ? parts_for_joined(given.shape, longer->shape) : 0;
    if (parts == 0) return;
    norm = *longer;
    most_parts = parts;
    joined = true;
  }

  TileNormBackward norm;
  int64_t most_parts;
  bool joined = false;
};

template <typename V>
void run(TileNormBackward norm, const TileNormBackwardScratch& scratch, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const Array totals[] = {norm.d_scale, norm.d_bias};
  const SampleSums by_sample(norm, scratch);
  SumBuffers buffers = {};
  for (int i = 0; i < 2; ++i) {
    if (!V::kOnBefore) buffers.by_channel[i] = by_sample.arrays[i];
    if (V::kOnBefore && totals[i]) buffers.by_tile[i] = scratch.by_tile[i];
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
    measure<V>(norm, false, scratch, max_summing_parts(shape.slabs()), products, sums, stream);
    if (applies) {
      derive_terms<typename V::Real>(norm, shape, scratch, products, sums, stream);
      tiling = apply<V>(norm, buffers, stream);
    }
  }
  if (!V::kOnBefore) return by_sample.add_up(norm, stream);
  sum_columns({shape.groups, shape.samples * tiling->tiles, shape.before},
              {buffers.by_tile[0], totals[0]}, {buffers.by_tile[1], totals[1]}, stream);
}

}  // namespace

void tile_norm_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  Scratch layout = scratch;
  const TileNormBackwardScratch parts(layout, norm.shape, compute_dtype(norm.x.dtype));
  if (whole_set_backward(norm, parts, stream) || small_column_backward(norm, stream) ||
      band_backward(norm, parts, stream) || strip_backward(norm, parts, stream) ||
      crew_backward(norm, scratch, stream))
    return;
  with_variant(norm.shape, {norm.x, norm.d_y, norm.d_x},
               [&]<typename V>(V) { run<V>(norm, parts, stream); });
}

void tile_train_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  const TileNormBackwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (small_batch_backward(norm, SmallJob::kTrain, stream)) return;
  SummingLayout best(norm);
  with_variant(best.norm.shape, {norm.x, norm.d_y, norm.d_x}, [&]<typename V>(V) {
    if (!best.joined) return run<V>(norm, parts, stream);
    const Array products = norm.d_scale ? norm.d_scale : parts.sums[0];
    const Array sums = norm.d_bias ? norm.d_bias : parts.sums[1];
    measure<V>(best.norm, false, parts, best.most_parts, products, sums, stream);
    if (!norm.d_x) return;
    derive_terms<typename V::Real>(best.norm, norm.shape, parts, products, sums, stream);
    apply<V>(best.norm, {}, stream);
  });
}

void tile_apply_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  const TileNormBackwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (small_batch_backward(norm, SmallJob::kApply, stream)) return;
  const bool sums = norm.d_scale || norm.d_bias;
  const bool one_pass = sums && !norm.slope.values && !norm.intercept.values;
  const SummingLayout best(norm);
  with_variant(best.norm.shape, {norm.x, norm.d_y, norm.d_x}, [&]<typename V>(V) {
    if (sums)
      measure<V>(best.norm, one_pass && norm.d_x, parts, best.most_parts, norm.d_scale, norm.d_bias,
                 stream);
    if (norm.d_x && !one_pass) apply<V>(best.norm, {}, stream);
  });
}

}  // namespace jax_norms
