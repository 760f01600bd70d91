// Group norm with channels first, on sets that fit a block's registers. Such a set is one run of
// memory, so a team takes it as it would a row of layer norm, and chunks span the ends of the
// channels' rows. Unlike a tile's, its speed then does not depend on how long those are.
#include "common/tuning.h"
#include "norms/tile_norm.cuh"

namespace jax_norms {
namespace {

constexpr int kMaxBlock = 512;
constexpr int kMaxChunks = 4;

struct WholeSets {
  TeamShape team;
  int chunks;  // For each thread: 2 or kMaxChunks.
  uint32_t count, size, set_channels;
  Divisor sets, samples, after;  // Sets in a sample, and samples in a group.
  int channel_lane_bits;         // Of the threads that add up one channel's sums.

  int64_t blocks() const { return ceil_div(count, team.per_block); }
};

// The parameters of a chunk's two channels.
struct ChunkParameters {
  ChunkRows rows;
  float scale[2], bias[2];

  __device__ float apply(float normalized, int i) const {
    return fma(normalized, rows.pick(scale, i), rows.pick(bias, i));
  }
};

// A thread's chunks of its team's set.
template <typename F, int kChunks>
struct SetChunks {
  using Run = ChunkRun<F, kChunks>;

  __device__ __forceinline__ explicit SetChunks(const WholeSets& plan)
      : place(plan.team),
        set(blockIdx.x * plan.team.per_block + place.team),
        exists(set < plan.count),
        phase(set * plan.size % F::kChunk),
        run(Run::at(uint64_t{set} * plan.size - phase, place.member * F::kChunk,
                    plan.team.threads * F::kChunk, phase, exists ? phase + plan.size : 0)),
        plan_(plan) {}

  // Channels outside the set get those of one inside.
  __device__ __forceinline__ ChunkParameters parameters(const Affine& affine, int chunk) const {
    const uint32_t known_set = exists ? set : 0, sample = plan_.sets.quotient(known_set);
    const uint32_t group = plan_.samples.quotient(sample);
    const uint32_t first = (known_set - sample * plan_.sets.value()) * plan_.set_channels;
    ChunkParameters result = {
        ChunkRows(plan_.after, place.member * F::kChunk + chunk * run.spacing - phase)};
#pragma unroll
    for (uint32_t row = 0; row < 2; ++row) {
      const uint32_t channel = first + min(result.rows.first + row, plan_.set_channels - 1);
      result.scale[row] = entry_or<float>(affine.scale, group, channel, 1);
      result.bias[row] = entry_or<float>(affine.bias, group, channel, 0);
    }
    return result;
  }

  const TeamPlace place;
  const uint32_t set;  // Counting across samples.
  const bool exists;
  const int phase;
  const Run run;

 private:
  const WholeSets& plan_;
};

template <typename F, int kChunks>
__global__ void __launch_bounds__(kMaxBlock, 2)
    whole_set_forward_kernel(const __grid_constant__ WholeSets plan,
                             const __grid_constant__ TileNormForward norm) {
  const SetChunks<F, kChunks> own(plan);
  Bits bits[kChunks];
  own.run.load_bits(norm.x, bits);
  ChunkParameters parameters = own.parameters(norm.affine, 0);
  float x[kChunks * F::kChunk];
  unpack<F>(norm.x, bits, x);

  Team<float, false> team(plan.team, 0);
  const Moments<float> moments = measure(true, own.run, team, static_cast<float>(plan.size), x);
  const float rstd = moments.inverse_deviation(norm.epsilon);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (c > 0) parameters = own.parameters(norm.affine, c);
    float y[F::kChunk];
#pragma unroll
    for (int i = 0; i < F::kChunk; ++i)
      y[i] = parameters.apply((x[c * F::kChunk + i] - moments.offset) * rstd, i);
    activate(norm.affine.activation, y);
    Bits packed[1];
    pack<F>(norm.y, y, packed);
    bits[c] = packed[0];
  }
  own.run.store_bits(norm.y, bits);
  if (own.exists)
    store_statistics<false>(norm, own.set, rstd, moments, own.place.member, plan.team.threads);
}

// Adds up each channel's sums from those of the set's chunks, which have a pair for each of their
// two rows.
template <typename F, int kChunks>
__device__ __forceinline__ void store_channel_sums(const WholeSets& plan,
                                                   const SetChunks<F, kChunks>& own,
                                                   const float2 (*by_chunk)[2],
                                                   const SampleSums& by_sample) {
  const int channels = plan.set_channels;
  const int lanes = 1 << plan.channel_lane_bits, lane = own.place.member & (lanes - 1);
#pragma unroll 1
  for (int first = 0; first < channels; first += plan.team.threads >> plan.channel_lane_bits) {
    const int channel = first + (own.place.member >> plan.channel_lane_bits);
    const bool exists = own.exists && channel < channels;
    const uint32_t start = own.phase + channel * plan.after.value();
    const uint32_t end = exists ? start + plan.after.value() : 0;
    float sums[2] = {};
#pragma unroll 2
    for (uint32_t chunk = start / F::kChunk + lane; chunk * F::kChunk < end; chunk += lanes) {
      const float2 part = by_chunk[chunk][chunk * F::kChunk < start];
      sums[0] += part.x;
      sums[1] += part.y;
    }
    sum_shared_task(sums, lanes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists && lane == 0 && by_sample.arrays[i])
        by_sample.arrays[i].as<float>()[int64_t{own.set} * channels + channel] = sums[i];
    }
  }
}

template <typename F, int kChunks>
__global__ void __launch_bounds__(kMaxBlock, (kChunks * F::kChunk) <= 16 ? 2 : 1)
    whole_set_backward_kernel(const __grid_constant__ WholeSets plan,
                              const __grid_constant__ TileNormBackward norm,
                              const __grid_constant__ SampleSums by_sample) {
  constexpr int kCount = kChunks * F::kChunk;
  const SetChunks<F, kChunks> own(plan);
  Bits x_bits[kChunks], d_y_bits[kChunks];
  own.run.load_bits(norm.x, x_bits);
  own.run.load_bits(norm.d_y, d_y_bits);
  const SetStatistics<float> statistics =
      given_statistics<float>(norm, 0, own.exists ? int64_t{own.set} * norm.statistic_copies : 0);
  ChunkParameters parameters[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) parameters[c] = own.parameters(norm.affine, c);
  float normalized[kCount], g[kCount];
  unpack<F>(norm.x, x_bits, normalized);
  unpack<F>(norm.d_y, d_y_bits, g);
  // Values outside the set must stay finite, or their g of 0 would not cancel them.
  own.run.subtract_inside(normalized, statistics.pivot);
#pragma unroll
  for (float& value : normalized) value = (value - statistics.offset) * statistics.rstd;
  backpropagate(norm.affine.activation, g, [&](int i) {
    return parameters[i / F::kChunk].apply(normalized[i], i % F::kChunk);
  });

  float2(*const by_chunk)[2] =
      dynamic_shared<float2[2]>() + own.place.team * plan.team.threads * kChunks;
  float terms[2] = {};
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    float2 sums[2] = {};
#pragma unroll
    for (int i = c * F::kChunk; i < (c + 1) * F::kChunk; ++i) {
      const auto add_to = [&](float2& sum) {
        sum = {fma(g[i], normalized[i], sum.x), sum.y + g[i]};
      };
      i % F::kChunk < parameters[c].rows.in_first ? add_to(sums[0]) : add_to(sums[1]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      terms[0] = fma(parameters[c].scale[row], sums[row].x, terms[0]);
      terms[1] = fma(parameters[c].scale[row], sums[row].y, terms[1]);
    }
    reinterpret_cast<float4&>(by_chunk[c * plan.team.threads + own.place.member]) = {
        sums[0].x, sums[0].y, sums[1].x, sums[1].y};
  }
  Team<float, false>(plan.team, 0).template reduce<Sum>(terms);
  sums_to_terms(norm, statistics.rstd, terms);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const ChunkParameters& chunk = parameters[i / F::kChunk];
    g[i] = fma(g[i] * chunk.rows.pick(chunk.scale, i % F::kChunk), statistics.rstd,
               fma(terms[0], normalized[i], terms[1]));
  }
  if (norm.d_x) own.run.store(norm.d_x, g);

  if (!by_sample.arrays[0] && !by_sample.arrays[1]) return;
  __syncwarp();  // A team of several warps has met a barrier in its reduction.
  store_channel_sums(plan, own, by_chunk, by_sample);
}

std::optional<WholeSets> plan_whole_sets(SetsShape shape, int chunk, bool forward) {
  const char* name = forward ? "whole_set_forward" : "whole_set_backward";
  if (shape.before > 1 || !ChunkRows::suit(shape.after, chunk) || shape.statistics() >> 31)
    return std::nullopt;
  const int64_t count = shape.statistics() / shape.set_channels;
  const int64_t set_chunks = chunks_per_row(shape.set_size(), chunk);
  // On large inputs, tiles are quicker once a row has a few cache lines, or many if it is ragged.
  // Forward, that holds only for whole chunks of 16-bit data.
  const bool large = count * set_chunks >= 1 << 19;
  const int64_t row_chunks = shape.after / chunk;
  const bool tiles_win = shape.after % chunk == 0 ? row_chunks >= 32 && (!forward || chunk == 8)
                                                  : row_chunks >= 256 && !forward;
  constexpr int kMost = kMaxBlock * kMaxChunks;
  if (set_chunks > std::min(tuned(name, "most_chunks", large && tiles_win ? 0 : kMost), kMost))
    return std::nullopt;

  const int wanted = tuned(name, "chunks", large && forward && set_chunks > 16 ? kMaxChunks : 2);
  const int chunks = wanted > 2 || set_chunks > 2 * kMaxBlock ? kMaxChunks : 2;
  const TeamShape team = shape_team(ceil_div(set_chunks, chunks), kMaxBlock, 1, count);
  const unsigned channel_lanes =
      std::clamp<int64_t>(std::min(team.threads / shape.set_channels, row_chunks / 2), 1, kWarp);
  return WholeSets{.team = team,
                   .chunks = chunks,
                   .count = static_cast<uint32_t>(count),
                   .size = static_cast<uint32_t>(shape.set_size()),
                   .set_channels = static_cast<uint32_t>(shape.set_channels),
                   .sets = Divisor(shape.channels / shape.set_channels),
                   .samples = Divisor(shape.samples),
                   .after = Divisor(shape.after),
                   .channel_lane_bits = static_cast<int>(std::bit_width(channel_lanes)) - 1};
}

}  // namespace

bool whole_set_forward(const TileNormForward& norm, cudaStream_t stream) {
  if (!norm.y) return false;
  return try_format({norm.x, norm.y}, [&]<typename F>(F) {
    const auto plan = plan_whole_sets(norm.shape, F::kChunk, true);
    if (!plan) return false;
    launch(plan->chunks == 2 ? whole_set_forward_kernel<F, 2>
                             : whole_set_forward_kernel<F, kMaxChunks>,
           plan->blocks(), {plan->team.block_threads()}, stream, *plan, norm);
    return true;
  });
}

bool whole_set_backward(const TileNormBackward& norm, const TileNormBackwardScratch& scratch,
                        cudaStream_t stream) {
  return try_format({norm.x, norm.d_y, norm.d_x}, [&]<typename F>(F) {
    const auto plan = plan_whole_sets(norm.shape, F::kChunk, false);
    if (!plan) return false;
    const SampleSums by_sample(norm, scratch);
    const int threads = plan->team.block_threads();
    launch(plan->chunks == 2 ? whole_set_backward_kernel<F, 2>
                             : whole_set_backward_kernel<F, kMaxChunks>,
           plan->blocks(), {threads, threads * plan->chunks * int{sizeof(float4)}}, stream, *plan,
           norm, by_sample);
    by_sample.add_up(norm, stream);
    return true;
  });
}

}  // namespace jax_norms
