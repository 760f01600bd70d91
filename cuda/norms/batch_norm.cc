// The handlers of batch norm, on [groups, rows, channels, inner]. Training is one call in each
// direction, or separate ones that measure and apply, so that a collective can stand between them.
#include "common/target.h"
#include "norms/norm_call.h"
#include "norms/tile_norm.h"

namespace jax_norms {
namespace {

SetsShape batch_shape(const Dims& dims) {
  return {dims.at(0), 1, dims.at(1), dims.at(2), dims.at(3)};
}

class Reader {
 public:
  Reader(Call& call, TileNorm& norm) : call_(call), norm_(norm) {
    const Buffer x = call.operand("x");
    const auto sizes = x.dims<4>();
    dims_.assign(sizes.begin(), sizes.end());
    compute_ = compute_dtype(x.dtype());
    norm.shape = batch_shape(dims_);
    norm.x = data(x);
  }

  void take_parameters() {
    norm_.epsilon = take_epsilon(call_);
    norm_.affine = take_affine(call_, norm_.shape.groups, norm_.shape.channels, compute_);
    require(norm_.affine.scale_offset == 0, "scale_offset must be 0");
  }

  // The operands and options that applying has in both directions.
  void take_map() {
    take_parameters();
    norm_.given.pivot = vector("mean");
    norm_.given.offset = vector("offset");
    norm_.given.var = vector("var");
  }

  Array data(const Buffer& buffer) const { return buffer.computed_in(dims_, compute_); }

  Parameter vector(const char* name) {
    return call_.operand(name).parameter(norm_.shape.groups, norm_.shape.channels, compute_);
  }

  // A statistic that training saved, which no groups share.
  Parameter saved(const char* name) {
    return {for_each_group(call_.operand(name).required()), norm_.shape.channels};
  }

  Array vector_result(const char* name) { return for_each_group(call_.result(name)); }

  void take_moment_results(TileNormForward& norm) {
    norm.statistics.pivot = vector_result("pivot");
    norm.statistics.offset = vector_result("offset");
    norm.var = vector_result("var");
  }

  void take_gradient_results(TileNormBackward& norm) {
    norm.d_x = data(call_.result("d_x"));
    norm.d_scale = vector_result("d_scale");
    norm.d_bias = vector_result("d_bias");
  }

 private:
  Array for_each_group(const Buffer& buffer) const {
    return buffer.exactly({norm_.shape.groups, norm_.shape.channels}, compute_);
  }

  Call& call_;
  TileNorm& norm_;
  Dims dims_;
  DType compute_;
};

void moments(Call& call) {
  TileNormForward norm = {};
  Reader reader(call, norm);
  reader.take_moment_results(norm);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_norm_forward(norm, scratch, call.stream);
}

void forward(Call& call) {
  TileNormForward norm = {};
  Reader reader(call, norm);
  reader.take_map();
  norm.y = reader.data(call.result("y").required());
  call.finish();
  tile_apply_forward(norm, call.stream);
}

void backward(Call& call) {
  TileNormBackward norm = {};
  Reader reader(call, norm);
  reader.take_map();
  norm.d_y = reader.data(call.operand("d_y").required());
  norm.slope = reader.vector("slope");
  norm.intercept = reader.vector("intercept");
  reader.take_gradient_results(norm);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_apply_backward(norm, scratch, call.stream);
}

void training_forward(Call& call) {
  TileNormForward norm = {};
  Reader reader(call, norm);
  reader.take_parameters();
  norm.y = reader.data(call.result("y"));
  reader.take_moment_results(norm);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_train_forward(norm, scratch, call.stream);
}

void training_backward(Call& call) {
  TileNormBackward norm = {};
  Reader reader(call, norm);
  reader.take_parameters();
  norm.given.pivot = reader.saved("pivot");
  norm.given.offset = reader.saved("offset");
  norm.given.var = reader.saved("var");
  norm.d_y = reader.data(call.operand("d_y").required());
  reader.take_gradient_results(norm);
  const Scratch scratch = call.result("scratch").scratch();
  call.finish();
  tile_train_backward(norm, scratch, call.stream);
}

const Register<moments> kMoments("jax_norms_batch_moments_v1",
                                 size_scratch<TileNormForwardScratch, batch_shape>);
const Register<forward> kForward("jax_norms_batch_norm_forward_v1");
const Register<backward> kBackward("jax_norms_batch_norm_backward_v1",
                                   size_scratch<TileNormBackwardScratch, batch_shape>);
const Register<training_forward> kTrainingForward("jax_norms_batch_training_forward_v1",
                                                  size_scratch<TileTrainScratch, batch_shape>);
const Register<training_backward> kTrainingBackward(
    "jax_norms_batch_training_backward_v1", size_scratch<TileNormBackwardScratch, batch_shape>);

}  // namespace
}  // namespace jax_norms
