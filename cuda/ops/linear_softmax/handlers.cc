// The handlers of the output layer's product with its softmax, and of the logits' gradient.
#include "ffi/target.h"
#include "ops/linear_softmax/problem.h"

namespace jax_norms::linear_softmax {
namespace {

float* floats(const Buffer& buffer, const Dims& dims) {
  return buffer.exactly(dims, DType::kFloat32).as<float>();
}

Plan forward(Call& call) {
  const Buffer hidden = call.operand("hidden"), kernel = call.operand("kernel");
  const auto [segments, rows, width] = hidden.dims<3>();
  const bool is_transposed = call.option<bool>("transposed");
  const int64_t classes = kernel.dims<2>()[is_transposed ? 0 : 1];
  const Dims kernel_dims = is_transposed ? Dims{classes, width} : Dims{width, classes};
  const auto stored = [&](const char* name) {
    const Buffer buffer = call.result(name);
    const int64_t room = buffer.absent() ? rows : buffer.dims<2>()[0];
    return buffer.exactly({std::max(room, rows), classes}, DType::kBFloat16);
  };
  const LinearSoftmax problem = {
      .rows = reducible(rows),
      .width = reducible(width),
      .classes = reducible(classes),
      .softcap = call.number("softcap", kNonNegative),
      .temperature = call.number("temperature", kPositive, 1),
      .nan_is_max = call.option<bool>("nan_is_max"),
      .is_transposed = is_transposed,
      .hidden = hidden.exactly({1, rows, width}, DType::kBFloat16),
      .kernel = kernel.exactly(kernel_dims, DType::kBFloat16),
      .bias = floats(call.operand("bias"), {classes}),
      .labels = call.operand("labels").required().int32s({rows}),
      .class_count = call.operand("class_count").int32s({rows}),
      .statistics = {.peak = floats(call.result("peak").required(), {rows}),
                     .others = floats(call.result("others").required(), {rows}),
                     .moment = floats(call.result("moment"), {rows}),
                     .mean = floats(call.result("mean"), {rows}),
                     .argmax = call.result("argmax").int32s({rows})},
      .picked = floats(call.result("picked").required(), {rows}),
      .tile_peaks = floats(call.result("tile_peaks").required(),
                           {ceil_div(classes, kLinearTileClasses), rows}),
      .exponentials = stored("exponentials"),
      .offset = floats(call.result("offset"), {rows}),
      .gaps = stored("gaps")};
  require(!problem.exponentials == !problem.offset, "exponentials and offset come together");
  require(!problem.exponentials || !problem.gaps, "exponentials and gaps exclude each other");
  return select(problem, call.finish("hidden kernel bias labels class_count softcap temperature "
                                     "nan_is_max peak others moment mean argmax picked tile_peaks "
                                     "exponentials offset gaps transposed"));
}

Plan backward(Call& call) {
  const Buffer stored = call.operand("stored");
  const Buffer labels = call.operand("labels");
  const int64_t rows = labels.dims<1>()[0], classes = stored.dims<2>()[1];
  const Dims stored_dims = {std::max(stored.dims<2>()[0], rows), classes};
  const Dims per_row = {rows};
  const LogitsGradient problem = {
      .rows = reducible(rows),
      .classes = reducible(classes),
      .softcap = call.number("softcap", kNonNegative),
      .temperature = call.number("temperature", kPositive, 1),
      .uniform = call.number("uniform", kFraction),
      .stored = stored.exactly(stored_dims, DType::kBFloat16),
      .offset = floats(call.operand("offset"), per_row),
      .tile_peaks =
          floats(call.operand("tile_peaks"), {ceil_div(classes, kLinearTileClasses), rows}),
      .labels = labels.int32s(per_row),
      .rewrites = call.operand("rewrites").bools(per_row),
      .peak = floats(call.operand("peak").required(), per_row),
      .cotangent = floats(call.operand("cotangent").required(), per_row),
      .factor = floats(call.operand("factor").required(), per_row),
      .at_label = floats(call.operand("at_label").required(), per_row),
      .gap_factor = floats(call.operand("gap_factor"), per_row),
      .d_logits = call.result("d_logits").required().exactly(stored_dims, DType::kBFloat16)};
  require(!problem.offset != !problem.tile_peaks, "it takes either offset or tile_peaks");
  const bool writes_all = !problem.rewrites && stored_dims[0] == rows;
  require(writes_all || problem.d_logits.data == problem.stored.data, "d_logits must alias stored");
  require(problem.tile_peaks || (!problem.gap_factor && problem.uniform == 0),
          "only gaps take gap_factor and uniform");
  // There are no parameters, so each row can count as a segment.
  return select(problem, call.finish("stored offset tile_peaks labels rewrites peak cotangent "
                                     "factor at_label gap_factor softcap temperature uniform "
                                     "d_logits segments"));
}

void size_scratch(Scratch& scratch, const Buffers& operands) {
  const auto [segments, rows, width] = operands.at(0).dims<3>();
  const auto [first, second] = operands.at(1).dims<2>();
  // The options are not known here. If the kernel is transposed, its second axis is the width.
  LinearSoftmaxScratch(scratch, rows, second == width ? first : second);
}

// An export does not know its GPU, so no stored program holds these targets.
const Register kForward("jax_norms_linear_softmax_forward_v1", forward, size_scratch);
const Register kBackward("jax_norms_linear_softmax_backward_v1", backward);

}  // namespace
}  // namespace jax_norms::linear_softmax
