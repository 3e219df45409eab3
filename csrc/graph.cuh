// The bit matrix of a batch of graphs, and walks over its edges. A "row" counts nodes through the
// whole batch: node i of graph b is row b * J + i.
#pragma once

#include "api.h"
#include "warp.cuh"

namespace slotfuse {

// An entry of D^-1/2.
template <typename W>
__device__ W degree_scale(W degree) {
  return rsqrt(degree + W(kDegreeEps));
}

struct Graph {
  unsigned* bits = nullptr;  // [rows, words]
  int* degrees = nullptr;    // [rows]
  int64_t rows = 0;
  int nodes = 0;
  int words = 0;

  Graph() = default;
  Graph(const Tensor& bit_matrix, const Tensor& bit_counts)
      : bits(bit_matrix.as<unsigned>()),
        degrees(bit_counts.as<int>()),
        rows(bit_matrix.sizes[0] * bit_matrix.sizes[1]),
        nodes(bit_matrix.sizes[1]),
        words(bit_matrix.sizes[2]) {}

  // Bits past the last node are dropped, so that no file's contents lead outside a tensor.
  __device__ unsigned word(int64_t row, int index) const {
    const int spare = index == words - 1 ? words * kLanes - nodes : 0;
    return bits[row * words + index] & (kAllLanes >> spare);
  }
};

// Has the whole warp call visit(neighbour's row) for each neighbour of row, in ascending order.
template <typename Visit>
__device__ void for_each_neighbour(const Graph& graph, int64_t row, Visit visit) {
  const int64_t first_row = row - row % graph.nodes;
  for (int start = 0; start < graph.words; start += kLanes) {
    const unsigned held = start + lane() < graph.words ? graph.word(row, start + lane()) : 0;
    for (unsigned holders = __ballot_sync(kAllLanes, held != 0); holders != 0;) {
      const int holder = pop_lowest(holders);
      for (unsigned word = __shfl_sync(kAllLanes, held, holder); word != 0;) {
        visit(first_row + (start + holder) * kLanes + pop_lowest(word));
      }
    }
  }
}

// For each feature f, calls finish(f, sum over neighbours j of weight(j) * value(j, f)) in one
// lane. The whole warp calls weight together.
template <typename W, typename Weight, typename Value, typename Finish>
__device__ void sum_over_neighbours(const Graph& graph, int64_t row, int width, Weight weight,
                                    Value value, Finish finish) {
  constexpr int kPerLane = 4;
  for (int start = 0; start < width; start += kPerLane * kLanes) {
    W sums[kPerLane] = {};
    for_each_neighbour(graph, row, [&](int64_t neighbour) {
      const W factor = weight(neighbour);
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const int feature = start + n * kLanes + lane();
        if (feature < width) sums[n] += factor * value(neighbour, feature);
      }
    });
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) {
      const int feature = start + n * kLanes + lane();
      if (feature < width) finish(feature, sums[n]);
    }
  }
}

}  // namespace slotfuse
