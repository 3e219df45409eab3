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
//
// The matrix is a graph's normalised Laplacian L, whose least eigenvalue is 0, with the unit vector
// u along sqrt(degree). Adding 2 u u^T moves that to the top of the spectrum, where rounding cannot
// bring it back. So the second eigenvalue of L is the least of the sum.
#pragma once

#include "rules.h"

namespace slotfuse {

constexpr int kStepsPerCheck = 8;
constexpr float kTolerance = 8e-6f;   // the bracket's width at which Lanczos stops
constexpr float kResolution = 5e-7f;  // two float32 steps at the top of the spectrum
constexpr float kBreakdown = 1e-6f;   // a beta this small is rounding: the start vector is used up
constexpr float kNearZero = 2e-5f;    // below this, a flood tells whether the graph is in pieces
// An eigenvalue a gap g below the one found stays hidden with odds of about
// kTolerance / (g sqrt(kEvidencePerNode)). 16-neighbour graphs of 256 nodes take 50 steps on
// average at this value, and 45 at a tenth of it.
constexpr float kEvidencePerNode = 1e5f;

// In exact arithmetic J steps finish any graph; rounding delays that.
SLOTFUSE_ANYWHERE int max_steps(int nodes) { return 2 * nodes + 64; }

// A fixed pseudo-random number in [-1, 1): a regular start would miss a regular graph's modes.
SLOTFUSE_SHARED float start_value(unsigned node) {
  unsigned hash = (node + 1) * 0x9e3779b9u;
  hash = (hash ^ hash >> 16) * 0x85ebca6bu;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
  return float(int(hash ^ hash >> 16)) * 0x1p-31f;
}

struct LanczosStep {
  float alpha;
  float beta;
  float inverse_beta;
};

// sum p_n(z)^2, or -1 if z is not below every Ritz value. T is float, or a vector of floats.
template <typename T>
SLOTFUSE_SHARED T sum_of_squares(const LanczosStep* steps, int count, T z) {
  const T one = T{} + 1;
  T p = one, squares = one, carried{};
  auto below_ritz_values = p > 0;
#ifdef __CUDACC__
#pragma unroll 4
#endif
  for (int n = 0; n < count; ++n) {
    const LanczosStep step = steps[n];
    // Once p is this large the sum is too, and only the signs still matter.
    const T rescale = p > 0x1p32f ? one * 0x1p-32f : one;
    const T next = ((step.alpha - z) * p - carried) * (step.inverse_beta * rescale);
    carried = p * (step.beta * rescale);
    p = next;
    below_ritz_values &= p > 0;
    squares += p * p;
  }
  return below_ritz_values ? squares : -one;
}

// Trials holds the Lanczos steps, and tries many z side by side, a thread or a lane each:
//
//     size()                        how many z it tries
//     record(n, step)               keeps step n
//     attempt(count, z, spacing)    takes sum_of_squares over count steps, from z upwards
//     reaching(least)               how many of those sums are at least `least`
//     sum(index)                    one of them
template <typename Trials>
class Bracket {
 public:
  SLOTFUSE_SHARED explicit Bracket(Trials& trials) : trials_(trials) {}

  SLOTFUSE_SHARED float width() const { return upper_ - lower_; }
  SLOTFUSE_SHARED float middle() const { return (lower_ + upper_) / 2; }

  // Lowers upper as far as the Ritz values allow, and raises lower as far as the evidence does.
  SLOTFUSE_SHARED void narrow(int count, float evidence) {
    const int clear = count_clear(count);
    const float nearest_sum = trials_.sum(clear > 0 ? clear - 1 : 0);
    move_to(trials_.reaching(fmin(fmax(evidence, kGrowth * nearest_sum), kCertain)), clear);
    // An eigenvalue that the start vector nearly missed has come to light.
    if (clear == 0) lower_ = kFloor;
  }

  // Moves both bounds towards the least Ritz value.
  SLOTFUSE_SHARED void close_on_ritz_value(int count) {
    const int clear = count_clear(count);
    move_to(clear, clear);
  }

 private:
  // Below 0, so that a disconnected graph converges to 0 instead of stopping near it.
  static constexpr float kFloor = -0.01f;
  static constexpr float kGrowth = 16;
  static constexpr float kCertain = 0x1p64f;  // sums are exact up to here

  SLOTFUSE_SHARED float spacing() const { return width() / trials_.size(); }

  // Tries points evenly spaced from lower upwards, and counts those below the Ritz values.
  SLOTFUSE_SHARED int count_clear(int count) {
    trials_.attempt(count, lower_, spacing());
    return trials_.reaching(0);
  }

  // lower becomes the last of the first `low` points, and upper the next after the first `high`.
  SLOTFUSE_SHARED void move_to(int low, int high) {
    const float apart = spacing();
    upper_ = lower_ + high * apart;
    lower_ += (low > 0 ? low - 1 : 0) * apart;
  }

  Trials& trials_;
  float lower_ = kFloor;
  float upper_ = 2;
};

// The second eigenvalue of a graph without isolated nodes. lanczos has step() and is_connected().
template <typename Lanczos, typename Trials>
SLOTFUSE_SHARED float second_eigenvalue(Lanczos& lanczos, Trials& trials, int nodes) {
  Bracket<Trials> bracket(trials);
  int count = 0;
  for (bool exhausted = false; !exhausted && bracket.width() > kTolerance;) {
    do {
      const LanczosStep step = lanczos.step();
      trials.record(count, step);
      exhausted = ++count == max_steps(nodes) || step.beta < kBreakdown;
    } while (!exhausted && count % kStepsPerCheck != 0);
    // One round usually keeps up. Steps taken after convergence would only gather rounding errors.
    float before;
    do {
      before = bracket.width();
      bracket.narrow(count, kEvidencePerNode * nodes);
    } while (bracket.width() > kTolerance && bracket.width() < before * 8 / trials.size());
  }
  while (bracket.width() > kResolution) bracket.close_on_ritz_value(count);
  const bool in_pieces = bracket.middle() < kNearZero && !lanczos.is_connected();
  return in_pieces ? 0 : fmax(bracket.middle(), 0.0f);
}

}  // namespace slotfuse
