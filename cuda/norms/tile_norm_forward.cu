#include "norms/moments.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

// Has one thread call `use(channel, moments)` for the block's part of each channel.
template <typename V, typename Fetch, typename Use>
__device__ __forceinline__ void measure_tile(const TileNormForward& norm, const Tiling& tiling,
                                             const typename V::Block& tile, Fetch fetch, Use use) {
  using Real = typename V::Real;
  using Block = typename V::Block;
  constexpr int kOwn = Block::kOwn, kChunk = V::F::kChunk;
  const int positions = tile.positions_in(tile.part);

  // The mean of the first batch is near enough to the mean of all, even if it has an outlier.
  Real first[1][kOwn] = {};
  tile.peek([&](const auto& batch) {
    tile.for_each_item(batch, [&](const auto& item) {
      Real x[kChunk];
      tile.read(item, 0, norm.x, x);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) first[0][i % kOwn] += x[i];
    });
  });
  tile.sum_channels(first, [&](int channel, const Real(&total)[1]) {
    const Real count = min(positions, tiling.step * kTileBatch);
    tile.entry(kOwn0, channel) = norm.centered ? divide(total[0], count) : 0;
  });
  __syncthreads();

  Real pivot[kOwn], sums[2][kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) pivot[i] = tile.own_entry(kOwn0, i);
  tile.for_each_batch(fetch, [&](const auto& batch) {
    tile.for_each_item(batch, [&](const auto& item) {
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
  tile.sum_channels(sums, [&](int channel, const Real(&totals)[2]) {
    const Real sum = norm.centered ? totals[0] : 0;
    use(channel, Moments<Real>::around(tile.entry(kOwn0, channel), positions, sum, totals[1]));
  });
}

// Merges the moments in the cluster's tables into the statistics of each set.
template <typename V>
__device__ __forceinline__ void merge_kept_sets(const TileNormForward& norm, const Tiling& tiling,
                                                const typename V::Block& tile) {
  using Real = typename V::Real;
  const int set_channels = norm.shape.set_channels, sets = tile.channels / set_channels;
  tile.share(sets, [&](int set, int member, int lanes) {
    const int first = set * set_channels, parts = set < sets ? set_channels * tiling.parts : 0;
    const Moments<Real> moments = merge_moments<Real>(
        [&](auto visit) {
          for (int i = member; i < parts; i += lanes) {
            const int nth = tiling.by_parts.quotient(i), part = i - nth * tiling.parts;
            const int channel = first + nth;
            const auto entry = [&](int field) {
              return peer_value(tile.entry(field, channel), part, tiling.parts);
            };
            visit({static_cast<Real>(tile.positions_in(part)), entry(kOwn0), entry(kOwn1),
                   entry(kOwn2)});
          }
        },
        [&](auto& values) { sum_shared_task(values, lanes); });
    if (set >= sets) return;
    for (int channel = first + member; channel < first + set_channels; channel += lanes) {
      tile.entry(kRstd, channel) = moments.inverse_deviation(norm.epsilon);
      tile.entry(kPivot, channel) = moments.pivot;
      tile.entry(kOffset, channel) = moments.offset;
      if (tile.part == 0) {
        store_statistics(norm, tile.slab * norm.shape.channels + tile.first_channel + channel,
                         moments);
      }
    }
  });
}

template <typename V>
__global__ void __launch_bounds__(kMaxTileBlock, sizeof(typename V::Real) == 4 ? 2 : 1)
    tile_norm_forward_kernel(const __grid_constant__ Tiling tiling,
                             const __grid_constant__ TileNormForward norm, Phases phases,
                             Array parts) {
  using Real = typename V::Real;
  const typename V::Block tile(tiling);
  const auto fetch = [&](const auto& batch) { tile.fetch(batch, 0, norm.x); };
  tile.start(fetch);
  const TileOwner owner(norm.shape, tile.slab);
  if (phases.applies) load_table<V>(norm, tile, owner);

  if (phases.measures) {
    measure_tile<V>(norm, tiling, tile, fetch, [&](int channel, const Moments<Real>& moments) {
      if (tiling.kept) {
        tile.entry(kOwn1, channel) = moments.offset;
        tile.entry(kOwn2, channel) = moments.squares;
      } else {
        const int64_t row = int64_t{tile.slab} * tiling.parts + tile.part;
        parts.as<Moments<Real>>()[row * norm.shape.channels + tile.first_channel + channel] =
            moments;
      }
    });
    if (!tiling.kept) return;
  }
  const SharedTables tables(tiling.kept ? tiling.parts : 1);
  if (tiling.kept) tables.read([&] { merge_kept_sets<V>(norm, tiling, tile); });
  __syncthreads();

  const ChannelMap<V> map(tile);
  if (phases.applies) {
    tile.for_each_batch(fetch, [&](const auto& batch) {
      const PositionParameters<V> parameters(norm.affine, tile, owner, batch);
      int k = 0;
      tile.for_each_item(batch, [&](const auto& item) {
        Real x[V::F::kChunk];
        tile.read(item, 0, norm.x, x);
#pragma unroll
        for (int i = 0; i < V::F::kChunk; ++i) {
          x[i] = map.from_distance(map.distance(x[i], i), i);
          if constexpr (V::kOnBefore) x[i] = fma(x[i], parameters.scale[k], parameters.bias[k]);
        }
        activate(norm.affine.activation, x);
        tile.store(item, norm.y, x);
        ++k;
      });
    });
  }
  tables.close();
}

// A team merges one set from `parts` [samples, rows, channels].
template <typename Real>
__global__ void __launch_bounds__(1024)
    merge_sets_kernel(const __grid_constant__ TileNormForward norm, TeamShape shape, Array parts,
                      int64_t rows, Divisor by_set_channels) {
  const TeamPlace place(shape);
  const int64_t channels = norm.shape.channels, set_channels = norm.shape.set_channels;
  const int64_t first = (int64_t{blockIdx.x} * shape.per_block + place.team) * set_channels;
  const int64_t sample = first / channels;
  const bool exists = sample < norm.shape.groups * norm.shape.samples;
  const Moments<Real>* from = parts.as<Moments<Real>>() + sample * (rows - 1) * channels + first;
  const uint32_t count = exists ? rows * set_channels : 0;
  Team<Real, false> team(shape, 0);
  const Moments<Real> moments = merge_moments<Real>(
      [&](auto visit) {
#pragma unroll 4
        for (uint32_t i = place.member; i < count; i += shape.threads) {
          const uint32_t row = by_set_channels.quotient(i);
          visit(from[row * (channels - set_channels) + i]);
        }
      },
      [&](auto& values) { team.template reduce<Sum>(values); });
  for (int64_t i = place.member; exists && i < set_channels; i += shape.threads) {
    store_statistics(norm, first + i, moments);
  }
}

template <typename V>
void apply(const TileNormForward& norm, bool after_measuring, cudaStream_t stream) {
  Tiling tiling =
      plan_streamed_tiles(norm.shape.slabs(), V::needs("tile_forward", 1), {.applies = true});
  tiling.reversed = after_measuring;
  tiling.launch(tile_norm_forward_kernel<V>, stream, norm, Phases{.applies = true}, Array());
}

template <typename V>
void run(TileNormForward norm, const TileNormForwardScratch& scratch, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const TileNeeds needs = V::needs("tile_forward", 1);
  const auto kernel = tile_norm_forward_kernel<V>;
  if (shape.slabs_per_sample() == 1) {
    if (const auto kept = plan_kept_tiles(shape.slabs(), needs, shape.set_channels)) {
      return kept->launch(kernel, stream, norm, Phases{true, static_cast<bool>(norm.y)}, Array());
    }
  }

  const Tiling tiling = plan_streamed_tiles(shape.slabs(), needs, {.measures = true});
  tiling.launch(kernel, stream, norm, Phases{.measures = true}, scratch.parts);
  const auto keep = [&](Array& result, Array spare) {
    if (!result) result = spare;
    return Parameter{result, shape.channels};
  };
  // The type is spelled out because nvcc 13.0 drops the designators of a bare list that is
  // assigned.
  norm.given = GivenStatistics{.rstd = keep(norm.statistics.rstd, scratch.spare.rstd),
                               .pivot = keep(norm.statistics.pivot, scratch.spare.pivot),
                               .offset = keep(norm.statistics.offset, scratch.spare.offset)};
  const int64_t sets = shape.statistics() / shape.set_channels;
  const int64_t rows = shape.slabs_per_sample() * tiling.parts;
  const TeamShape team = plan_set_merge(sets, rows * shape.set_channels);
  launch(merge_sets_kernel<typename V::Real>, ceil_div(sets, team.per_block),
         {team.block_threads()}, stream, norm, team, scratch.parts, rows,
         Divisor(shape.set_channels));
  if (norm.y) apply<V>(norm, true, stream);
}

}  // namespace

void tile_norm_forward(const TileNormForward& norm, Scratch scratch, cudaStream_t stream) {
  const TileNormForwardScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (small_tile_forward(norm, true, stream)) return;
  with_variant(norm.shape, {norm.x, norm.y}, [&]<typename V>(V) { run<V>(norm, parts, stream); });
}

void tile_apply_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (small_tile_forward(norm, false, stream)) return;
  // Only batch norm's training has an offset, and it has just measured.
  const bool measured = static_cast<bool>(norm.given.offset.values);
  with_variant(norm.shape, {norm.x, norm.y},
               [&]<typename V>(V) { apply<V>(norm, measured, stream); });
}

}  // namespace jax_norms
