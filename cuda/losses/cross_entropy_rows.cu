// Cross-entropy with the classes on the last axis.
#include "common/row_stream.cuh"
#include "losses/softmax.cuh"

namespace jax_norms {
namespace {

// One thread's work on one row.
template <typename F, bool kPlain>
class RowLoss {
 public:
  using Real = typename F::Real;
  using Options = LossOptions<Real, kPlain>;
  using Streamer = RowStreamer<F>;
  using Batch = typename Streamer::Batch;
  static constexpr int kCount = Streamer::kCount;

  __device__ RowLoss(const CrossEntropy& problem, const Options& options, const Stream& stream)
      : streamer(stream),
        selected(streamer.exists && (!problem.selected || problem.selected[streamer.row])),
        problem_(problem),
        options_(options) {
    if (!selected) return;
    streamer.start(fetcher());
    label_ = problem.labels[streamer.row];
    if (problem.d_logits) d_loss_ = problem.d_loss.as<Real>()[streamer.row];
  }

  // The first pass.
  __device__ __forceinline__ Softmax<Real> measure(StreamTeam<Real>& team) const {
    Softmax<Real> softmax;
    if (selected) {
      streamer.for_each_batch(fetcher(), [&](const Batch& batch) { accumulate(batch, softmax); });
    }
    softmax.raise_peak(team.template reduce<Max>(softmax.peak));
    // One thread has the label's logit and the rest have 0, so a sum spreads it.
    Real sums[kPlain ? 2 : 3] = {softmax.others, softmax.picked};
    if constexpr (!kPlain) sums[2] = softmax.spread;
    team.template reduce<Sum>(sums);
    softmax.others = sums[0];
    softmax.picked = has_label() ? sums[1] : kNaN<Real>;
    if constexpr (!kPlain) softmax.spread = sums[2];
    return softmax;
  }

  // False for a row that is not selected, too.
  __device__ bool has_gradient() const { return d_loss_ != 0; }

  __device__ __forceinline__ void restart() const { streamer.restart(fetcher()); }

  __device__ __forceinline__ void store_gradient(const Softmax<Real>& softmax) const {
    const SoftmaxGradient<Real> gradient = softmax.gradient(options_, d_loss_);
    streamer.for_each_batch(fetcher(), [&](const Batch& batch) {
      Real values[kCount];
      streamer.read(batch, 0, problem_.logits, 0, values);
      Real at_label = gradient.at_label;
      if (!options_.caps()) {
#pragma unroll
        for (Real& z : values) z = gradient.at(z);
      } else {
        options_.cap(values);
#pragma unroll
        for (Real& z : values) z = gradient.at(z) * options_.cap_slope(z);
        at_label *= options_.cap_slope(softmax.picked);
      }
      if (has_label()) {
        streamer.at_column(batch, label_, values, [&](Real& value) { value = at_label; });
      }
      batch.run.store(problem_.d_logits, values);
    });
  }

  const Streamer streamer;
  const bool selected;

 private:
  __device__ auto fetcher() const {
    return [this](const Batch& batch) { streamer.fetch(batch, 0, problem_.logits); };
  }

  __device__ bool has_label() const { return label_ < static_cast<uint32_t>(problem_.classes); }

  __device__ __forceinline__ void accumulate(const Batch& batch, Softmax<Real>& softmax) const {
    Real z[kCount];
    streamer.read(batch, 0, problem_.logits, -kInfinity<Real>, z);
    if (options_.caps()) {
      options_.cap(z);
      batch.run.fill_outside(z, -kInfinity<Real>);
    }
    softmax.raise_peak(fmax(softmax.peak, fold<Max, kCount>([&](int i) { return z[i]; })));
    if (options_.smooths()) {
      softmax.spread += fold<Sum, kCount>([&](int i) {
        return batch.run.has(i) ? (softmax.peak - z[i]) * options_.class_share : 0;
      });
      softmax.seen += __popc(batch.run.mask) * options_.class_share;
    }
    if (has_label()) {
      streamer.at_column(batch, label_, z, [&](Real& value) {
        softmax.picked = value;
        value = -kInfinity<Real>;
      });
    }
    softmax.others += fold<Sum, kCount>([&](int i) { return fast_exp(z[i] - softmax.peak); });
  }

  const CrossEntropy& problem_;
  const Options& options_;
  uint32_t label_ = 0;  // Negative labels wrap, and so fail the same test as large ones.
  Real d_loss_ = 0;
};

template <typename F, bool kPlain>
constexpr int kMinBlocks = kPlain && F::kChunk > 2 ? 2 : 1;

template <typename F, bool kPlain, bool kGradient>
__global__ void __launch_bounds__(kMaxStreamBlock, kMinBlocks<F, kPlain>)
    cross_entropy_forward_kernel(
        const __grid_constant__ CrossEntropy problem,
        const __grid_constant__ LossOptions<typename F::Real, kPlain> options,
        const __grid_constant__ Stream stream) {
  using Real = typename F::Real;
  const RowLoss<F, kPlain> row(problem, options, stream);
  Softmax<Real> softmax;
  // Teams that share a warp must reduce together, even if some have no row to read.
  if (row.selected || stream.team.threads < kWarp) {
    StreamTeam<Real> team(stream.team, row.streamer.place.block);
    softmax = row.measure(team);
  }
  if (kGradient && row.has_gradient()) {
    row.restart();
    row.store_gradient(softmax);
  } else if (kGradient) {
    row.streamer.store_zeros(problem.d_logits);
  }
  if (row.streamer.exists && row.streamer.place.leads())
    store_rows(problem, options, row.streamer.row, {softmax}, {row.selected});
}

template <typename F, bool kPlain>
__global__ void __launch_bounds__(kMaxStreamBlock, kMinBlocks<F, kPlain>)
    cross_entropy_backward_kernel(
        const __grid_constant__ CrossEntropy problem,
        const __grid_constant__ LossOptions<typename F::Real, kPlain> options,
        const __grid_constant__ Stream stream) {
  const RowLoss<F, kPlain> row(problem, options, stream);
  if (row.selected) {
    row.store_gradient(Softmax<typename F::Real>::load(problem.statistics, row.streamer.row));
  } else {
    row.streamer.store_zeros(problem.d_logits);
  }
}

template <typename F, bool kPlain>
void run(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  const auto start = [&](auto kernel, const char* name, StreamChoices choices) {
    const Stream plan = plan_stream(problem.rows, problem.classes, tuned(name, choices),
                                    {.chunk = F::kChunk,
                                     .arrays = 1,
                                     .reduces_rows = forward,
                                     .revisits = forward && problem.d_logits});
    launch(kernel, plan.blocks(), plan.block(), stream, problem,
           LossOptions<typename F::Real, kPlain>(problem), plan);
  };
  const int64_t row_batches = ceil_div(problem.classes, F::kChunk * kBatchChunks);
  if (!forward) {
    start(cross_entropy_backward_kernel<F, kPlain>, "cross_entropy_backward",
          {.batches = 2, .max_block = 128, .stages = 2});
  } else if (problem.d_logits) {
    // Small blocks overlap their phases best, as long as a cluster of them holds the row.
    const int max_block = row_batches <= 2 * 128 * kMaxCluster   ? 128
                          : row_batches <= 4 * 256 * kMaxCluster ? 256
                                                                 : 512;
    start(cross_entropy_forward_kernel<F, kPlain, true>, "cross_entropy_fused",
          {.batches = max_block == 256 ? 4 : 2, .max_block = max_block, .stages = 2});
  } else {
    // Teams of up to 128 threads measured fastest, unless they leave a second wave half empty.
    const int threads = problem.rows < 16 * current_device().multiprocessors ? 256 : 128;
    const int batches = std::clamp<int64_t>(ceil_div(row_batches, threads), 2, 32);
    start(cross_entropy_forward_kernel<F, kPlain, false>, "cross_entropy_forward",
          {.batches = batches, .max_block = 256, .stages = 2});
  }
}

}  // namespace

void cross_entropy_rows(const CrossEntropy& problem, bool forward, cudaStream_t stream) {
  // Unlike with_loss_format, this keeps whole chunks for 16-bit data with any options.
  with_format(problem.logits.dtype, [&]<typename F>(F) {
    if constexpr (F::kChunk > 2) {
      if (problem.plain()) return run<F, true>(problem, forward, stream);
    }
    run<F, false>(problem, forward, stream);
  });
}

}  // namespace jax_norms
