// The host side of every kernel: choosing its types and launching it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "api.h"
#include "warp.cuh"

namespace slotfuse {

// The type in which sums over T are taken.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Every card from sm_80 on grants a block 99 KB.
constexpr size_t kMaxSharedBytes = 96 * 1024;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

// Calls body with a value of the floating type that dtype names.
template <typename Body>
void with_float_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::Float32: return body(float{});
    case Dtype::BFloat16: return body(__nv_bfloat16{});
    case Dtype::Float16: return body(__half{});
    case Dtype::Float64: return body(double{});
    default: throw std::invalid_argument("expected a floating tensor");
  }
}

struct Grid {
  int64_t blocks;
  int threads = kBlockThreads;
  size_t shared_bytes = 0;
};

// For kernels that find their work by grid_thread() or grid_warp().
inline Grid thread_each(int64_t count) { return {ceil_div<int64_t>(count, kBlockThreads)}; }
inline Grid warp_each(int64_t count) { return thread_each(count * kLanes); }

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, Arguments... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw std::length_error("the batch needs over 2^31 - 1 thread blocks");
  if (grid.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxSharedBytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace slotfuse
