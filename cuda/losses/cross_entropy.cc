// The handlers of cross-entropy.
#include "losses/cross_entropy.h"

#include <cmath>

#include "common/target.h"

namespace jax_norms {
namespace {

// Reads the operands and options that all handlers have. Logits are [groups, rows, classes,
// inner]; with no parameters, groups are only more rows.
class Reader {
 public:
  explicit Reader(Call& call) {
    const Buffer logits = call.operand("logits");
    const auto [groups, rows, classes, inner] = logits.dims<4>();
    logits_dims_ = {groups, rows, classes, inner};
    row_dims_ = {groups, rows, inner};
    problem = {
        .rows = groups * rows,
        .classes = reducible(classes),
        .inner = inner,
        .all_classes = call.option<int64_t>("all_classes"),
        .label_smoothing = call.option<double>("label_smoothing"),
        .z_loss = call.option<double>("z_loss"),
        .softcap = call.option<double>("softcap"),
        .logits = logits.exactly(logits_dims_, logits.dtype()),
        .labels = call.operand("labels").required().int32s(row_dims_),
        .selected = call.operand("selected").bools(row_dims_),
    };
    require(problem.all_classes >= classes, "all_classes must be at least the number of classes");
    require(problem.label_smoothing >= 0 && problem.label_smoothing <= 1,
            "label_smoothing must be from 0 to 1");
    require(std::isfinite(problem.z_loss) && problem.z_loss >= 0,
            "z_loss must be finite and at least 0");
    require(std::isfinite(problem.softcap) && problem.softcap >= 0,
            "softcap must be finite and at least 0");
    problem.d_loss = per_row(call.operand("d_loss"));
  }

  void take_gradient_result(Call& call) {
    problem.d_logits = call.result("d_logits").exactly(logits_dims_, problem.logits.dtype);
    require(problem.d_loss || !problem.d_logits, "d_logits needs d_loss");
  }

  Array per_row(const Buffer& buffer) const {
    return buffer.exactly(row_dims_, compute_dtype(problem.logits.dtype));
  }

  void run(bool forward, cudaStream_t stream) const {
    if (problem.inner > 1) return cross_entropy_columns(problem, forward, stream);
    if (!cross_entropy_short_rows(problem, forward, stream))
      cross_entropy_rows(problem, forward, stream);
  }

  CrossEntropy problem;

 private:
  Dims logits_dims_, row_dims_;
};

void forward(Call& call) {
  Reader reader(call);
  reader.take_gradient_result(call);
  const auto take = [&](const char* name) { return reader.per_row(call.result(name)); };
  reader.problem.loss = take("loss");
  reader.problem.statistics = {take("peak"), take("others"), take("picked"), take("spread")};
  call.finish();
  reader.run(true, call.stream);
}

void backward(Call& call) {
  Reader reader(call);
  reader.take_gradient_result(call);
  const auto take = [&](const char* name) { return reader.per_row(call.operand(name).required()); };
  reader.problem.statistics = {take("peak"), take("others"), take("picked")};
  call.finish();
  if (reader.problem.d_logits) reader.run(false, call.stream);
}

void total(Call& call) {
  const Reader reader(call);
  const DType compute = compute_dtype(reader.problem.logits.dtype);
  const Array factor = call.operand("factor").exactly({1}, compute);
  const Array sum = call.result("total").required().exactly({1}, compute);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  cross_entropy_total(reader.problem, factor, sum, scratch, call.stream);
}

int64_t positions(const Dims& dims) { return dims.at(0) * dims.at(1) * dims.at(3); }

const Register<total> kTotal("jax_norms_cross_entropy_total_v1",
                             size_scratch<CrossEntropyTotalScratch, positions>);
const Register<forward> kForward("jax_norms_cross_entropy_forward_v1");
const Register<backward> kBackward("jax_norms_cross_entropy_backward_v1");

}  // namespace
}  // namespace jax_norms
