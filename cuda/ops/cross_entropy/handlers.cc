// The handlers of cross-entropy.
#include <cmath>

#include "ffi/target.h"
#include "plan/policy.h"

namespace jax_norms {
namespace {

constexpr Features kCommon =
    "logits labels selected all_classes label_smoothing z_loss softcap d_loss d_logits loss peak "
    "others picked spread segments float64";

// Reads the operands and options that all handlers have. Logits are [segments, rows, classes,
// inner]; with no parameters, segments are only more rows.
class Reader {
 public:
  explicit Reader(Call& call) {
    const Buffer logits = call.operand("logits");
    const auto [segments, rows, classes, inner] = logits.dims<4>();
    logits_dims_ = {segments, rows, classes, inner};
    row_dims_ = {segments, rows, inner};
    problem = {
        .rows = segments * rows,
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

  CrossEntropy problem;

 private:
  Dims logits_dims_, row_dims_;
};

Plan forward(Call& call) {
  Reader reader(call);
  reader.take_gradient_result(call);
  const auto take = [&](const char* name) { return reader.per_row(call.result(name)); };
  reader.problem.loss = take("loss");
  reader.problem.statistics = {take("peak"), take("others"), take("picked"), take("spread")};
  return select(reader.problem, call.finish(kCommon));
}

Plan backward(Call& call) {
  Reader reader(call);
  reader.take_gradient_result(call);
  const auto take = [&](const char* name) { return reader.per_row(call.operand(name).required()); };
  reader.problem.statistics = {take("peak"), take("others"), take("picked")};
  reader.problem.forward = false;
  Plan plan = select(reader.problem, call.finish(kCommon));
  if (!reader.problem.d_logits) plan.launches.clear();
  return plan;
}

Plan total(Call& call) {
  const Reader reader(call);
  const DType compute = compute_dtype(reader.problem.logits.dtype);
  const CrossEntropyTotal problem = {reader.problem, call.operand("factor").exactly({1}, compute),
                                     call.result("total").required().exactly({1}, compute)};
  return select(problem, call.finish(kCommon));
}

int64_t positions(const Dims& dims) { return dims.at(0) * dims.at(1) * dims.at(3); }

const Register<total> kTotal("jax_norms_cross_entropy_total_v1",
                             size_scratch<CrossEntropyTotalScratch, positions>);
const Register<forward> kForward("jax_norms_cross_entropy_forward_v1");
const Register<backward> kBackward("jax_norms_cross_entropy_backward_v1");

}  // namespace
}  // namespace jax_norms
