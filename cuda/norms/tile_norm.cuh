// What the forward and backward kernels of tile_norm.h share.
#pragma once

#include "common/tiling.cuh"
#include "norms/activation.cuh"
#include "norms/moments.cuh"
#include "norms/tile_norm.h"

namespace jax_norms {

enum class Layout { kChannelsFirst, kChannelsLast, kParametersOnBefore };

// The block's table. The last three are sums, which other blocks of the cluster read.
enum Field : int { kScale, kBias, kRstd, kPivot, kOffset, kSlope, kIntercept, kOwn0, kOwn1, kOwn2 };
static_assert(kOwn2 + 1 == kTableFields);

// The variant of a kernel that suits some arrays.
template <typename AnyFormat, bool kIsAligned, Layout kAnyLayout>
struct TileVariant {
  using F = AnyFormat;
  using Real = typename F::Real;
  using Block = Tile<F, kIsAligned, kAnyLayout != Layout::kChannelsFirst,
                     kIsAligned && kAnyLayout != Layout::kParametersOnBefore>;
  static constexpr bool kAligned = kIsAligned;
  static constexpr Layout kLayout = kAnyLayout;
  static constexpr bool kOnBefore = kAnyLayout == Layout::kParametersOnBefore;

  static TileNeeds needs(const char* name, int arrays) {
    return {name, F::kChunk, kAligned, arrays, kOnBefore};
  }
};

template <typename Function>
void with_variant(SetsShape shape, std::initializer_list<Array> arrays, Function function) {
  const auto with_layout = [&]<typename F, bool kAligned>(F, std::bool_constant<kAligned>) {
    if (shape.parameters_on_before)
      return function(TileVariant<F, kAligned, Layout::kParametersOnBefore>());
    if (shape.after == 1) return function(TileVariant<F, kAligned, Layout::kChannelsLast>());
    function(TileVariant<F, kAligned, Layout::kChannelsFirst>());
  };
  using Mixed = Format<DType::kFloat32, true>;
  const int64_t last = shape.after == 1 ? shape.channels : shape.after;
  with_format(arrays, [&]<typename F>(F format) {
    if constexpr (std::is_same_v<typename F::Real, double>) {
      with_layout(format, std::false_type());
    } else if (last % F::kChunk == 0) {
      with_layout(format, std::true_type());
    } else if (shape.after > 1) {
      function(TileVariant<F, false, Layout::kChannelsFirst>());
    } else if (last % Mixed::kChunk == 0) {
      with_layout(Mixed(), std::true_type());
    } else {
      with_layout(Mixed(), std::false_type());
    }
  });
}

template <typename Real>
__device__ __forceinline__ Real entry_or(Parameter parameter, int64_t vector, int64_t index,
                                         Real absent) {
  return parameter.values ? parameter.values.as<Real>()[vector * parameter.group_stride + index]
                          : absent;
}

// `index` is the channel if each set has one, and otherwise its `statistic_of`.
template <typename Real>
__device__ __forceinline__ SetStatistics<Real> given_statistics(const TileNorm& norm,
                                                                int64_t sample, int64_t index) {
  const auto given = [&](Parameter from, Real absent) {
    return entry_or(from, sample, index, absent);
  };
  const Real rstd = given(norm.given.rstd, 0), var = given(norm.given.var, 1);
  const Real pivot = given(norm.given.pivot, 0), offset = given(norm.given.offset, 0);
  return {norm.given.rstd.values ? rstd : rsqrt(var + static_cast<Real>(norm.epsilon)), pivot,
          offset};
}

// Stores the copies of a set, which counts across samples. All `members` threads that have its
// moments call this. Only batch norm asks for the variance.
template <bool kVariance = true, typename Real>
__device__ __forceinline__ void store_statistics(const TileNormForward& norm, int64_t set,
                                                 Real rstd, const Moments<Real>& moments,
                                                 int member = 0, int members = 1) {
#pragma unroll 1
  for (int copy = member; copy < norm.statistic_copies; copy += members) {
    const int64_t index = set * norm.statistic_copies + copy;
    save_statistics(norm.statistics, index, rstd, moments);
    if (kVariance && norm.var) norm.var.as<Real>()[index] = moments.squares / moments.count;
  }
}

// With channels first and rows of at least `chunk - 1` elements, a chunk touches at most two rows.
struct ChunkRows {
  int first;     // The row of its first element.
  int in_first;  // Its elements from this one on are in the next row.

  static constexpr bool suit(int64_t after, int chunk) { return after >= chunk - 1; }

  ChunkRows() = default;

  // `element` may be up to a row before the start, which is then in row -1.
  __device__ ChunkRows(Divisor after, int element)
      : first(after.quotient(element + after.value()) - 1),
        in_first((first + 1) * after.value() - element) {}

  template <typename T>
  __device__ T pick(const T (&both)[2], int i) const {
    return i < in_first ? both[0] : both[1];
  }
};

// The sample and the group that a block works on.
struct TileOwner {
  uint32_t sample, group;

  __device__ TileOwner(const SetsShape& shape, uint32_t slab)
      : sample(shape.slabs_per_sample() == 1 ? slab : slab / static_cast<uint32_t>(shape.before)),
        group(shape.groups == 1 ? 0 : sample / static_cast<uint32_t>(shape.samples)) {}
};

// Fills the table with all that is given for the tile's channels.
template <typename V, typename Norm>
__device__ __forceinline__ void load_table(const Norm& norm, const typename V::Block& tile,
                                           TileOwner owner) {
  using Real = typename V::Real;
#pragma unroll 1
  for (int c = threadIdx.x; c < tile.channels; c += blockDim.x) {
    int64_t channel = tile.first_channel + c;
    if (V::kLayout == Layout::kChannelsLast && norm.repeats.value() > 1) {
      channel = norm.repeats.quotient(channel);
    } else if (V::kLayout == Layout::kChannelsLast && norm.folds > 1) {
      channel -= norm.period.quotient(channel) * norm.period.value();
    }
    const Real scale =
        V::kOnBefore ? 1 : entry_or<Real>(norm.affine.scale, owner.group, channel, 1);
    const Real bias = V::kOnBefore ? 0 : entry_or<Real>(norm.affine.bias, owner.group, channel, 0);
    Real slope, intercept;
    constexpr bool kBackward = std::is_same_v<Norm, TileNormBackward>;
    if constexpr (kBackward) {
      slope = entry_or<Real>(norm.slope, owner.sample, channel, 0);
      intercept = entry_or<Real>(norm.intercept, owner.sample, channel, 0);
    }
    // All the loads come first, so that they are waited for together.
    const SetStatistics<Real> statistics =
        given_statistics<Real>(norm, owner.sample, norm.statistic_of(channel));
    tile.entry(kScale, c) = scale;
    tile.entry(kBias, c) = bias;
    tile.entry(kRstd, c) = statistics.rstd;
    tile.entry(kPivot, c) = statistics.pivot;
    tile.entry(kOffset, c) = statistics.offset;
    if constexpr (kBackward) {
      tile.entry(kSlope, c) = slope;
      tile.entry(kIntercept, c) = intercept;
    }
  }
}

template <typename Block>
__device__ SetStatistics<typename Block::Real> statistics_of(const Block& tile, int channel) {
  return {tile.entry(kRstd, channel), tile.entry(kPivot, channel), tile.entry(kOffset, channel)};
}

// For a thread's channels, `(x - pivot) * gain + shift`: the activation's input, or the normalized
// value if the parameters are on `before`.
template <typename V>
struct ChannelMap {
  using Real = typename V::Real;
  static constexpr int kOwn = V::Block::kOwn;
  Real pivot[kOwn], gain[kOwn], shift[kOwn];

  // `statistics(own)` gives those of one of the thread's channels.
  template <typename Statistics>
  __device__ __forceinline__ ChannelMap(const typename V::Block& tile, Statistics statistics) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const SetStatistics<Real> own = statistics(i);
      pivot[i] = own.pivot;
      gain[i] = own.rstd * tile.own_entry(kScale, i);
      shift[i] = fma(-own.offset, gain[i], tile.own_entry(kBias, i));
    }
  }

  __device__ __forceinline__ explicit ChannelMap(const typename V::Block& tile)
      : ChannelMap(tile, [&](int own) { return statistics_of(tile, tile.own_channel(own)); }) {}

  __device__ Real distance(Real x, int i) const { return x - pivot[i % kOwn]; }
  __device__ Real from_distance(Real distance, int i) const {
    return fma(distance, gain[i % kOwn], shift[i % kOwn]);
  }
};

// The parameters of the positions in one batch, if they are on `before`. Loading them together
// costs one wait rather than one for each item.
template <typename V>
struct PositionParameters {
  using Real = typename V::Real;
  Real scale[kTileBatch], bias[kTileBatch];

  __device__ __forceinline__ PositionParameters(const Affine& affine, const typename V::Block& tile,
                                                uint32_t group,
                                                const typename V::Block::Batch& batch) {
    if constexpr (V::kOnBefore) {
      const Real scale_offset = affine.scale_offset;
      tile.for_each_item(batch, [&](const auto& item) {
        const int64_t position = item.run.mask ? tile.position(item.index) : 0;
        scale[item.nth] = entry_or<Real>(affine.scale, group, position, 1) + scale_offset;
        bias[item.nth] = entry_or<Real>(affine.bias, group, position, 0);
      });
    }
  }
};

// The slope and the intercept of a set, from its sums of scale * g * normalized and of scale * g.
template <typename Real>
__device__ __forceinline__ void sums_to_terms(const TileNorm& norm, Real rstd, Real (&sums)[2]) {
  const Real factor = -rstd * fast_reciprocal(static_cast<Real>(norm.shape.set_size()));
  sums[0] *= factor;
  sums[1] = norm.centered ? sums[1] * factor : 0;
}

// A launch in which each team merges one set from partial results [samples, rows, channels].
struct SetMerge {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kOwn = 4;  // Parts that a thread loads together.

  SetMerge(SetsShape shape, int64_t rows)
      : sets(shape.statistics() / shape.set_channels),
        parts(rows * shape.set_channels),
        team(shape_team(std::min<int64_t>(ceil_div(parts, kOwn), kMaxThreads), kMaxThreads, 1,
                        sets)),
        channels(shape.channels),
        sample_gap((rows - 1) * shape.channels),
        sets_per_sample(shape.channels / shape.set_channels),
        set_channels(shape.set_channels) {
    require(shape.statistics() / shape.set_channels < int64_t{1} << 31, "too many statistics");
  }

  template <typename... Arguments>
  void launch(void (*kernel)(SetMerge, Arguments...), cudaStream_t stream,
              Arguments... arguments) const {
    jax_norms::launch(kernel, ceil_div(sets, team.per_block), {team.block_threads()}, stream, *this,
                      arguments...);
  }

  __device__ uint32_t set_of(const TeamPlace& place) const {
    return blockIdx.x * team.per_block + place.team;
  }

  __device__ int64_t index(uint32_t set, uint32_t part) const {
    const int64_t row = set_channels.quotient(part);
    return sets_per_sample.quotient(set) * sample_gap + row * channels +
           (set - row) * set_channels.value() + part;
  }

  uint32_t sets, parts;
  TeamShape team;
  int64_t channels, sample_gap;
  Divisor sets_per_sample, set_channels;
};

}  // namespace jax_norms
