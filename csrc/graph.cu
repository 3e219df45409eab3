// Between the bit matrix and dense matrices. A warp takes a row, and a lane one bit of each word.
#include "graph.cuh"
#include "launch.cuh"

namespace slotfuse {
namespace {

__global__ void pack(const bool* adjacency, Graph graph) {
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const int i = row % graph.nodes;
  int degree = 0;
  for (int index = 0; index < graph.words; ++index) {
    const int j = index * kLanes + lane();
    const bool joined = j < graph.nodes && j != i &&
                        (adjacency[row * graph.nodes + j] ||
                         adjacency[(row - i + j) * graph.nodes + i]);
    const unsigned word = __ballot_sync(kAllLanes, joined);
    if (lane() == 0) graph.bits[row * graph.words + index] = word;
    degree += __popc(word);
  }
  if (lane() == 0) graph.degrees[row] = degree;
}

template <typename T>
__global__ void expand_adjacency(Graph graph, T* __restrict__ adjacency) {
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const unsigned* words = graph.bits + row * graph.words;
#pragma unroll 8
  for (int j = lane(); j < graph.nodes; j += kLanes) {
    adjacency[row * graph.nodes + j] = T(float(words[j / kLanes] >> lane() & 1));
  }
}

template <typename T>
__global__ void expand_laplacian(Graph graph, T* __restrict__ laplacian) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const int i = row % graph.nodes;
  const unsigned* words = graph.bits + row * graph.words;
  const int* degrees = graph.degrees + (row - i);
  const W scale = degree_scale<W>(degrees[i]);
#pragma unroll 8
  for (int j = lane(); j < graph.nodes; j += kLanes) {
    const W edge = words[j / kLanes] >> lane() & 1 ? scale : W(0);
    laplacian[row * graph.nodes + j] = T(W(j == i) - edge * degree_scale<W>(degrees[j]));
  }
}

}  // namespace

void probe() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, pack));
}

void graph_from_dense(Stream stream, Tensor adjacency, Tensor bits, Tensor degrees) {
  const Graph graph(bits, degrees);
  launch(pack, warp_each(graph.rows), stream, adjacency.as<bool>(), graph);
}

void graph_adjacency(Stream stream, Tensor bits, Tensor degrees, Tensor adjacency) {
  const Graph graph(bits, degrees);
  const auto expand = [&](auto zero) {
    using T = decltype(zero);
    launch(expand_adjacency<T>, warp_each(graph.rows), stream, graph, adjacency.as<T>());
  };
  if (adjacency.dtype == Dtype::Bool) return expand(false);
  with_float_type(adjacency.dtype, expand);
}

void graph_laplacian(Stream stream, Tensor bits, Tensor degrees, Tensor laplacian) {
  const Graph graph(bits, degrees);
  with_float_type(laplacian.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(expand_laplacian<T>, warp_each(graph.rows), stream, graph, laplacian.as<T>());
  });
}

}  // namespace slotfuse
