// As much of CUDA as csrc/ uses, for a host compiler. scheduler.cpp runs the threads.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __shared__  // only the one dynamic array exists
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// An error is its message.
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace host_cuda {

// Each waits for the other threads, which must reach the same source line.
const uint64_t* share_with_warp(unsigned mask, uint64_t value, int line);
int count_in_block(bool flag, int line);

cudaError_t allow_shared_bytes(void (*kernel)(), size_t bytes);
cudaError_t run(void (*kernel)(), const cudaLaunchConfig_t&, const std::function<void()>& thread);

}  // namespace host_cuda

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return host_cuda::run(reinterpret_cast<void (*)()>(kernel), *config,
                        [&] { kernel(arguments...); });
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return host_cuda::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), bytes);
}

struct cudaFuncAttributes {};
template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

inline int __syncthreads_count(bool flag, int line = __builtin_LINE()) {
  return host_cuda::count_in_block(flag, line);
}

inline void __syncthreads(int line = __builtin_LINE()) { host_cuda::count_in_block(false, line); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  uint64_t raw = 0;
  std::memcpy(&raw, &value, sizeof(T));
  std::memcpy(&value, &host_cuda::share_with_warp(mask, raw, line)[source & 31], sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance, line);
}

inline unsigned __ballot_sync(unsigned mask, bool flag, int line = __builtin_LINE()) {
  const uint64_t* flags = host_cuda::share_with_warp(mask, flag, line);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(flags[lane]) << lane;
  return votes;
}

// There are none for floats, whose sums would depend on the order.
inline int atomicAdd(int* address, int value) { return __sync_fetch_and_add(address, value); }
inline unsigned atomicOr(unsigned* address, unsigned bits) {
  return __sync_fetch_and_or(address, bits);
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
using std::max, std::min;
