// Group norm in one launch, for slabs of any size up to a few times the GPU's shared memory. With
// channels last a slab is a sample, and every block has a part of every set. With channels first it
// is one set.
#include "common/column_sums.h"
#include "common/crew.cuh"
#include "norms/tile_norm_steps.cuh"

namespace jax_norms {
namespace {

constexpr int kChannelFields = kBias + 1;

// Whether slabs differ in their channels.
template <typename V>
constexpr bool kSlabIsSet = V::kLayout == Layout::kChannelsFirst;

SlabsShape crew_slabs(SetsShape shape) {
  if (shape.after == 1) return shape.slabs();
  return {shape.statistics() / shape.set_channels, shape.after, shape.set_channels, false};
}

template <typename V>
__device__ uint32_t first_channel(const TileNorm& norm, uint32_t slab) {
  if (!kSlabIsSet<V>) return 0;
  return slab * static_cast<uint32_t>(norm.shape.set_channels) %
         static_cast<uint32_t>(norm.shape.channels);
}

template <typename V>
__device__ __forceinline__ void load_parameters(const TileNorm& norm, const typename V::Block& tile,
                                                uint32_t slab) {
#pragma unroll 1
  for (int c = threadIdx.x; c < tile.channels; c += blockDim.x) {
    const uint32_t channel = first_channel<V>(norm, slab) + c;
    const float scale = entry_or<float>(norm.affine.scale, 0, channel, 1);
    tile.entry(kBias, c) = entry_or<float>(norm.affine.bias, 0, channel, 0);
    tile.entry(kScale, c) = scale;
  }
}

// A set's entry in a table of statistics.
__device__ SetStatistics<float> as_statistics(Message message) {
  return {message.values[0], message.values[1], message.values[2]};
}

// Like `normalize_batch`, but with all items under way together. A crew has too few warps to hide
// the latency of the activation otherwise.
template <typename V>
__device__ __forceinline__ void normalize_at_once(const TileNormForward& norm,
                                                  const typename V::Block& tile,
                                                  const ChannelMap<V>& map,
                                                  const typename V::Block::Batch& batch) {
  constexpr int kChunk = V::F::kChunk;
  float x[kTileBatch * kChunk];
  tile.read_batch(batch, norm.x, x);
#pragma unroll
  for (int i = 0; i < kTileBatch * kChunk; ++i) x[i] = map.from_distance(map.distance(x[i], i), i);
  activate(norm.affine.activation, x);
  Bits y[kTileBatch];
  pack<typename V::F>(norm.y, x, y);
  tile.for_each_item(batch, [&](const auto& item) { item.run.store_bits(norm.y, {y[item.nth]}); });
}

template <typename V>
__global__ void __launch_bounds__(kMaxCrewBlock, 2)
    crew_forward_kernel(const __grid_constant__ Crews crews,
                        const __grid_constant__ TileNormForward norm) {
  const typename V::Block tile(crews.tiling);
  CrewMember crew(crews, tile);
  auto trips = crew.set_out([&](const auto& batch) { tile.fetch(batch, 0, norm.x); });
  if (!kSlabIsSet<V>) load_parameters<V>(norm, tile, 0);
  Message* const by_set = crew.set_table(0);
  const int set_channels = crews.set_channels.value();

  while (!trips.done()) {
    measure_sets<V>(
        norm, tile, crews.sets, set_channels, [&](auto visit) { trips.peek(visit); },
        [&](auto visit) {
          trips.go_out(visit);
          if (!trips.last()) tile.prefetch_part(norm.x, trips.next_shift(), crews.ahead);
        },
        [&](int set) -> float& { return by_set[set].values[0]; },
        [&](int own) { return by_set[crew.set_of(own)].values[0]; },
        [&](int set) { return crews.tiling.shape.first_element(crew.slab(), set * set_channels); },
        [&](int set, const Moments<float>& moments) {
          crew.post(set, {moments.pivot, moments.offset, moments.squares});
        });
    crew.merge([&](int set, const Message* parts, int count, int member, int lanes) {
      const Moments<float> moments = merge_moments<float>(
          count > 0 ? parts[0].values[0] : 0,
          [&](auto visit) {
#pragma unroll 2
            for (int part = member; part < count; part += lanes) {
              const auto [pivot, offset, squares] = parts[part].values;
              visit({static_cast<float>(tile.positions_in(part) * set_channels), pivot, offset,
                     squares});
            }
          },
          [&](auto& values) { sum_shared_task(values, lanes); });
      return Message{moments.inverse_deviation(norm.epsilon), moments.pivot, moments.offset};
    });
    const int64_t slab = crew.slab();
    if (kSlabIsSet<V>) load_parameters<V>(norm, tile, slab);
    crew.receive();
    // The last block has the least data, and here the others are not waiting for it.
    if (tile.part + 1 == crews.tiling.parts) {
#pragma unroll 1
      for (int set = threadIdx.x; set < crews.sets; set += blockDim.x) {
        const auto [rstd, pivot, offset] = as_statistics(by_set[set]);
        store_statistics<false>(norm, slab * crews.sets + set, rstd,
                                {.pivot = pivot, .offset = offset});
      }
    }

    const ChannelMap<V> map(tile, [&](int own) { return as_statistics(by_set[crew.set_of(own)]); });
    trips.come_back([&](const auto& batch) { normalize_at_once<V>(norm, tile, map, batch); });
  }
}

// The last two arrays, [blocks, channels], receive each block's sums of g * normalized and of g.
template <typename V>
__global__ void __launch_bounds__(kMaxCrewBlock, 2)
    crew_backward_kernel(const __grid_constant__ Crews crews,
                         const __grid_constant__ TileNormBackward norm, Array products_by_block,
                         Array sums_by_block) {
  constexpr int kOwn = V::Block::kOwn;
  const typename V::Block tile(crews.tiling);
  CrewMember crew(crews, tile);
  const int set_channels = crews.set_channels.value();
  // Two tables take turns, so that a slab's statistics arrive during the round before its own.
  const auto statistics_in = [&](uint32_t round) { return crew.set_table(1 + round % 2); };
  const auto fetch_statistics = [&](uint32_t round, int64_t slab) {
#pragma unroll 1
    for (int set = threadIdx.x; set < crews.sets; set += blockDim.x) {
      const Parameter given[] = {norm.given.rstd, norm.given.pivot, norm.given.offset};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        copy_async<sizeof(float)>(
            shared_address(&statistics_in(round)[set].values[i]),
            given[i].values.as<float>() + (slab * crews.sets + set) * norm.statistic_copies);
      }
    }
    commit_copies();
  };
  fetch_statistics(crew.round(), crew.slab());
  auto trips = crew.set_out([&](const auto& batch) {
    tile.fetch(batch, 0, norm.x);
    tile.fetch(batch, 1, norm.d_y);
  });
  load_parameters<V>(norm, tile, crew.slab());
  const int channels = kSlabIsSet<V> ? norm.shape.channels : tile.channels;
  const auto total = [&](Array by_block, int channel) -> float& {
    return by_block.as<float>()[blockIdx.x * channels + channel];
  };
#pragma unroll 1
  for (int c = threadIdx.x; kSlabIsSet<V> && products_by_block && c < channels; c += blockDim.x) {
    total(products_by_block, c) = total(sums_by_block, c) = 0;
  }
  trips.peek([](const auto&) {});
  __syncthreads();

  while (!trips.done()) {
    const Message* const by_set = statistics_in(crew.round());
    const auto statistics = [&](int own) { return as_statistics(by_set[crew.set_of(own)]); };
    const ChannelMap<V> map(tile, statistics);
    float sums[2][kOwn] = {};
    trips.go_out([&](const auto& batch) {
      for_each_gradient<V>(norm, tile, map, 0, batch, [&](const auto& item, auto&... rest) {
        add_to_sums<V>(item, rest..., sums);
      });
    });
    if (!trips.last()) {
      tile.prefetch_part(norm.x, trips.next_shift(), crews.ahead);
      tile.prefetch_part(norm.d_y, trips.next_shift(), crews.ahead);
    }
    float scaled[2][kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[0][i] = statistics(i).normalized_sum(sums[0][i], sums[1][i]);
      scaled[0][i] = sums[0][i] * tile.own_entry(kScale, i);
      scaled[1][i] = sums[1][i] * tile.own_entry(kScale, i);
    }
    tile.sum_sets(crews.sets, set_channels, scaled,
                  [&](int set, const float (&both)[2]) { crew.post(set, {both[0], both[1]}); });
    if (!trips.last()) fetch_statistics(crew.round() + 1, crew.slab() + crews.count);
    crew.merge([&](int set, const Message* parts, int count, int member, int lanes) {
      float terms[2] = {};
#pragma unroll 2
      for (int part = member; part < count; part += lanes) {
        terms[0] += parts[part].values[0];
        terms[1] += parts[part].values[1];
      }
      sum_shared_task(terms, lanes);
      if (count > 0) sums_to_terms(norm, as_statistics(by_set[set]).rstd, terms);
      return Message{terms[0], terms[1]};
    });
    // This costs nothing while the block waits, and registers for running totals would slow it.
    if (products_by_block) {
      __syncthreads();
      tile.sum_channels(sums, [&](int c, const float (&both)[2]) {
        const uint32_t channel = first_channel<V>(norm, crew.slab()) + c;
        float &products = total(products_by_block, channel), &sum = total(sums_by_block, channel);
        const bool fresh = !kSlabIsSet<V> && crew.round() == 1;
        const float2 before = fresh ? float2{} : float2{products, sum};
        products = before.x + both[0];
        sum = before.y + both[1];
      });
    }
    if (kSlabIsSet<V>) load_parameters<V>(norm, tile, crew.slab() + crews.count);
    crew.receive();

    const GradientTerms<V> terms([&](int own) {
      const Message merged = crew.set_table(0)[crew.set_of(own)];
      return SetTerms<float>{statistics(own), merged.values[0], merged.values[1]};
    });
    trips.come_back([&](const auto& batch) {
      for_each_gradient<V>(norm, tile, map, 0, batch,
                           [&](const auto& item, const auto& distance, auto& g, float scale) {
                             terms.apply(map, distance, scale, g);
                             tile.store(item, norm.d_x, g);
                           });
    });
  }
}

// Calls `launcher` with the variant for these arrays, if crews have one, and returns its answer.
template <typename Launcher>
bool with_crew_variant(const TileNorm& norm, std::initializer_list<Array> arrays,
                       Launcher launcher) {
  const SetsShape shape = norm.shape;
  bool launched = false;
  if (norm.beside_collectives) return false;
  if (shape.groups > 1 || shape.slabs_per_sample() > 1 || shape.statistics() >> 30) return false;
  with_variant(shape, arrays, [&]<typename V>(V variant) {
    if constexpr (V::kAligned && !V::kOnBefore) launched = launcher(variant);
  });
  return launched;
}

}  // namespace

bool crew_forward(const TileNormForward& norm, Scratch scratch, cudaStream_t stream) {
  return norm.y && with_crew_variant(norm, {norm.x, norm.y}, [&]<typename V>(V) {
           const auto kernel = crew_forward_kernel<V>;
           const CrewNeeds needs = {V::needs("crew_forward", 1),
                                    reinterpret_cast<const void*>(kernel), kChannelFields, 1};
           const auto crews =
               plan_crews(crew_slabs(norm.shape), needs, norm.shape.set_channels, scratch);
           if (crews) crews->launch(kernel, stream, norm);
           return crews.has_value();
         });
}

bool crew_backward(const TileNormBackward& norm, Scratch scratch, cudaStream_t stream) {
  if (!norm.d_x) return false;
  return with_crew_variant(norm, {norm.x, norm.d_y, norm.d_x}, [&]<typename V>(V) {
    const auto kernel = crew_backward_kernel<V>;
    const CrewNeeds needs = {V::needs("crew_backward", 2), reinterpret_cast<const void*>(kernel),
                             kChannelFields, 3};
    const auto crews = plan_crews(crew_slabs(norm.shape), needs, norm.shape.set_channels, scratch);
    if (!crews) return false;
    const RowsShape rows = {1, crews->blocks(), norm.shape.channels};
    const int64_t count = norm.d_scale || norm.d_bias ? rows.rows * rows.width : 0;
    if (!scratch.has_room(2 * count, DType::kFloat32)) return false;
    const Array products = scratch.take(count, DType::kFloat32);
    const Array sums = scratch.take(count, DType::kFloat32);
    crews->launch(kernel, stream, norm, products, sums);
    sum_columns(rows, {products, norm.d_scale}, {sums, norm.d_bias}, stream);
    return true;
  });
}

}  // namespace jax_norms
