// Runs a kernel with one fiber for each CUDA thread, in the least forgiving order that CUDA allows.
//
// Blocks, warps and lanes take turns in a new seeded order every time, and each warp runs all the
// way to the next __syncthreads before another starts, so a missing barrier changes the result.
// Shared memory starts as NaN. A launch fails if threads wait at different places, write past their
// shared memory, or ask for more than the smallest supported card has.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <map>
#include <numeric>
#include <random>
#include <vector>

constexpr size_t kDefaultSharedBytes = 48 * 1024, kMaxSharedBytes = 99 * 1024, kGuardBytes = 4096;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char shared_memory[kMaxSharedBytes + kGuardBytes];

// How many kernels have been launched. The tests read it through ctypes.
extern "C" {
__attribute__((visibility("default"))) int launch_count = 0;
}

namespace host_cuda {
namespace {

constexpr unsigned kLanes = 32, kMaxThreads = 1024;
constexpr unsigned char kPoison = 0xff;

enum class Wait { kWarp, kBlock, kExited, kPartialMask };

struct Fiber {
  jmp_buf context;  // swapcontext would make a system call for every switch
  bool created;
  Wait wait;
  int line;
  uint64_t value;

  bool waits_with(const Fiber& other) const { return wait == other.wait && line == other.line; }
};

Fiber fibers[kMaxThreads];
alignas(16) char stacks[kMaxThreads][32 * 1024 + 64];  // offset, to spread over the cache's sets
jmp_buf scheduler;
const std::function<void()>* thread_body;
uint64_t warp_values[kLanes];
int block_count;
std::minstd_rand order;
std::map<void (*)(), size_t> allowed_shared_bytes;

void suspend(Wait wait, int line, uint64_t value) {
  Fiber& self = fibers[threadIdx.x];
  self.wait = wait;
  self.line = line;
  self.value = value;
  if (_setjmp(self.context) == 0) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    (*thread_body)();
    suspend(Wait::kExited, 0, 0);
  }
}

void resume(unsigned thread) {
  threadIdx = thread;
  if (_setjmp(scheduler) != 0) return;
  if (fibers[thread].created) _longjmp(fibers[thread].context, 1);
  fibers[thread].created = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), order);
  return indices;
}

// Runs until the warp exits or reaches a barrier.
cudaError_t run_warp(unsigned first) {
  for (;;) {
    const unsigned start = order(), stride = order() | 1;
    for (unsigned n = 0; n < kLanes; ++n) resume(first + (start + n * stride) % kLanes);
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (!fibers[first + lane].waits_with(fibers[first])) return "a warp's lanes diverged";
      warp_values[lane] = fibers[first + lane].value;
    }
    if (fibers[first].wait == Wait::kPartialMask) return "only full masks are supported";
    if (fibers[first].wait != Wait::kWarp) return cudaSuccess;
  }
}

cudaError_t run_block(size_t shared_bytes) {
  std::memset(shared_memory, kPoison, shared_bytes + kGuardBytes);
  do {
    for (unsigned warp : shuffled(blockDim.x / kLanes)) {
      if (cudaError_t error = run_warp(warp * kLanes)) return error;
    }
    block_count = 0;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      if (!fibers[thread].waits_with(fibers[0])) return "a block's warps missed a barrier";
      block_count += fibers[thread].value;
    }
  } while (fibers[0].wait == Wait::kBlock);
  const unsigned char* guard = shared_memory + shared_bytes;
  const bool intact = std::count(guard, guard + kGuardBytes, kPoison) == kGuardBytes;
  return intact ? cudaSuccess : "a write past the end of shared memory";
}

}  // namespace

const uint64_t* share_with_warp(unsigned mask, uint64_t value, int line) {
  suspend(mask == 0xffffffffu ? Wait::kWarp : Wait::kPartialMask, line, value);
  return warp_values;
}

int count_in_block(bool flag, int line) {
  suspend(Wait::kBlock, line, flag);
  return block_count;
}

cudaError_t allow_shared_bytes(void (*kernel)(), size_t bytes) {
  if (bytes > kMaxSharedBytes) return "too much shared memory";
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t run(void (*kernel)(), const cudaLaunchConfig_t& config,
                const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || blockDim.x == 0 || blockDim.x > kMaxThreads || blockDim.x % kLanes != 0) {
    return "invalid configuration";
  }
  if (config.dynamicSmemBytes > std::max(kDefaultSharedBytes, allowed_shared_bytes[kernel])) {
    return "too much shared memory";
  }
  ++launch_count;
  thread_body = &thread;
  for (unsigned block : shuffled(gridDim.x)) {
    blockIdx = block;
    if (cudaError_t error = run_block(config.dynamicSmemBytes)) {
      for (Fiber& fiber : fibers) fiber.created = false;
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace host_cuda
