// What the CUDA kernels and the CPU kernels must agree on: epsilons, lengths and the order of
// neighbours. python/slotfuse/reference/ follows the same rules.
#pragma once

#include <math.h>

#include <cfloat>
#include <cstdint>

#include "api.h"

// These mark a function that both kinds of kernel call, and one that CUDA's launchers call too.
#ifdef __CUDACC__
#define SLOTFUSE_SHARED __device__ inline
#define SLOTFUSE_ANYWHERE __host__ __device__ inline
#else
#define SLOTFUSE_SHARED inline
#define SLOTFUSE_ANYWHERE inline
#endif

namespace slotfuse {

constexpr double kDegreeEps = 1e-8;
constexpr double kNormEps = 1e-8;

template <typename T>
SLOTFUSE_ANYWHERE constexpr T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

// The Euclidean length of a vector that was first multiplied by scale, a power of two.
template <typename W>
struct Length {
  W scaled;
  W scale;

  SLOTFUSE_SHARED W value() const { return scale == 1 ? scaled : scaled / scale; }

  // What torch.nn.functional.normalize divides by.
  SLOTFUSE_SHARED Length clamped() const { return {fmax(scaled, scale * W(kNormEps)), scale}; }
};

// 1 / distance, or 0 for nodes that coincide, which give each other no gradient.
template <typename W>
SLOTFUSE_SHARED W inverse_distance(W distance) {
  return distance < W(sizeof(W) == 4 ? FLT_MIN : DBL_MIN) ? W(0) : 1 / distance;
}

// sum_squares(scale) adds up the squares of scale times each entry. It runs a second time only if
// the first overflowed, or is so small that squares may have underflowed.
template <typename W, typename SumSquares>
SLOTFUSE_SHARED Length<W> find_length(SumSquares sum_squares) {
  constexpr W kLeast = W(sizeof(W) == 4 ? 0x1p-100 : 0x1p-900);
  constexpr W kRescale = W(sizeof(W) == 4 ? 0x1p90 : 0x1p600);
  W scale = 1;
  W squares = sum_squares(scale);
  if (squares < kLeast || squares == W(INFINITY)) {
    scale = squares < kLeast ? kRescale : 1 / kRescale;
    squares = sum_squares(scale);
  }
  return {sqrt(squares), scale};
}

// A node's score for another is higher the nearer that one is: the cosine, or minus the squared
// distance. The distance comes from differences, which are as accurate far from the origin as near.
template <Metric kMetric, typename T, typename W>
SLOTFUSE_SHARED T add_to_score(T score, W own, T other) {
  if constexpr (kMetric == Metric::Cosine) {
    return score + own * other;
  } else {
    const T difference = own - other;
    return score - difference * difference;
  }
}

// A score that is NaN or infinite counts as kLastScore. The node itself and padding get kNoScore,
// and are never chosen.
template <typename W>
constexpr W kLastScore = W(sizeof(W) == 4 ? -FLT_MAX : -DBL_MAX);
template <typename W>
constexpr W kNoScore = -W(INFINITY);

// The order of neighbours. It takes vectors of scores and nodes too, so it does not short-circuit.
template <typename Score, typename Node>
SLOTFUSE_SHARED auto ranks_before(Score score, Node node, Score other_score, Node other_node) {
  return (score > other_score) | ((score == other_score) & (node < other_node));
}

// The larger of peak and |value|, unless value is NaN or infinite.
template <typename W>
SLOTFUSE_SHARED W finite_peak(W peak, W value) {
  return fabs(value) > peak && fabs(value) < W(INFINITY) ? fabs(value) : peak;
}

// The power of two by which to multiply a graph's points, given their finite_peak. It leaves no
// squared distance able to overflow, and the small ones as far from underflow as can be.
template <typename W>
SLOTFUSE_SHARED W point_scale(W peak) {
  constexpr int kTarget = sizeof(W) == 4 ? 48 : 480;
  constexpr int kMost = sizeof(W) == 4 ? 120 : 1000;
  int exponent;
  frexp(peak, &exponent);
  return ldexp(W(1), kTarget - exponent < kMost ? kTarget - exponent : kMost);
}

}  // namespace slotfuse
