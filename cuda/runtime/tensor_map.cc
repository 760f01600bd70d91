#include "runtime/tensor_map.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jax_norms {

void encode(TensorMap& map) {
  if (!map.data) return;
  // The module does not link to the driver, so that it imports on machines without one.
  static const auto encode_tiled = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (!encode_tiled) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {cuuint64_t(map.columns), cuuint64_t(map.rows)};
  const cuuint64_t row_bytes = 2 * map.columns;
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(map.box_rows)}, steps[] = {1, 1};
  const CUresult status =
      encode_tiled(&map.encoded, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, map.data, sizes, &row_bytes,
                   box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("encoding a tensor map failed with error " + std::to_string(status));
}

}  // namespace jax_norms
