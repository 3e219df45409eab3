// Closing in on the least eigenvalue of a symmetric matrix, with its spectrum in [0, 2], from its
// Lanczos coefficients. They define orthonormal polynomials, p_0 = 1 and
//
//     beta_n p_{n+1}(z) = (alpha_n - z) p_n(z) - beta_{n-1} p_{n-1}(z),
//
// which give a bound from each side. They are a Sturm sequence: if one is not positive, z is at or
// above a Ritz value, and so above the eigenvalue. And if all are positive, the eigenvalues below z
// hold at most 1 / sum p_n(z)^2 of the start vector (Chebyshev, Markov and Stieltjes). A random
// start gives each about 1 / J, so a far larger sum is evidence that there are none.
//
// The sum doubles about one Ritz residual below a Ritz value. Asking that it has also grown from
// there is a test of the residual which survives the Lanczos vectors' loss of orthogonality.
#pragma once

#include "warp.cuh"

namespace slotfuse {

struct LanczosStep {
  float alpha;
  float beta;
  float inverse_beta;
};

// The whole block calls each method together and holds the same bounds. Each thread tries one z,
// evenly spaced from lower upwards.
class Bracket {
 public:
  __device__ float width() const { return upper_ - lower_; }
  __device__ float middle() const { return (lower_ + upper_) / 2; }

  // Lowers upper as far as the Ritz values allow, and raises lower as far as the evidence does.
  // nearest_sum is a word of shared memory.
  __device__ void narrow(const LanczosStep* steps, int count, float evidence, float& nearest_sum) {
    const Trial trial = attempt(steps, count);
    const int clear = __syncthreads_count(trial.below_ritz_values);
    if (int(threadIdx.x) == max(clear - 1, 0)) nearest_sum = trial.squares;
    __syncthreads();
    const float needed = fmin(fmax(evidence, kGrowth * nearest_sum), kCertain);
    move_to(__syncthreads_count(trial.below_ritz_values && trial.squares >= needed), clear);
    // An eigenvalue that the start vector nearly missed has come to light.
    if (clear == 0) lower_ = kFloor;
  }

  // Moves both bounds towards the least Ritz value.
  __device__ void close_on_ritz_value(const LanczosStep* steps, int count) {
    const int clear = __syncthreads_count(attempt(steps, count).below_ritz_values);
    move_to(clear, clear);
  }

 private:
  // Below 0, so that a disconnected graph converges to 0 instead of stopping near it.
  static constexpr float kFloor = -0.01f;
  static constexpr float kGrowth = 16;
  static constexpr float kCertain = 0x1p64f;  // sums are exact up to here

  struct Trial {
    bool below_ritz_values;
    float squares;
  };

  __device__ float point(int index) const { return lower_ + index * (width() / blockDim.x); }

  // lower becomes the last of the first `low` points, and upper the next after the first `high`.
  __device__ void move_to(int low, int high) {
    const float lower = point(max(low - 1, 0));
    upper_ = point(high);
    lower_ = lower;
  }

  __device__ Trial attempt(const LanczosStep* steps, int count) const {
    const float z = point(threadIdx.x);
    Trial trial{true, 1};
    float p = 1, carried = 0;
#pragma unroll 4
    for (int n = 0; n < count; ++n) {
      const LanczosStep step = steps[n];
      // Once p is this large the sum is too, and only the signs still matter.
      const float rescale = p > 0x1p32f ? 0x1p-32f : 1.0f;
      const float next = ((step.alpha - z) * p - carried) * (step.inverse_beta * rescale);
      carried = p * (step.beta * rescale);
      p = next;
      trial.below_ritz_values &= p > 0;
      trial.squares += p * p;
    }
    return trial;
  }

  float lower_ = kFloor;
  float upper_ = 2;
};

}  // namespace slotfuse
