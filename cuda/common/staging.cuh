// Prefetches from global into shared memory. Each thread reads back only what it fetched itself,
// so many loads are in flight without registers to hold them or barriers to order them.
#pragma once

#include "common/chunk.cuh"
#include "common/team.cuh"

namespace jax_norms {

template <typename T>
__device__ T* dynamic_shared() {
  extern __shared__ Bits dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// Starts a copy of kBytes, of which only the first `bytes` are read. The rest become zero.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, int bytes = kBytes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == kChunkBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
#else
  if (kBytes == kChunkBytes && bytes == kBytes) {
    *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
    return;
  }
  for (int i = 0; i < kBytes; ++i) {
    static_cast<char*>(to)[i] = i < bytes ? static_cast<const char*>(from)[i] : 0;
  }
#endif
}

// Closes the batch of copies that this thread has started since the last call.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the `pending` latest batches are unfinished.
template <int kTried = 0>
__device__ __forceinline__ void await_copies(int pending) {
#if __CUDA_ARCH__ >= 800
  // The instruction takes only a constant. Waiting for more than was asked is safe.
  if constexpr (kTried < 5) {
    if (pending > kTried) return await_copies<kTried + 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kTried) : "memory");
#endif
}

// This thread's room for kChunks chunks. Slots are numbered from the start of shared memory.
template <typename F, int kChunks>
class Slot {
 public:
  using Run = ChunkRun<F, kChunks>;

  __device__ explicit Slot(int index)
      : first_(dynamic_shared<Bits>() + index * kChunks * blockDim.x + threadIdx.x) {}

  // Reads nothing past the run's last element. A chunk that starts in the row before is read
  // from its start, which is inside the array.
  __device__ __forceinline__ void fetch(Array array, const Run& run) const {
    if (run.mask == Run::kWhole) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) fetch_chunk(array, run, c, F::kChunk);
    } else {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const uint32_t mask = F::chunk_mask(run.mask, c);
        if (mask != 0) fetch_chunk(array, run, c, 32 - __clz(mask));
      }
    }
  }

  // Values outside the run's mask are arbitrary.
  __device__ __forceinline__ void read(DType dtype, typename F::Real (&values)[Run::kCount]) const {
    Bits bits[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) bits[c] = first_[c * blockDim.x];
    unpack<F>(dtype, bits, values);
  }

 private:
  __device__ __forceinline__ void fetch_chunk(Array array, const Run& run, int chunk,
                                              int elements) const {
    Bits* to = first_ + chunk * blockDim.x;
    const int bytes = F::element_bytes(array.dtype);
    const char* from = address_of<F>(array, run.element) + chunk * run.spacing * bytes;
    if (bytes * F::kChunk == kChunkBytes) {
      copy_async<kChunkBytes>(to, from, elements * bytes);
    } else {
      copy_async<kChunkBytes / 2>(to, from, elements * bytes);
    }
  }

  Bits* const first_;
};

}  // namespace jax_norms
