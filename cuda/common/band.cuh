// One thread's part in Bands.
#pragma once

#include "common/band.h"
#include "common/element.cuh"
#include "common/staging.cuh"

namespace jax_norms {

template <typename F, int kArrays>
class Band {
 public:
  static constexpr int kElementBytes = kChunkBytes / F::kChunk;
  // A thread that goes along rows takes this many, so that with an odd number of columns each lane
  // is in a bank of its own.
  static constexpr int kRowsAlong = sizeof(uint32_t) / kElementBytes;

  using Arrays = Array[kArrays];
  using Values = float[kBandBatch];

  // Some of a thread's rows in its column.
  struct Batch {
    int first_row, step;  // Rows count from the band's first.
    int count;            // Those that the array has, or more than a batch.
    uint32_t offset;

    __device__ int row(int i) const { return first_row + i * step; }

    __device__ __forceinline__ void clear_outside(Values& values) const {
      if (count >= kBandBatch) return;
#pragma unroll
      for (int i = 0; i < kBandBatch; ++i) values[i] = keep_if(i < count, values[i], 0);
    }
  };

  static BandNeeds needs(const char* name, auto kernel, int row_bytes, int column_bytes) {
    const void* const address = reinterpret_cast<const void*>(kernel);
    return {name, address, kElementBytes, kArrays, row_bytes, column_bytes};
  }

  // Starts fetching the squad's first sample.
  __device__ __forceinline__ Band(const Bands& plan, const Arrays& arrays) : plan_(plan) {
    squad = plan.blocks.quotient(blockIdx.x);
    block_ = blockIdx.x - squad * plan.blocks.value();
    group = plan.squads.quotient(squad);
    first_row = block_ * plan.band_rows;
    rows = min(plan.rows - first_row, plan.band_rows);
    in_group_ = squad - group * plan.squads.value();
    shared_ = shared_address(dynamic_shared<char>());
    asm volatile("" : "+r"(shared_));  // Or the compiler derives it again at every use.
    fetch(arrays);
    member = plan.columns.quotient(threadIdx.x);
    column = threadIdx.x - member * columns();
    own_rows_ = active() ? (rows - member + plan.members - 1) / plan.members : 0;
    if (clustered()) mailbox().open();
  }

  // Waits for the sample, and for the tables that the block has written.
  __device__ __forceinline__ void await() const {
    await_copies<0>();
    __syncthreads();
  }

  // Stores what the block has written. If the squad has another sample, starts fetching that.
  __device__ __forceinline__ bool store_and_advance(Array result, const Arrays& arrays) {
    char* const band = result.as<char>() + start();
    __syncthreads();
    for_each_chunk(bytes(), [&](uint32_t offset) {
      __stwb(reinterpret_cast<uint4*>(band + offset), *shared_at<uint4>(shared_ + offset));
    });
    in_group_ += plan_.squads.value();
    if (in_group_ >= plan_.samples) return false;
    // A thread refills the chunks that it has stored itself, so that takes no barrier.
    fetch(arrays);
    return true;
  }

  // The thread's column among those of all groups and samples.
  __device__ int64_t set() const { return sample() * columns() + column; }
  __device__ bool leads() const { return block_ == 0 && member == 0; }
  __device__ int room_rows() const { return plan_.band_rows; }
  __device__ int columns() const { return plan_.columns.value(); }

  template <typename Entry>
  __device__ Entry* row_table() const {
    return shared_at<Entry>(shared_ + plan_.row_table);
  }

  template <typename Entry>
  __device__ Entry* column_table() const {
    return shared_at<Entry>(shared_ + plan_.column_table);
  }

  template <typename Visit>
  __device__ __forceinline__ void down_column(Visit visit) const {
    Batch batch = {member, plan_.members, own_rows_, threadIdx.x * kElementBytes};
#pragma unroll 1
    while (batch.count > 0) {
      visit(batch);
      batch = {batch.row(kBandBatch), batch.step, batch.count - kBandBatch,
               batch.offset + kBandBatch * step_bytes()};
    }
  }

  // Values outside the array are 0.
  __device__ __forceinline__ void read(int which, const Batch& batch, Values& values) const {
#pragma unroll
    for (int i = 0; i < kBandBatch; ++i) values[i] = read(which, batch.offset + i * step_bytes());
  }

  __device__ __forceinline__ void write(const Batch& batch, const Values& values) const {
#pragma unroll
    for (int i = 0; i < kBandBatch; ++i) write(batch.offset + i * step_bytes(), values[i]);
  }

  __device__ uint32_t offset_of(int row, int any_column) const {
    return (row * columns() + any_column) * kElementBytes;
  }

  __device__ __forceinline__ float read(int which, uint32_t offset) const {
    Loading<F> loading;
    loading.start({shared_at<char>(shared_ + which * plan_.band_bytes + offset)}, 0);
    return loading.value({});
  }

  // Takes the place of the first array.
  __device__ __forceinline__ void write(uint32_t offset, float value) const {
    store_element<F>({shared_at<char>(shared_ + offset)}, 0, value);
  }

  // Sums two values across the squad's threads of each column, in a fixed order. All call this, and
  // two calls need a barrier between them.
  __device__ __forceinline__ void sum_columns(float (&sums)[2]) {
    const int blocks = plan_.blocks.value();
    float2* const by_member = shared_at<float2>(shared_ + plan_.sum_slots);
    // Rounds alternate between two sets of slots, since a peer may be one round ahead.
    float2* const by_block = by_member + (plan_.column_slots() + round_ % 2 * blocks) * columns();
    if (active()) by_member[column * plan_.column_slots() + member] = {sums[0], sums[1]};
    if (clustered() && round_ == 0) mailbox().await_peers();
    __syncthreads();

    const int lanes = 1 << plan_.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int summed = threadIdx.x >> plan_.lane_bits;
    if (threadIdx.x / kWarp * kWarp < columns() * lanes) {
      const bool exists = summed < columns();
      add_up(by_member + summed * plan_.column_slots(), lane, exists ? plan_.members : 0, lanes,
             sums);
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
      }
      float2& slot = by_block[block_ * columns() + summed];
      if (exists && !clustered() && lane == 0) slot = {sums[0], sums[1]};
#pragma unroll 1
      for (int peer = lane; exists && clustered() && peer < blocks; peer += lanes) {
        mailbox().send(round_, peer, &slot.x, sums[0]);
        mailbox().send(round_, peer, &slot.y, sums[1]);
      }
    }
    if (clustered()) {
      mailbox().receive(round_++, blocks * columns() * sizeof(float2));
    } else {
      __syncthreads();
    }
    add_up(by_block, column, blocks * columns(), columns(), sums);
  }

  uint32_t squad, group;  // The squad counts across groups.
  int first_row, rows;    // Of the block.
  int column, member;     // The member is among the block's threads of a column.

 private:
  __device__ static ClusterMailbox& mailbox() {
    __shared__ ClusterMailbox shared;
    return shared;
  }

  __device__ __forceinline__ static void add_up(const float2* parts, int first, int end, int step,
                                                float (&sums)[2]) {
    sums[0] = sums[1] = 0;
#pragma unroll 1
    for (int i = first; i < end; i += step) {
      sums[0] += parts[i].x;
      sums[1] += parts[i].y;
    }
  }

  __device__ bool clustered() const { return plan_.blocks.value() > 1; }
  // The last warp may have threads to spare.
  __device__ bool active() const { return member < plan_.members; }
  __device__ uint32_t step_bytes() const { return plan_.members * columns() * kElementBytes; }

  __device__ int64_t sample() const { return int64_t{group} * plan_.samples + in_group_; }
  __device__ int64_t start() const { return (sample() * plan_.rows + first_row) * offset_of(1, 0); }
  __device__ uint32_t bytes() const { return offset_of(rows, 0); }

  // Rows past the array's last are filled with zeros, so that reading needs no predicates.
  __device__ __forceinline__ void fetch(const Arrays& arrays) const {
    const int64_t first = start();
    for_each_chunk(plan_.band_bytes, [&](uint32_t offset) {
      const bool inside = offset < bytes();
#pragma unroll
      for (int which = 0; which < kArrays; ++which) {
        copy_async<kChunkBytes>(shared_ + which * plan_.band_bytes + offset,
                                arrays[which].template as<char>() + first + (inside ? offset : 0),
                                inside ? kChunkBytes : 0);
      }
    });
    commit_copies();
  }

  // Calls `move(offset)` for this thread's chunks among the first `bytes` of a band.
  template <typename Move>
  __device__ __forceinline__ static void for_each_chunk(uint32_t bytes, Move move) {
#pragma unroll 2
    for (uint32_t offset = threadIdx.x * kChunkBytes; offset < bytes;
         offset += blockDim.x * kChunkBytes)
      move(offset);
  }

  const Bands& plan_;
  int block_, in_group_, own_rows_, round_ = 0;
  uint32_t shared_;
};

}  // namespace jax_norms
