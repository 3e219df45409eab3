// The feature vectors of a batch's nodes, read in the wide type.
#pragma once

#include "graph.cuh"
#include "launch.cuh"

namespace slotfuse {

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
    return norm.clamped();
  }
};

}  // namespace slotfuse
