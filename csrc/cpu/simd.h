// Vectors as wide as the instruction set that this build is for. They are the vector extensions of
// GCC and Clang, so the same code becomes AVX-512, AVX2, SSE2 or NEON.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <cstring>

#include "rules.h"

namespace slotfuse {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename W, int kBytes>
struct VectorOf {
  typedef W type __attribute__((vector_size(kBytes)));
};

template <typename W, int kBytes = kVectorBytes>
using Vector = typename VectorOf<W, kBytes>::type;

template <typename W>
constexpr int kLanes = kVectorBytes / sizeof(W);

template <typename T>
constexpr T round_up(T count, T multiple) {
  return ceil_div(count, multiple) * multiple;
}

template <typename W>
inline Vector<W> load(const W* from) {
  Vector<W> value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename W>
inline void store(W* to, Vector<W> value) {
  std::memcpy(to, &value, sizeof value);
}

template <typename W>
inline Vector<W> splat(W value) {
  return value - Vector<W>{};
}

// 0, 1, 2 and so on.
template <typename W>
inline Vector<W> lane_numbers() {
  Vector<W> numbers{};
  for (int lane = 0; lane < kLanes<W>; ++lane) numbers[lane] = lane;
  return numbers;
}

// These give `other` where `value` is NaN.
template <typename T>
inline T larger(T value, T other) {
  return value > other ? value : other;
}

template <typename T>
inline T smaller(T value, T other) {
  return value < other ? value : other;
}

// Combines the lanes of value in a fixed order, half with half.
template <typename W, int kBytes = kVectorBytes, typename Combine>
inline W fold_lanes(Vector<W, kBytes> value, Combine combine) {
  if constexpr (kBytes == 2 * sizeof(W)) {
    return combine(value[0], value[1]);
  } else {
    Vector<W, kBytes / 2> halves[2];
    std::memcpy(halves, &value, kBytes);
    return fold_lanes<W, kBytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <typename W>
inline W sum_lanes(Vector<W> value) {
  return fold_lanes<W>(value, [](auto a, auto b) { return a + b; });
}

// The sum of term(index) over index = 0, kLanes, 2 kLanes and so on below count, and over its
// lanes.
template <typename W, typename Term>
inline W sum_vectors(int count, Term term) {
  Vector<W> sum{};
  for (int index = 0; index < count; index += kLanes<W>) sum += term(index);
  return sum_lanes<W>(sum);
}

// A bit for each lane, set where value >= least.
template <typename W>
inline uint32_t lanes_reaching(Vector<W> value, Vector<W> least) {
#if defined(__AVX512F__)
  if constexpr (sizeof(W) == 4) return _mm512_cmp_ps_mask(value, least, _CMP_GE_OQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(W) == 4) return _mm256_movemask_ps(__m256(value >= least));
#elif defined(__SSE2__)
  if constexpr (sizeof(W) == 4) return _mm_movemask_ps(__m128(value >= least));
#endif
  const auto reaches = value >= least;
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes<W>; ++lane) bits |= reaches[lane] & 1u << lane;
  return bits;
}

}  // namespace slotfuse
