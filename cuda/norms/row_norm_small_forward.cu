// The forward pass of row_norm_small.cuh.
#include "common/tuning.h"
#include "norms/row_norm_small.cuh"

namespace jax_norms {
namespace {

struct SmallRows {
  // These fit the cache line that any launch fetches, and are all that plain RMS norm reads.
  void *x, *y;
  const float* scale;
  float* rstd;
  uint32_t row_pieces;
  float inverse_width, epsilon, scale_offset;

  const float* bias;
  float *pivot, *offset;
};

// Plain RMS norm, or with kCentered layer norm.
template <typename P, int kPieces, bool kCentered>
__global__ void __launch_bounds__(kMaxSmallBlock)
    small_row_forward_kernel(const __grid_constant__ SmallRows rows) {
  const auto column = [](int p) { return threadIdx.x + p * blockDim.x; };
  const auto inside = [&](int p) { return column(p) < rows.row_pieces; };
  const uint32_t first = blockIdx.x * rows.row_pieces;
  P pieces[kPieces], origin;
  if (kCentered) origin.start(rows.x, first);
  typename P::Values x[kPieces], scale[kPieces], bias[kPieces] = {};
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    if (inside(p)) pieces[p].start(rows.x, first + column(p));
    const uint32_t entry = min(column(p), rows.row_pieces - 1);
    P::load_vector(rows.scale, entry, scale[p]);
    if (kCentered && rows.bias) P::load_vector(rows.bias, entry, bias[p]);
  }
#pragma unroll
  for (int p = 0; p < kPieces; ++p) pieces[p].read(x[p]);

  Moments<float> moments = {};
  if constexpr (kCentered) {
    typename P::Values first_values;
    origin.read(first_values);
    moments = merge_moments<float>(
        first_values[0],
        [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kPieces * P::kCount; ++i) {
            if (inside(i / P::kCount)) visit({1, x[i / P::kCount][i % P::kCount], 0, 0});
          }
        },
        [](auto& sums) {
          __syncthreads();
          sum_block(sums);
        });
  } else {
    float squares[] = {fold<Sum, kPieces>([&](int p) { return dot(x[p], x[p]); })};
    sum_block(squares);
    moments.squares = squares[0];
  }

  const SetStatistics<float> statistics = {
      rsqrt(fma(moments.squares, rows.inverse_width, rows.epsilon)), moments.pivot, moments.offset};
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
#pragma unroll
    for (int i = 0; i < P::kCount; ++i) {
      x[p][i] = statistics.normalize(x[p][i]) * (scale[p][i] + rows.scale_offset);
      if (kCentered) x[p][i] += bias[p][i];
    }
    P::store(rows.y, first + column(p), x[p], inside(p));
  }
  if (threadIdx.x > 0) return;
  save_statistics(
      {{rows.rstd}, {kCentered ? rows.pivot : nullptr}, {kCentered ? rows.offset : nullptr}},
      blockIdx.x, statistics.rstd, moments);
}

template <typename F, bool kChunked, int kPieces>
void launch_rows(const SmallRows& small, int64_t rows, bool centered, cudaStream_t stream) {
  using P = Piece<F, kChunked>;
  const int threads = round_up(ceil_div(small.row_pieces, kPieces), kWarp);
  launch(centered ? small_row_forward_kernel<P, kPieces, !kChunked>
                  : small_row_forward_kernel<P, kPieces, false>,
         rows, {threads}, stream, small);
}

template <typename F>
bool run(const RowNormForward& norm, cudaStream_t stream) {
  const auto [groups, rows, width] = norm.shape;
  const int pieces = row_pieces(width, F::kChunk);
  const bool chunked = pieces < width;
  // Layer norm has no instance for whole chunks, where the direct kernel is quick enough.
  if (pieces == 0 || (norm.centered && chunked)) return false;
  // Many blocks of a warp or two take longer to start than they save.
  const int most_pieces = pieces < 4 * kWarp ? 256 * pieces : chunked ? 1 << 19 : 3 << 19;
  if (rows * pieces > tuned("row_norm_small", "all_pieces", most_pieces)) return false;
  const SmallRows small = {
      .x = norm.x.data,
      .y = norm.y.data,
      .scale = norm.affine.scale.values.as<float>(),
      .rstd = norm.statistics.rstd.as<float>(),
      .row_pieces = static_cast<uint32_t>(pieces),
      .inverse_width = static_cast<float>(1.0 / width),
      .epsilon = static_cast<float>(norm.epsilon),
      .scale_offset = static_cast<float>(norm.affine.scale_offset),
      .bias = norm.affine.bias.values.as<float>(),
      .pivot = norm.statistics.pivot.as<float>(),
      .offset = norm.statistics.offset.as<float>(),
  };
  const auto start =
      chunked
          ? (pieces <= kMaxSmallBlock ? launch_rows<F, true, 1> : launch_rows<F, true, 4>)
          : (pieces <= 4 * kMaxSmallBlock ? launch_rows<F, false, 4> : launch_rows<F, false, 8>);
  start(small, rows, norm.centered, stream);
  return true;
}

}  // namespace

bool row_norm_forward_small(const RowNormForward& norm, cudaStream_t stream) {
  const bool suits = norm.centered
                         ? norm.affine.activation == Activation::kNone
                         : norm.plain() && !norm.statistics.pivot && !norm.statistics.offset;
  if (!suits || norm.residual || !norm.affine.scale.values || norm.shape.groups > 1 || !norm.y)
    return false;
  return try_one_dtype({norm.x, norm.y}, [&]<typename F>(F) { return run<F>(norm, stream); });
}

}  // namespace jax_norms
