// Soft cross-entropy and distillation. Where a cluster holds both rows, it reads them once.
#include "ops/softmax/staged_logits.cuh"
#include "plan/tuning.h"

namespace jax_norms::divergence {
namespace {

enum class Kind { kProbabilities, kFromTeacher, kFromStudent, kMixture };

template <typename Real>
struct Options {
  Kind kind;
  LogitTransform<Real> student, teacher;
  Real temperature, label_weight;
  Real student_share, teacher_share;  // Of the mixture. They add up to exactly 1.

  explicit Options(const Divergence& problem)
      : kind(problem.probabilities ? Kind::kProbabilities
             : problem.beta == 0   ? Kind::kFromTeacher
             : problem.beta == 1   ? Kind::kFromStudent
                                   : Kind::kMixture),
        student(problem.softcap, problem.temperature),
        teacher(problem.teacher_softcap, problem.probabilities ? 1 : problem.temperature),
        temperature(problem.temperature),
        label_weight(problem.label_weight),
        student_share(1 - problem.beta),
        teacher_share(problem.beta) {
    problem.beta < 0.5 ? student_share = 1 - teacher_share : teacher_share = 1 - student_share;
  }
};

// Takes z to its log-probability in bits.
template <typename Real>
struct LogSoftmax {
  Real peak, log_total;

  __device__ explicit LogSoftmax(const Softmax<Real>& row)
      : peak(row.peak), log_total(log2(row.others)) {}

  __device__ Real operator()(Real z) const { return fma(z - peak, kLog2E<Real>, -log_total); }
};

// One class's p and q, and the binary logarithms of their ratios to the mixture. These come from
// the ratio of p to q, so equal models give exactly 0 and underflow gives no 0 / 0.
template <typename Real>
struct Mixed {
  Real p, q, student_log, teacher_log;

  __device__ __forceinline__ Mixed(Real log_p, Real log_q, const Options<Real>& options) {
    log_p = fmax(log_p, -kMaxGap<Real>);
    log_q = fmax(log_q, -kMaxGap<Real>);
    const Real lead = log_p - log_q, ratio = fast_exp2(-fabs(lead));
    const Real p_part = lead > 0 ? 1 : ratio, q_part = lead > 0 ? ratio : 1;
    const Real larger = fast_exp2(fmax(log_p, log_q));
    const Real log_m =
        fast_log2(fma(options.student_share, p_part, options.teacher_share * q_part));
    p = larger * p_part;
    q = larger * q_part;
    student_log = fmin(lead, Real{0}) - log_m;
    teacher_log = fmin(-lead, Real{0}) - log_m;
  }
};

// One thread's work on one row.
template <typename F>
class RowDivergence {
 public:
  using Real = typename F::Real;
  using Staged = StagedLogits<F>;
  using Batch = typename Staged::Batch;
  using Values = typename Staged::Values;
  static constexpr int kCount = Staged::kCount;

  __device__ RowDivergence(const Divergence& problem, const Options<Real>& options,
                           const StagedRows& layout)
      : staged(problem, layout), problem_(problem), options_(options) {
    if (!staged.selected) return;
    staged.start(fetcher());
    if (problem.labels) label_ = problem.labels[staged.row];
    if (problem.d_logits) d_loss_ = problem.d_loss.as<Real>()[staged.row];
    if (problem.normalizers_given) {
      for_normalizers([&](Array from, Real& value) { value = from.as<Real>()[staged.row]; });
    }
    if (problem.divergences_given)
      student_divergence_ = problem.divergences.student.as<Real>()[staged.row];
  }

  __device__ __forceinline__ void normalize(StagedReducer<Real>& reducer) {
    if (options_.kind == Kind::kProbabilities) teacher_.peak = 0;
    pass([&](const Batch& batch) {
      const auto add = [&](Values& z, uint32_t label, Softmax<Real>& softmax) {
        softmax.raise_peak(fmax(softmax.peak, staged.highest(z)));
        staged.add_terms(batch, z, label, softmax);
      };
      Values z;
      read_teacher(batch, z);
      if (options_.kind == Kind::kProbabilities) {
        teacher_.others += fold<Sum, kCount>([&](int i) { return z[i]; });
      } else {
        add(z, kNoLabel, teacher_);
      }
      staged.read_z(batch, 0, problem_.logits, options_.student, z);
      add(z, kNoLabel, student_);
      if (!problem_.labels) return;
#pragma unroll
      for (Real& value : z) value = without_temperature(value);
      add(z, label_, labelled_);
    });
    Real peaks[] = {student_.peak, teacher_.peak, labelled_.peak};
    reducer.template reduce<Max>(peaks);
    student_.raise_peak(peaks[0]);
    teacher_.raise_peak(peaks[1]);
    sum(student_.others, teacher_.others, reducer);
    if (!problem_.labels) return;
    labelled_.raise_peak(peaks[2]);
    sum(labelled_.others, labelled_.picked, reducer);
  }

  // The second pass, or the third, or both at once if the gradient need not wait.
  template <Kind kKind, bool kCompares, bool kGradient>
  __device__ __forceinline__ void revisit() {
    const LogSoftmax<Real> log_p(student_), log_q(teacher_);
    const Real share = kKind == Kind::kMixture ? options_.student_share : 1;
    const Real factor =
        d_loss_ * (1 - options_.label_weight) * share * options_.student.inverse_temperature;
    // A row without a softmax has a logarithm that is not finite.
    const Real spoiled =
        (log_p.log_total + (kKind == Kind::kProbabilities ? 0 : log_q.log_total)) * 0;
    const Real mean = student_divergence_ + spoiled;
    Real student_bits = 0, teacher_bits = 0, surplus = 0;
    pass([&](const Batch& batch) {
      Values z, t;
      staged.read_z(batch, 0, problem_.logits, options_.student, z);
      read_teacher(batch, t);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Real a = log_p(z[i]), b = log_q(t[i]), p = fast_exp2(a);
        if constexpr (kKind == Kind::kProbabilities) {
          if (t[i] != 0) teacher_bits = fma(-t[i], a, teacher_bits);
          t[i] = fma(teacher_.others, p, -t[i]);
        } else if constexpr (kKind == Kind::kFromTeacher) {
          const Real q = fast_exp2(b);
          if (q > 0) teacher_bits = fma(q, b - a, teacher_bits);
          surplus += t[i] = p - q;
        } else if constexpr (kKind == Kind::kFromStudent) {
          const Real lead = p > 0 ? a - b : 0;
          student_bits = fma(p, lead, student_bits);
          surplus += fast_exp2(b) - p;
          t[i] = p * fma(lead, kLn2<Real>, -mean);
        } else {
          const Mixed<Real> mixed(a, b, options_);
          student_bits = fma(mixed.p, mixed.student_log, student_bits);
          teacher_bits = fma(mixed.q, mixed.teacher_log, teacher_bits);
          t[i] = mixed.p * fma(mixed.student_log, kLn2<Real>, -mean);
        }
      }
      if (kGradient) store_gradient(batch, z, factor, t);
    });
    if (!kCompares) return;
    // The surplus of one model's probabilities over the other's would be 0, were both normalized
    // exactly. Adding it cancels that error, which would swamp the divergence of close models.
    student_divergence_ = fma(student_bits, kLn2<Real>, kKind == Kind::kFromStudent ? surplus : 0);
    teacher_divergence_ = fma(teacher_bits, kLn2<Real>, kKind == Kind::kFromTeacher ? surplus : 0);
  }

  template <Kind kKind>
  __device__ __forceinline__ void compare_and_differentiate(StagedReducer<Real>& reducer) {
    constexpr bool kJoins = kKind == Kind::kProbabilities || kKind == Kind::kFromTeacher;
    if constexpr (kJoins) {
      // The sums cost little beside the gradient, so it has no pass without them.
      has_gradient() ? revisit<kKind, true, true>() : compare<kKind>();
    } else {
      compare<kKind>();
    }
    if (problem_.compares()) sum(student_divergence_, teacher_divergence_, reducer);
    if constexpr (!kJoins) {
      if (has_gradient()) revisit<kKind, false, true>();
    }
  }

  // False for a row that is not selected, too.
  __device__ bool has_gradient() const { return d_loss_ != 0; }

  __device__ __forceinline__ void store_sums() {
    const auto store = [&](Array to, Real value) {
      if (to) to.as<Real>()[staged.row] = staged.selected ? value : 0;
    };
    if (!problem_.normalizers_given) for_normalizers(store);
    if (problem_.divergences_given) return;
    store(problem_.divergences.student, student_divergence_);
    store(problem_.divergences.teacher, teacher_divergence_);
  }

  const Staged staged;

 private:
  __device__ auto fetcher() const {
    return [this](const Batch& batch) {
      staged.fetch(batch, 0, problem_.logits);
      staged.fetch(batch, 1, problem_.teacher);
    };
  }

  __device__ __forceinline__ void pass(auto visit) {
    if (!staged.selected) return;
    if (passed_) staged.restart(fetcher());
    passed_ = true;
    staged.for_each_batch(fetcher(), visit);
  }

  template <Kind kKind>
  __device__ __forceinline__ void compare() {
    if (problem_.compares()) revisit<kKind, true, false>();
  }

  __device__ __forceinline__ static void sum(Real& a, Real& b, StagedReducer<Real>& reducer) {
    Real sums[] = {a, b};
    reducer.template reduce<Sum>(sums);
    a = sums[0];
    b = sums[1];
  }

  __device__ __forceinline__ void for_normalizers(auto visit) {
    const Normalizers& arrays = problem_.normalizers;
    visit(arrays.peak, student_.peak);
    visit(arrays.total, student_.others);
    visit(arrays.teacher_peak, teacher_.peak);
    visit(arrays.teacher_total, teacher_.others);
    if (!problem_.labels && problem_.normalizers_given) return;
    visit(arrays.label_peak, labelled_.peak);
    visit(arrays.label_others, labelled_.others);
    visit(arrays.label_picked, labelled_.picked);
  }

  __device__ __forceinline__ void read_teacher(const Batch& batch, Values& t) const {
    if (options_.kind != Kind::kProbabilities)
      return staged.read_z(batch, 1, problem_.teacher, options_.teacher, t);
    staged.read(batch, 1, problem_.teacher, 0, t);
    staged.fill_padding(batch, t, 0);
  }

  __device__ Real without_temperature(Real z) const {
    return rounded_product(z, options_.temperature);
  }

  // `factor * values` is the divergence's gradient but for the cap's slope.
  __device__ __forceinline__ void store_gradient(const Batch& batch, const Values& z, Real factor,
                                                 Values& values) const {
    if (problem_.labels) {
      const Real total = labelled_.others + fast_exp(labelled_.picked - labelled_.peak);
      const Real label_factor = d_loss_ * options_.label_weight * fast_reciprocal(total);
      // The label's term is minus the others, since its probability less 1 would cancel.
      const uint32_t at_label = label_ < staged.classes ? staged.bit_of(batch, label_) : 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Real term = fast_exp(without_temperature(z[i]) - labelled_.peak);
        values[i] =
            fma(factor, values[i], label_factor * (at_label >> i & 1 ? -labelled_.others : term));
      }
    } else {
#pragma unroll
      for (Real& value : values) value *= factor;
    }
    if (options_.student.caps()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= options_.student.cap_slope(z[i]);
    }
    staged.store_gradient(batch, problem_.d_logits, values);
  }

  const Divergence& problem_;
  const Options<Real>& options_;
  Softmax<Real> student_, teacher_, labelled_;
  Real student_divergence_ = 0, teacher_divergence_ = 0, d_loss_ = 0;
  uint32_t label_ = kNoLabel;
  bool passed_ = false;
};

template <typename F>
__global__ void __launch_bounds__(kMaxStagedBlock, 1)
    divergence_kernel(const __grid_constant__ Divergence problem,
                      const __grid_constant__ Options<typename F::Real> options,
                      const __grid_constant__ StagedRows layout) {
  RowDivergence<F> row(problem, options, layout);
  if (row.staged.reduces(layout)) {
    StagedReducer<typename F::Real> reducer(layout.per_row, row.staged.place.block);
    if (!problem.normalizers_given) row.normalize(reducer);
    switch (options.kind) {
      case Kind::kProbabilities:
        row.template compare_and_differentiate<Kind::kProbabilities>(reducer);
        break;
      case Kind::kFromTeacher:
        row.template compare_and_differentiate<Kind::kFromTeacher>(reducer);
        break;
      case Kind::kFromStudent:
        row.template compare_and_differentiate<Kind::kFromStudent>(reducer);
        break;
      case Kind::kMixture:
        row.template compare_and_differentiate<Kind::kMixture>(reducer);
    }
  }
  await_copies<0>();  // A row without a gradient may have made no pass.
  if (problem.d_logits && !row.has_gradient()) row.staged.store_zeros(problem.d_logits);
  if (row.staged.exists && row.staged.place.leads()) row.store_sums();
}

Refusal plan(const Divergence& problem, Planner& planner) {
  if (problem.inner > 1) return "the classes are not on the last axis";
  const StagedRows layout =
      tuning::softmax_rows(problem,
                           {.arrays = 2,
                            .measures = !problem.normalizers_given || problem.compares(),
                            .revisits = problem.passes() > 1},
                           planner);
  with_format(planner.dtypes, [&]<typename F>(F) {
    planner.launch(divergence_kernel<F>, layout.launch_shape(), problem,
                   Options<typename F::Real>(problem), layout);
  });
  return kPlanned;
}

}  // namespace

const Family<Divergence> kStagedRows = {.name = "staged_rows", .plan = plan};

}  // namespace jax_norms::divergence
