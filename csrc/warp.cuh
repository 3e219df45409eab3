// Where a thread is, and sums across threads. Sums run in a fixed order, so results repeat exactly.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "rules.h"

extern __shared__ __align__(16) unsigned char shared_memory[];

namespace slotfuse {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kBlockWarps = 8;
constexpr int kBlockThreads = kBlockWarps * kLanes;

__device__ inline int lane() { return threadIdx.x % kLanes; }
__device__ inline int warp() { return threadIdx.x / kLanes; }
__device__ inline int64_t grid_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_warp() { return grid_thread() / kLanes; }

// Clears the lowest set bit of mask and returns its position.
__device__ inline int pop_lowest(unsigned& mask) {
  const int position = __ffs(mask) - 1;
  mask &= mask - 1;
  return position;
}

template <typename T>
__device__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Replaces each of values with its sum over the block. partials is shared memory for kCount values
// a warp. There is one barrier, so another must pass before the same partials are used again.
template <typename T, int kCount>
__device__ void block_sum(T (&values)[kCount], T* partials) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) values[n] = warp_sum(values[n]);
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    if (lane() == 0) partials[warp() * kCount + n] = values[n];
    values[n] = 0;
  }
  __syncthreads();
  for (int source = 0; source < int(blockDim.x) / kLanes; ++source) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) values[n] += partials[source * kCount + n];
  }
}

}  // namespace slotfuse
