// Layer and RMS norm over a middle axis, with a lane for each column. The statistics then stay in
// a thread's registers and a warp shares each parameter, which takes far fewer instructions than a
// tile does, at any alignment.
#include "common/strip.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

// For each multiprocessor. Before Ampere, one has too few threads for three.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kForwardBlocks = 2;
#else
constexpr int kForwardBlocks = 3;
#endif

enum RowField : int { kRowScale, kRowBias, kRowProducts, kRowSum };

template <typename Words>
using ForwardStrip = Strip<Words, 1, kRowBias + 1>;
template <typename Words>
using BackwardStrip = Strip<Words, 2, kRowSum + 1>;

__device__ __forceinline__ auto parameter_loader(const Affine& affine, uint32_t group) {
  return [&affine, group](int row, auto entry) {
    const float scale = entry_or<float>(affine.scale, group, row, 1);
    entry(kRowBias) = entry_or<float>(affine.bias, group, row, 0);
    entry(kRowScale) = scale + static_cast<float>(affine.scale_offset);
  };
}

// Reads a batch of x, normalized.
template <typename AnyStrip>
__device__ __forceinline__ void read_normalized(
    const AnyStrip& strip, const typename AnyStrip::Batch& batch,
    const SetStatistics<float> (&statistics)[AnyStrip::kOwn], typename AnyStrip::Values& values) {
  strip.read(batch, 0, values);
#pragma unroll
  for (int i = 0; i < AnyStrip::kCount; ++i) {
    const auto [rstd, pivot, offset] = statistics[i % AnyStrip::kOwn];
    values[i] = fma(values[i] - pivot, rstd, -offset * rstd);
  }
}

template <typename Words>
__global__ void __launch_bounds__(kMaxStripBlock, kForwardBlocks)
    strip_forward_kernel(const __grid_constant__ Strips strips,
                         const __grid_constant__ TileNormForward norm) {
  using Own = ForwardStrip<Words>;
  constexpr int kOwn = Own::kOwn;
  Own strip(strips);
  const float epsilon = norm.epsilon;
  strip.for_each_strip({norm.x}, parameter_loader(norm.affine, strip.group), [&](auto& trips) {
    // Most columns have a mean near 0, and need one round. The rest take another, around that mean.
    Moments<float> moments[kOwn] = {};
#pragma unroll 1
    for (int round = 0;; ++round) {
      float sums[kOwn][2] = {};
      trips.go_out([&](const auto& batch) {
        typename Own::Values x;
        strip.read(batch, 0, x);
#pragma unroll
        for (int i = 0; i < Own::kCount; ++i) x[i] -= moments[i % kOwn].pivot;
        strip.clear_outside(batch, x);
#pragma unroll
        for (int i = 0; i < Own::kCount; ++i) {
          sums[i % kOwn][0] += x[i];
          sums[i % kOwn][1] = fma(x[i], x[i], sums[i % kOwn][1]);
        }
      });
      strip.sum_columns(sums);
      bool again = false;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        moments[i] = Moments<float>::around(moments[i].pivot, strips.rows,
                                            norm.centered ? sums[i][0] : 0, sums[i][1]);
        if (round < kLastColumnRound && norm.centered && moments[i].cancelled()) {
          moments[i].pivot = moments[i].mean();
          again = true;
        }
      }
      // Every warp of the squad has the same sums, and so the same answer.
      if (!__any_sync(~0u, again)) break;
    }

    SetStatistics<float> statistics[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      statistics[i] = {moments[i].inverse_deviation(epsilon), moments[i].pivot, moments[i].offset};
      if (strip.leads() && strip.own.home && i < strip.own.columns)
        save_statistics(norm.statistics, strip.own.first_column + i, statistics[i].rstd,
                        moments[i]);
    }
    trips.come_back([&](const auto& batch) {
      typename Own::Values y;
      typename Own::RowValues scale, bias;
      read_normalized(strip, batch, statistics, y);
      strip.read_rows(batch, kRowScale, scale);
      strip.read_rows(batch, kRowBias, bias);
#pragma unroll
      for (int i = 0; i < Own::kCount; ++i) y[i] = fma(y[i], scale[i / kOwn], bias[i / kOwn]);
      activate(norm.affine.activation, y);
      strip.store(batch, norm.y, y);
    });
  });
}

// The last two arrays, [squads, rows], receive each squad's sums of g * normalized and of g.
template <typename Words>
__global__ void __launch_bounds__(kMaxStripBlock, 2)
    strip_backward_kernel(const __grid_constant__ Strips strips,
                          const __grid_constant__ TileNormBackward norm, Array products_by_squad,
                          Array sums_by_squad) {
  using Own = BackwardStrip<Words>;
  using Values = typename Own::Values;
  constexpr int kOwn = Own::kOwn;
  Own strip(strips);
  SetStatistics<float> statistics[kOwn], next[kOwn];
  const auto load_statistics = [&](int64_t shift) {
    const Words words = strip.words_at(shift);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const auto given = [&](Parameter from) {
        return i < words.columns ? entry_or<float>(from, 0, words.first_column + i, 0) : 0;
      };
      next[i] = {given(norm.given.rstd), given(norm.given.pivot), given(norm.given.offset)};
    }
  };
  load_statistics(0);

  // Calls `visit(normalized, g, scale)`. The first two are 0 outside the array.
  const auto with_gradients = [&](const auto& batch, auto visit) {
    Values normalized, g;
    typename Own::RowValues scale, bias;
    read_normalized(strip, batch, statistics, normalized);
    strip.read(batch, 1, g);
    strip.read_rows(batch, kRowScale, scale);
    strip.read_rows(batch, kRowBias, bias);
    backpropagate(norm.affine.activation, g,
                  [&](int i) { return fma(normalized[i], scale[i / kOwn], bias[i / kOwn]); });
    strip.clear_outside(batch, normalized, g);
    visit(normalized, g, scale);
  };

  const auto parameters = parameter_loader(norm.affine, strip.group);
  strip.for_each_strip({norm.x, norm.d_y}, parameters, [&](auto& trips) {
    memcpy(statistics, next, sizeof(next));
    if (!trips.last()) load_statistics(trips.next_shift());
    float terms[kOwn][2] = {};
    trips.go_out([&](const auto& batch) {
      with_gradients(batch, [&](const Values& normalized, const Values& g, const auto& scale) {
        float by_row[2 * kStripBatch];
#pragma unroll
        for (int i = 0; i < Own::kCount; ++i) {
          const int row = i / kOwn, own = i % kOwn;
          const float both[] = {g[i] * normalized[i], g[i]};
#pragma unroll
          for (int k = 0; k < 2; ++k) {
            terms[own][k] = fma(both[k], scale[row], terms[own][k]);
            float& total = by_row[k * kStripBatch + row];
            total = own == 0 ? both[k] : total + both[k];
          }
        }
        if (products_by_squad || sums_by_squad) strip.add_to_rows(batch, kRowProducts, by_row);
      });
    });
    strip.sum_columns(terms);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sums_to_terms(norm, statistics[i].rstd, terms[i]);

    trips.come_back([&](const auto& batch) {
      with_gradients(batch, [&](const Values& normalized, Values& g, const auto& scale) {
#pragma unroll
        for (int i = 0; i < Own::kCount; ++i) {
          const auto [slope, intercept] = terms[i % kOwn];
          g[i] = fma(g[i] * scale[i / kOwn], statistics[i % kOwn].rstd,
                     fma(slope, normalized[i], intercept));
        }
        strip.store(batch, norm.d_x, g);
      });
    });
  });
  strip.for_each_row([&](int row, auto entry) {
    const int64_t index = int64_t{strip.squad} * strips.rows + row;
    if (products_by_squad) products_by_squad.as<float>()[index] = entry(kRowProducts);
    if (sums_by_squad) sums_by_squad.as<float>()[index] = entry(kRowSum);
  });
}

// Calls `launcher` with the StripWords for these arrays, if there are any, and returns its answer.
template <typename Launcher>
bool with_strip_words(SetsShape shape, std::initializer_list<Array> arrays, Launcher launcher) {
  return shape.parameters_on_before && try_one_dtype(arrays, [&]<typename F>(F) {
           constexpr bool kPairs = StripWords<F, false>::kOwn == 2;
           return shape.channels % 2 ? launcher(StripWords<F, kPairs>())
                                     : launcher(StripWords<F, false>());
         });
}

}  // namespace

bool strip_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (!norm.y) return false;
  return with_strip_words(norm.shape, {norm.x, norm.y}, [&]<typename Words>(Words) {
    const auto kernel = strip_forward_kernel<Words>;
    const auto strips =
        plan_strips(norm.shape.columns(), ForwardStrip<Words>::needs("strip_forward", kernel));
    if (strips) strips->launch(kernel, stream, norm);
    return strips.has_value();
  });
}

bool strip_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                    cudaStream_t stream) {
  static_assert(kMinLaneChannels <= kWarp, "the scratch memory must have a row for each squad");
  if (!norm.d_x) return false;
  return with_strip_words(norm.shape, {norm.x, norm.d_y, norm.d_x}, [&]<typename Words>(Words) {
    const auto kernel = strip_backward_kernel<Words>;
    const auto strips =
        plan_strips(norm.shape.columns(), BackwardStrip<Words>::needs("strip_backward", kernel));
    if (strips) launch_summing_squads(*strips, kernel, norm, scratch, stream);
    return strips.has_value();
  });
}

}  // namespace jax_norms
