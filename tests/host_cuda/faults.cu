// Kernels with one fault each, to show that the scheduler exposes it.
#include "launch.cuh"

namespace slotfuse {

enum Fault { kNone, kNoBarrier, kUnwritten, kDivergentBarrier, kDivergentShuffle, kOverrun };

__global__ void reverse(int fault, float* out) {
  auto* staged = reinterpret_cast<float*>(shared_memory);
  if (fault != kUnwritten || threadIdx.x != 0) staged[threadIdx.x] = threadIdx.x;
  if (fault == kOverrun) staged[blockDim.x] = 0;
  if (fault == kDivergentShuffle && lane() < 16) warp_sum(1.0f);
  if (fault != kNoBarrier && (fault != kDivergentBarrier || warp() == 0)) __syncthreads();
  out[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

// Whether the launch succeeds.
extern "C" __attribute__((visibility("default"))) bool run_reverse(int fault, float* out) {
  try {
    launch(reverse, Grid{1, 64, 64 * sizeof(float)}, 0, fault, out);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace slotfuse
