// The feature vectors of a batch's nodes, read in the wide type.
#pragma once

#include "graph.cuh"
#include "launch.cuh"

namespace slotfuse {

// The Euclidean length of a vector that was first multiplied by scale, a power of two.
template <typename W>
struct Length {
  W scaled;
  W scale;
};

// sum_squares(scale) adds up the squares of scale times each entry. It runs a second time only if
// the first overflowed, or is so small that squares may have underflowed.
template <typename W, typename SumSquares>
__device__ Length<W> find_length(SumSquares sum_squares) {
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

template <typename T>
struct Features {
  T* data;  // [rows, width]
  int width;

  explicit Features(const Tensor& tensor) : data(tensor.as<T>()), width(tensor.sizes[2]) {}

  __device__ Wide<T> operator()(int64_t row, int feature) const {
    return Wide<T>(data[row * width + feature]);
  }

  __device__ void store(int64_t row, int feature, Wide<T> value) const {
    data[row * width + feature] = T(value);
  }

  // What torch.nn.functional.normalize divides the row by.
  __device__ Length<Wide<T>> clamped_norm(int64_t row) const {
    using W = Wide<T>;
    const Length<W> norm = find_length<W>([&](W scale) {
      W squares = 0;
#pragma unroll 8
      for (int feature = 0; feature < width; ++feature) {
        const W value = scale * (*this)(row, feature);
        squares += value * value;
      }
      return squares;
    });
    return {fmax(norm.scaled, norm.scale * W(kNormEps)), norm.scale};
  }
};

}  // namespace slotfuse
