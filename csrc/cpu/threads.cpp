// The kernels borrow the threads of PyTorch's own OpenMP runtime, and link none. Threads of their
// own, or of a second runtime, would compete with PyTorch's, which spin for a while after each op.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace slotfuse {
namespace {

constexpr int64_t kLeastRangeCost = 10'000;  // less work than this is not worth handing over
constexpr int kRangesPerThread = 8;          // so that a slow thread does not hold up the rest

// What GCC turns `#pragma omp parallel` into. LLVM's and Intel's runtimes have it too.
using GompParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
std::atomic<GompParallel> gomp_parallel{nullptr};

// Ranges that each thread of a team takes from until none is left.
struct Job {
  const std::function<void(int64_t, int64_t)>& work;
  const int64_t count;
  const int64_t range;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void join(void* data) {
    Job& job = *static_cast<Job*>(data);
    try {
      for (int64_t first; !job.failed && (first = job.next.fetch_add(job.range)) < job.count;) {
        job.work(first, std::min(first + job.range, job.count));
      }
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  }
};

void run_on_new_threads(Job& job, int64_t threads) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    while (int64_t(helpers.size()) < threads - 1) helpers.emplace_back(Job::join, &job);
  } catch (const std::system_error&) {  // those that did start do the work
  }
  Job::join(&job);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void share_threads(uintptr_t address) { gomp_parallel = reinterpret_cast<GompParallel>(address); }

void in_parallel(Stream threads, int64_t count, int64_t cost,
                 const std::function<void(int64_t, int64_t)>& work) {
  if (count == 0) return;
  const int64_t even_share = count / (int64_t(threads) * kRangesPerThread);
  const int64_t range = std::max({kLeastRangeCost / (cost + 1), even_share, int64_t(1)});
  if (threads == 1 || range >= count) return work(0, count);

  Job job{work, count, range};
  if (const GompParallel parallel = gomp_parallel) {
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
    parallel(Job::join, &job, threads, 0);
  } else {
    run_on_new_threads(job, std::min<int64_t>(threads, count / range));
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace slotfuse
