#include "norms/tile_norm_steps.cuh"

namespace jax_norms {
namespace {

// Merges the moments in the cluster's tables into the statistics of each set.
template <typename V>
__device__ __forceinline__ void merge_kept_sets(const TileNormForward& norm, const Tiling& tiling,
                                                const typename V::Block& tile) {
  using Real = typename V::Real;
  const int set_channels = norm.shape.set_channels, sets = tile.channels / set_channels;
  const int64_t first_set =
      norm.set_of(tile.first_channel) + tile.slab * norm.set_of(norm.shape.channels);
  tile.share(sets, [&](int set, int member, int lanes) {
    const int first = set * set_channels, parts = set < sets ? set_channels * tiling.parts : 0;
    const Moments<Real> moments = merge_moments<Real>(
        set < sets ? peer_value(tile.entry(kOwn0, first), 0, tiling.parts) : 0,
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
    const Real rstd = moments.inverse_deviation(norm.epsilon);
    for (int channel = first + member; channel < first + set_channels; channel += lanes) {
      tile.entry(kRstd, channel) = rstd;
      tile.entry(kPivot, channel) = moments.pivot;
      tile.entry(kOffset, channel) = moments.offset;
    }
    if (tile.part == 0) store_statistics(norm, first_set + set, rstd, moments, member, lanes);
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
    measure_sets<V>(
        norm, tile, tile.channels, 1, [&](auto visit) { tile.peek(visit); },
        [&](auto visit) { tile.for_each_batch(fetch, visit); },
        [&](int channel) -> Real& { return tile.entry(kOwn0, channel); },
        [&](int own) { return tile.own_entry(kOwn0, own); },
        [&](int channel) {
          return tiling.shape.first_element(tile.slab, tile.first_channel + channel);
        },
        [&](int channel, const Moments<Real>& moments) {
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
    tile.for_each_batch(
        fetch, [&](const auto& batch) { normalize_batch<V>(norm, tile, map, owner.group, batch); });
  }
  tables.close();
}

template <typename Real>
__global__ void __launch_bounds__(SetMerge::kMaxThreads)
    merge_sets_kernel(const __grid_constant__ SetMerge merge,
                      const __grid_constant__ TileNormForward norm, Array parts) {
  const TeamPlace place(merge.team);
  const uint32_t set = merge.set_of(place), count = set < merge.sets ? merge.parts : 0;
  const auto part = [&](uint32_t i) {
    return i < count ? parts.as<Moments<Real>>()[merge.index(set, i)] : Moments<Real>{};
  };
  const Real origin = part(0).pivot;
  // Usually these are all, and the parts are read only once.
  Moments<Real> own[SetMerge::kOwn];
#pragma unroll
  for (int i = 0; i < SetMerge::kOwn; ++i) own[i] = part(place.member + i * merge.team.threads);
  Team<Real, false> team(merge.team, 0);
  const Moments<Real> moments = merge_moments<Real>(
      origin,
      [&](auto visit) {
#pragma unroll
        for (const Moments<Real>& one : own) visit(one);
#pragma unroll 2
        for (uint32_t i = place.member + SetMerge::kOwn * merge.team.threads; i < count;
             i += merge.team.threads) {
          visit(part(i));
        }
      },
      [&](auto& values) { team.template reduce<Sum>(values); });
  if (count == 0) return;
  store_statistics(norm, set, moments.inverse_deviation(norm.epsilon), moments, place.member,
                   merge.team.threads);
}

// Measures in one pass that leaves its moments in `parts`, which has room for `most_parts` of each
// slab's channels.
template <typename V>
void measure(const TileNormForward& norm, Array parts, int64_t most_parts, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const Phases phases = {.measures = true};
  const Tiling tiling =
      plan_streamed_tiles(shape.slabs(), V::needs("tile_forward", 1), phases, most_parts);
  tiling.launch(tile_norm_forward_kernel<V>, stream, norm, phases, parts);
  SetMerge(norm.unfolded(), shape.slabs_per_sample() * tiling.parts * norm.folds)
      .launch(merge_sets_kernel<typename V::Real>, stream, norm, parts);
}

template <typename V>
void apply(const TileNormForward& norm, bool after_measuring, cudaStream_t stream) {
  Tiling tiling =
      plan_streamed_tiles(norm.shape.slabs(), V::needs("tile_forward", 1), {.applies = true});
  tiling.reversed = after_measuring;
  tiling.launch(tile_norm_forward_kernel<V>, stream, norm, Phases{.applies = true}, Array());
}

// Does it all in one pass if the sets fit the chip, and says whether they did.
bool kept_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (norm.shape.slabs_per_sample() > 1) return false;
  std::optional<Tiling> kept;
  with_variant(norm.shape, {norm.x, norm.y}, [&]<typename V>(V) {
    kept =
        plan_kept_tiles(norm.shape.slabs(), V::needs("tile_forward", 1), norm.shape.set_channels);
    const Phases phases = {true, static_cast<bool>(norm.y)};
    if (kept) kept->launch(tile_norm_forward_kernel<V>, stream, norm, phases, Array());
  });
  return kept.has_value();
}

// Makes measuring store a statistic, in `spare` unless it is a result, and returns it for applying.
Parameter handed_on(const TileNorm& norm, Array& statistic, Array spare) {
  if (!statistic) statistic = spare;
  return {statistic, norm.statistic_of(norm.shape.channels)};
}

template <typename V>
void two_passes(TileNormForward norm, const TileNormForwardScratch& scratch, cudaStream_t stream) {
  norm.given.rstd = handed_on(norm, norm.statistics.rstd, scratch.spare.rstd);
  norm.given.pivot = handed_on(norm, norm.statistics.pivot, scratch.spare.pivot);
  norm.given.offset = handed_on(norm, norm.statistics.offset, scratch.spare.offset);
  measure<V>(norm, scratch.parts, max_summing_parts(norm.shape.slabs()), stream);
  if (norm.y) apply<V>(norm, true, stream);
}

}  // namespace

void tile_norm_forward(const TileNormForward& norm, Scratch scratch, cudaStream_t stream) {
  Scratch layout = scratch;
  const TileNormForwardScratch parts(layout, norm.shape, compute_dtype(norm.x.dtype));
  if (whole_set_forward(norm, stream) || small_tile_forward(norm, SmallJob::kMeasure, stream) ||
      band_forward(norm, stream) || strip_forward(norm, stream) ||
      crew_forward(norm, scratch, stream))
    return;
  const auto joined = norm.y ? std::nullopt : in_whole_chunks(norm);
  if (const int64_t most_parts = joined ? parts_for_joined(norm.shape, joined->shape) : 0) {
    return with_variant(joined->shape, {norm.x}, [&]<typename V>(V) {
      measure<V>(*joined, parts.parts, most_parts, stream);
    });
  }
  if (kept_forward(norm, stream)) return;
  with_variant(norm.shape, {norm.x, norm.y},
               [&]<typename V>(V) { two_passes<V>(norm, parts, stream); });
}

void tile_train_forward(TileNormForward norm, Scratch scratch, cudaStream_t stream) {
  const TileTrainScratch parts(scratch, norm.shape, compute_dtype(norm.x.dtype));
  if (few_rows_forward(norm, stream) || small_tile_forward(norm, SmallJob::kTrain, stream) ||
      (!in_whole_chunks(norm) && kept_forward(norm, stream)))
    return;
  GivenStatistics measured = {};
  measured.var = handed_on(norm, norm.var, parts.spare_var);
  measured.pivot = handed_on(norm, norm.statistics.pivot, parts.spare.pivot);
  measured.offset = handed_on(norm, norm.statistics.offset, parts.spare.offset);
  TileNormForward measuring = norm;
  measuring.y = {};
  tile_norm_forward(measuring, parts.for_measuring, stream);
  norm.given = measured;
  if (norm.y) tile_apply_forward(norm, stream);
}

void tile_apply_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (direct_apply_forward(norm, stream) || small_tile_forward(norm, SmallJob::kApply, stream))
    return;
  const TileNormForward best = in_whole_chunks(norm).value_or(norm);
  with_variant(best.shape, {norm.x, norm.y},
               [&]<typename V>(V) { apply<V>(best, norm.just_measured(), stream); });
}

}  // namespace jax_norms
