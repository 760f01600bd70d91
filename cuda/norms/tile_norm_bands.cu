// Layer and RMS norm over a middle axis with only a few elements after it, where a strip's accesses
// would not coalesce.
#include "common/band.cuh"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

struct alignas(8) RowParameters {
  float scale, bias;

  __device__ float apply(float normalized) const { return fma(normalized, scale, bias); }
};

// A squad's sums of g * normalized and of g along one row.
struct alignas(8) RowSums {
  float products, sum;
};

// normalized = (x - pivot) * rstd + shift, and d_x = rstd * scale * g + slope * normalized +
// intercept.
struct alignas(16) ColumnTerms {
  float rstd, shift, slope, intercept;
};

// The backward kernel's shared memory.
struct Tables {
  static constexpr int kRowBytes = sizeof(RowParameters) + sizeof(RowSums);
  static constexpr int kColumnBytes = sizeof(ColumnTerms) + sizeof(float);

  template <typename AnyBand>
  __device__ explicit Tables(const AnyBand& band)
      : parameters(band.template row_table<RowParameters>()),
        sums(reinterpret_cast<RowSums*>(parameters + band.room_rows())),
        terms(band.template column_table<ColumnTerms>()),
        pivots(reinterpret_cast<float*>(terms + band.columns())) {}

  RowParameters* parameters;
  RowSums* sums;
  ColumnTerms* terms;
  float* pivots;
};

template <typename AnyBand>
__device__ __forceinline__ void load_parameters(const Affine& affine, const AnyBand& band,
                                                RowParameters* table) {
  const float scale_offset = affine.scale_offset;
#pragma unroll 1
  for (int row = threadIdx.x; row < band.room_rows(); row += blockDim.x) {
    const int entry = band.first_row + min(row, band.rows - 1);
    table[row] = {entry_or<float>(affine.scale, band.group, entry, 1) + scale_offset,
                  entry_or<float>(affine.bias, band.group, entry, 0)};
  }
}

// Most columns have a mean near 0, and need one round. The rest take another, around that mean.
template <typename AnyBand>
__device__ __forceinline__ Moments<float> measure_column(AnyBand& band, bool centered,
                                                         float count) {
  float pivot = 0;
#pragma unroll 1
  for (int round = 0;; ++round) {
    float sums[2] = {};
    band.down_column([&](const auto& batch) {
      float x[kBandBatch];
      band.read(0, batch, x);
      if (round > 0) {
#pragma unroll
        for (float& value : x) value -= pivot;
        batch.clear_outside(x);
      }
      sums[0] += fold<Sum, kBandBatch>([&](int i) { return x[i]; });
      sums[1] += dot(x, x);
    });
    band.sum_columns(sums);
    const auto moments = Moments<float>::around(pivot, count, centered ? sums[0] : 0, sums[1]);
    // Every block of the squad has the same sums, and so the same answer.
    const bool again = round < kLastColumnRound && centered && moments.cancelled();
    if (!__syncthreads_or(again)) return moments;
    pivot = again ? moments.mean() : pivot;
  }
}

template <typename F>
__global__ void __launch_bounds__(kMaxBandBlock, 2)
    band_forward_kernel(const __grid_constant__ Bands bands,
                        const __grid_constant__ TileNormForward norm) {
  Band<F, 1> band(bands, {norm.x});
  RowParameters* const parameters = band.template row_table<RowParameters>();
  load_parameters(norm.affine, band, parameters);
  const float epsilon = norm.epsilon;
  do {
    band.await();
    const Moments<float> moments = measure_column(band, norm.centered, bands.rows);
    const float rstd = moments.inverse_deviation(epsilon), shift = -moments.offset * rstd;
    if (band.leads()) save_statistics(norm.statistics, band.set(), rstd, moments);
    band.down_column([&](const auto& batch) {
      float y[kBandBatch];
      band.read(0, batch, y);
#pragma unroll
      for (int i = 0; i < kBandBatch; ++i) {
        const RowParameters own = parameters[batch.row(i)];
        y[i] = own.apply(fma(y[i] - moments.pivot, rstd, shift));
      }
      activate(norm.affine.activation, y);
      band.write(batch, y);
    });
  } while (band.store_and_advance(norm.y, {norm.x}));
}

// Waits for the sample, and leaves each column's terms and pivot in the tables.
template <typename AnyBand>
__device__ __forceinline__ void derive_terms(const TileNormBackward& norm, AnyBand& band,
                                             const Tables& tables) {
  const float rstd = norm.given.rstd.values.as<float>()[band.set()];
  const float pivot = entry_or<float>(norm.given.pivot, 0, band.set(), 0);
  const float shift = -entry_or<float>(norm.given.offset, 0, band.set(), 0) * rstd;
  band.await();
  float sums[2] = {};
  band.down_column([&](const auto& batch) {
    float normalized[kBandBatch], g[kBandBatch];
    RowParameters own[kBandBatch];
    band.read(0, batch, normalized);
    band.read(1, batch, g);
#pragma unroll
    for (int i = 0; i < kBandBatch; ++i) {
      own[i] = tables.parameters[batch.row(i)];
      normalized[i] = fma(normalized[i] - pivot, rstd, shift);
    }
    batch.clear_outside(normalized);
    backpropagate(norm.affine.activation, g, [&](int i) { return own[i].apply(normalized[i]); });
#pragma unroll
    for (int i = 0; i < kBandBatch; ++i) g[i] *= own[i].scale;
    sums[0] += dot(g, normalized);
    sums[1] += fold<Sum, kBandBatch>([&](int i) { return g[i]; });
  });
  band.sum_columns(sums);
  if (band.member == 0) {
    sums_to_terms(norm, rstd, sums);
    tables.terms[band.column] = {rstd, shift, sums[0], sums[1]};
    tables.pivots[band.column] = pivot;
  }
  __syncthreads();
}

// Writes d_x along some neighbouring rows, and adds to their sums.
template <typename AnyBand>
__device__ __forceinline__ void apply_along_rows(Activation activation, const AnyBand& band,
                                                 const Tables& tables, int row) {
  constexpr int kRows = AnyBand::kRowsAlong, kTogether = 3;
  const auto parameters = RowEntries<RowParameters, kRows>::at(tables.parameters, row);
  auto sums = RowEntries<RowSums, kRows>::at(tables.sums, row);
  const auto apply = [&]<int kColumns>(int first, std::integral_constant<int, kColumns>) {
    const auto offset = [&](int i) {
      return band.offset_of(row + i % kRows, first) + i / kRows * AnyBand::kElementBytes;
    };
    ColumnTerms terms[kColumns];
    float normalized[kColumns * kRows], g[kColumns * kRows];
#pragma unroll
    for (int i = 0; i < kColumns * kRows; ++i) {
      const int c = i / kRows;
      terms[c] = tables.terms[first + c];
      const float distance = band.read(0, offset(i)) - tables.pivots[first + c];
      normalized[i] = fma(distance, terms[c].rstd, terms[c].shift);
      g[i] = band.read(1, offset(i));
    }
    backpropagate(activation, g,
                  [&](int i) { return parameters.values[i % kRows].apply(normalized[i]); });
#pragma unroll
    for (int i = 0; i < kColumns * kRows; ++i) {
      const ColumnTerms& own = terms[i / kRows];
      sums.values[i % kRows].products += g[i] * normalized[i];
      sums.values[i % kRows].sum += g[i];
      const float through_statistics = fma(own.slope, normalized[i], own.intercept);
      band.write(offset(i),
                 fma(g[i] * parameters.values[i % kRows].scale, own.rstd, through_statistics));
    }
  };
  int column = 0;
#pragma unroll 1
  for (; column + kTogether <= band.columns(); column += kTogether)
    apply(column, std::integral_constant<int, kTogether>());
#pragma unroll 1
  for (; column < band.columns(); ++column) apply(column, std::integral_constant<int, 1>());
  sums.at(tables.sums, row) = sums;
}

// The last two arrays, [squads, rows], receive each squad's RowSums.
template <typename F>
__global__ void __launch_bounds__(kMaxBandBlock, 2)
    band_backward_kernel(const __grid_constant__ Bands bands,
                         const __grid_constant__ TileNormBackward norm, Array products_by_squad,
                         Array sums_by_squad) {
  constexpr int kRows = Band<F, 2>::kRowsAlong;
  Band<F, 2> band(bands, {norm.x, norm.d_y});
  const Tables tables(band);
  load_parameters(norm.affine, band, tables.parameters);
#pragma unroll 1
  for (int row = threadIdx.x; row < band.room_rows(); row += blockDim.x) tables.sums[row] = {};
  do {
    derive_terms(norm, band, tables);
#pragma unroll 1
    for (int row = threadIdx.x * kRows; row < band.rows; row += blockDim.x * kRows)
      apply_along_rows(norm.affine.activation, band, tables, row);
  } while (band.store_and_advance(norm.d_x, {norm.x, norm.d_y}));
#pragma unroll 1
  for (int row = threadIdx.x; row < band.rows; row += blockDim.x) {
    const int64_t index = int64_t{band.squad} * bands.rows + band.first_row + row;
    if (products_by_squad) products_by_squad.as<float>()[index] = tables.sums[row].products;
    if (sums_by_squad) sums_by_squad.as<float>()[index] = tables.sums[row].sum;
  }
}

}  // namespace

bool band_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (!norm.shape.parameters_on_before || !norm.y) return false;
  return try_one_dtype({norm.x, norm.y}, [&]<typename F>(F) {
    const auto kernel = band_forward_kernel<F>;
    const auto needs = Band<F, 1>::needs("band_forward", kernel, sizeof(RowParameters), 0);
    const auto bands = plan_bands(norm.shape.columns(), needs);
    if (bands) bands->launch(kernel, stream, norm);
    return bands.has_value();
  });
}

bool band_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                   cudaStream_t stream) {
  if (!norm.shape.parameters_on_before || !norm.d_x) return false;
  return try_one_dtype({norm.x, norm.d_y, norm.d_x}, [&]<typename F>(F) {
    const auto kernel = band_backward_kernel<F>;
    const auto needs =
        Band<F, 2>::needs("band_backward", kernel, Tables::kRowBytes, Tables::kColumnBytes);
    const auto bands = plan_bands(norm.shape.columns(), needs);
    if (bands) launch_summing_squads(*bands, kernel, norm, scratch, stream);
    return bands.has_value();
  });
}

}  // namespace jax_norms
