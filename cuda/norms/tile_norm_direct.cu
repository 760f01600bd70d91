// Applies given statistics in the fewest instructions: a thread takes one chunk and is done. That
// suits small inputs, whose time is mostly that of fetching code and arguments, and channels first.
#include "common/columns.cuh"
#include "common/tuning.h"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

constexpr int kFewChunks = 1 << 19;
constexpr int kMostChunks = 1 << 27;  // An element's index plus a row's length must fit an int.

enum Vector : int { kScales, kBiases, kPivots, kOffsets, kVariances, kVectors };

struct Direct {
  const Bits* x;
  Bits* y;
  const float* vectors[kVectors];
  uint32_t chunks;
  // A row, and the channels. They count chunks if they consist of whole ones.
  Divisor run, channels;
  float epsilon;
  Activation activation;
};

// A chunk has kOwn channels: all its elements' with channels last, and otherwise one or two.
template <typename F, int kOwn>
__global__ void direct_apply_kernel(const __grid_constant__ Direct direct) {
  constexpr bool kChannelsLast = kOwn == F::kChunk;
  const uint32_t chunk = blockIdx.x * blockDim.x + threadIdx.x;
  if (chunk >= direct.chunks) return;
  Bits bits[1];
  load_chunk<F>({}, reinterpret_cast<const char*>(direct.x + chunk), bits[0]);
  const ChunkRows rows(direct.run, chunk * F::kChunk);
  const uint32_t run = kChannelsLast ? chunk : kOwn == 1 ? direct.run.quotient(chunk) : rows.first;
  const uint32_t channel = run - direct.channels.quotient(run) * direct.channels.value();
  const uint32_t channels[] = {channel, channel + 1 == direct.channels.value() ? 0 : channel + 1};
  float own[kVectors][kOwn];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (float& value : own[v]) value = v == kScales || v == kVariances;
    if (!direct.vectors[v]) continue;
    if constexpr (kChannelsLast) {
      load_entries<F>(direct.vectors[v] + channel * kOwn, own[v]);
    } else {
#pragma unroll
      for (int c = 0; c < kOwn; ++c) own[v][c] = __ldg(direct.vectors[v] + channels[c]);
    }
  }

  float x[F::kChunk];
  unpack<F>({}, bits, x);
#pragma unroll
  for (int i = 0; i < F::kChunk; ++i) {
    const auto mapped = [&](int c) {
      const float gain = rsqrt(own[kVariances][c] + direct.epsilon) * own[kScales][c];
      return fma(x[i] - own[kPivots][c], gain, fma(-own[kOffsets][c], gain, own[kBiases][c]));
    };
    x[i] = kOwn == 2 ? rows.pick({mapped(0), mapped(kOwn - 1)}, i) : mapped(i % kOwn);
  }
  // The hint keeps the activations out of the code that is fetched first.
  if (__builtin_expect(direct.activation != Activation::kNone, 0)) activate(direct.activation, x);
  pack<F>({}, x, bits);
  store_chunk<F>({}, reinterpret_cast<char*>(direct.y + chunk), bits[0]);
}

template <typename F>
bool run(const TileNormForward& norm, cudaStream_t stream) {
  const SetsShape shape = norm.shape;
  const bool channels_last = shape.after == 1, whole_rows = shape.after % F::kChunk == 0;
  const int64_t count = shape.before * shape.channels * shape.after, chunks = count / F::kChunk;
  const bool in_chunks = channels_last
                             ? shape.channels % F::kChunk == 0
                             : count % F::kChunk == 0 && ChunkRows::suit(shape.after, F::kChunk);
  if (!in_chunks) return false;
  // With channels last, a thread reads ten times as many bytes of vectors as of data. After
  // measuring, tiles start with what the L2 cache still holds.
  const int usual = channels_last ? 1 << 17 : norm.just_measured() ? kFewChunks : kMostChunks;
  if (chunks > std::min(tuned("tile_direct", "chunks", usual), kMostChunks)) return false;
  const auto vector = [](Parameter parameter) { return parameter.values.as<const float>(); };
  const Direct direct = {
      .x = norm.x.as<Bits>(),
      .y = norm.y.as<Bits>(),
      .vectors = {vector(norm.affine.scale), vector(norm.affine.bias), vector(norm.given.pivot),
                  vector(norm.given.offset), vector(norm.given.var)},
      .chunks = static_cast<uint32_t>(chunks),
      .run = Divisor(whole_rows ? shape.after / F::kChunk : shape.after),
      .channels = Divisor(channels_last ? shape.channels / F::kChunk : shape.channels),
      .epsilon = static_cast<float>(norm.epsilon),
      .activation = norm.affine.activation,
  };
  const int threads = tuned("tile_direct", "threads", chunks > kFewChunks ? 256 : 128);
  launch(channels_last ? direct_apply_kernel<F, F::kChunk>
         : whole_rows  ? direct_apply_kernel<F, 1>
                       : direct_apply_kernel<F, 2>,
         ceil_div(chunks, threads), {threads}, stream, direct);
  return true;
}

}  // namespace

bool direct_apply_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (norm.shape.groups > 1) return false;
  return try_one_dtype({norm.x, norm.y}, [&]<typename F>(F) { return run<F>(norm, stream); });
}

}  // namespace jax_norms
