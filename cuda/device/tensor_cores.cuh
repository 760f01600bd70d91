// Wrappers for Hopper's tensor memory accelerator (TMA) and warpgroup matrix instructions (wgmma).
// Only code compiled for sm_90a may call them. A box is the rectangle that one TMA copy moves.
#pragma once

#include "device/cluster.cuh"
#include "runtime/device.h"
#include "runtime/tensor_map.h"

namespace jax_norms {

constexpr int kWarpgroup = 4 * kWarp;

// Starts loading the box whose corner is at (row, column), and counts its bytes on `barrier`.
// Elements beyond the matrix are 0.
__device__ __forceinline__ void load_box(uint32_t to, const TensorMap& map, int row, int column,
                                         const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map.encoded), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

// Starts loading a box into each of the cluster's first `blocks` blocks, and counts its bytes on
// the corresponding barrier of each.
__device__ __forceinline__ void multicast_box(uint32_t to, const TensorMap& map, int row,
                                              int column, const Barrier& barrier, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map.encoded), "r"(column), "r"(row), "r"(barrier.address()),
      "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

// Starts storing the part of a box that lies in the matrix. The L2 cache evicts it first.
__device__ __forceinline__ void store_box(const TensorMap& map, int row, int column,
                                          uint32_t from) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "  cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      "  [%0, {%1, %2}], [%3], policy; cp.async.bulk.commit_group; }" ::"l"(&map.encoded),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// Waits until this thread's calls of `store_box` have finished reading shared memory.
__device__ __forceinline__ void await_boxes_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Stores four 8 x 8 matrices of 16-bit values, held as wgmma holds results. Lane 8 * i + j gives
// the address of row j of matrix i.
__device__ __forceinline__ void store_matrices(uint32_t to, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Returns the low word of wgmma's descriptor of an operand that lies in consecutive boxes, as TMA
// loads them. It counts bytes in 16-byte chunks.
__device__ __forceinline__ uint32_t matrix_descriptor(uint32_t address, uint32_t box_bytes) {
  return (address & 0x3ffff) >> 4 | box_bytes >> 4 << 16;
}

// The high word of every descriptor: the 128-byte swizzle, and the distance between eight rows.
constexpr uint32_t kDescriptorLayout = 1 << 30 | 8 * kBoxRowBytes >> 4;

// The results of one wgmma, which a warpgroup holds. A warp has 16 of the rows. Value
// 4 * j + 2 * h + i of a lane is in row lane / 4 + 8 * h of those, and column
// 8 * j + 2 * (lane % 4) + i.
constexpr int kFragmentRows = 64, kFragmentColumns = 192;
constexpr int kFragmentValues = kFragmentRows * kFragmentColumns / kWarpgroup;
using Fragment = float[kFragmentValues];

#define JAX_NORMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAX_NORMS_16(i) JAX_NORMS_4(i), JAX_NORMS_4(i + 4), JAX_NORMS_4(i + 8), JAX_NORMS_4(i + 12)
#define JAX_NORMS_48(i) JAX_NORMS_16(i), JAX_NORMS_16(i + 16), JAX_NORMS_16(i + 32)

// Starts `sums += a @ b`, or `sums = a @ b` unless `adds`. The operands are descriptors of
// row-major bfloat16 matrices, whose contracted axis has length 16. If kTransposed, `b` describes
// the transpose of the second matrix.
template <bool kTransposed>
__device__ __forceinline__ void wgmma_async(Fragment& sums, uint32_t a, uint32_t b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %98, 0;"
      ".reg .b64 a, b; mov.b64 a, {%96, %99}; mov.b64 b, {%97, %99};"
      "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "
      "%87, %88, %89, %90, %91, %92, %93, %94, %95 "
      "}, a, b, adds, 1, 1, 0, %100; }"
      : JAX_NORMS_48(0), JAX_NORMS_48(48)
      : "r"(a), "r"(b), "r"(static_cast<int>(adds)), "n"(kDescriptorLayout),
        "n"(kTransposed ? 0 : 1));
}

#undef JAX_NORMS_4
#undef JAX_NORMS_16
#undef JAX_NORMS_48

// Opens a group of `wgmma_async` calls.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes the group of `wgmma_async` calls that this warp has started since the last commit.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most the kPending latest groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across `wgmma_wait`.
__device__ __forceinline__ void fence_accumulators(Fragment& sums) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

}  // namespace jax_norms
