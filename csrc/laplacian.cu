// L = I - S A S with S = D^-1/2, for a dense weighted A and for a Graph. A warp takes a row.
#include "features.cuh"

namespace slotfuse {
namespace {

template <typename T>
struct Weighted {
  Features<T> adjacency;  // [rows, nodes]
  Wide<T>* scales;        // [rows], the diagonal of S
  int64_t rows;
  int nodes;

  Weighted(const Tensor& matrix, const Tensor& diagonal)
      : adjacency(matrix),
        scales(diagonal.as<Wide<T>>()),
        rows(matrix.sizes[0] * matrix.sizes[1]),
        nodes(matrix.sizes[1]) {}
};

template <typename T>
__global__ void find_scales(Weighted<T> graph) {
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  Wide<T> degree = 0;
#pragma unroll 8
  for (int j = lane(); j < graph.nodes; j += kLanes) degree += graph.adjacency(row, j);
  degree = warp_sum(degree);
  if (lane() == 0) graph.scales[row] = degree_scale(degree);
}

template <typename T>
__global__ void weighted_laplacian(Weighted<T> graph, T* __restrict__ laplacian) {
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const int i = row % graph.nodes;
  const Wide<T>* scales = graph.scales + (row - i);
#pragma unroll 4
  for (int j = lane(); j < graph.nodes; j += kLanes) {
    const Wide<T> edge = scales[i] * graph.adjacency(row, j) * scales[j];
    laplacian[row * graph.nodes + j] = T(Wide<T>(j == i) - edge);
  }
}

// column_sums_j = sum_i dL_ij A_ij s_i. A block takes 32 columns, and its warps share the rows.
template <typename T>
__global__ void sum_columns(Weighted<T> graph, Features<T> d_laplacian, Wide<T>* column_sums) {
  const int strips = ceil_div(graph.nodes, kLanes);
  const int64_t first_row = int64_t(blockIdx.x / strips) * graph.nodes;
  const int j = blockIdx.x % strips * kLanes + lane();
  Wide<T> sum = 0;
  if (j < graph.nodes) {
#pragma unroll 4
    for (int i = warp(); i < graph.nodes; i += kBlockWarps) {
      const int64_t row = first_row + i;
      sum += d_laplacian(row, j) * graph.adjacency(row, j) * graph.scales[row];
    }
  }
  auto* partials = reinterpret_cast<Wide<T>*>(shared_memory);  // [warps, lanes]
  partials[threadIdx.x] = sum;
  __syncthreads();
  if (warp() != 0 || j >= graph.nodes) return;
  for (int source = 1; source < kBlockWarps; ++source) sum += partials[source * kLanes + lane()];
  column_sums[first_row + j] = sum;
}

// dA_ij = s_i^3 (column_sums_i + sum_j dL_ij A_ij s_j) / 2 - s_i dL_ij s_j
template <typename T>
__global__ void adjacency_gradient(Weighted<T> graph, Features<T> d_laplacian,
                                   const Wide<T>* column_sums, T* __restrict__ d_adjacency) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const W* scales = graph.scales + (row - row % graph.nodes);
  W sum = 0;
#pragma unroll 4
  for (int j = lane(); j < graph.nodes; j += kLanes) {
    sum += d_laplacian(row, j) * graph.adjacency(row, j) * scales[j];
  }
  const W scale = graph.scales[row];
  const W d_degree = (warp_sum(sum) + column_sums[row]) * scale * scale * scale / 2;
#pragma unroll 4
  for (int j = lane(); j < graph.nodes; j += kLanes) {
    d_adjacency[row * graph.nodes + j] = T(d_degree - scale * d_laplacian(row, j) * scales[j]);
  }
}

// y_i = x_i - s_i sum_j A_ij s_j x_j
template <typename T>
__global__ void apply(Graph graph, Features<T> x, Features<T> source, Wide<T> retention,
                      Wide<T> alpha, Features<T> y) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const auto scale = [&](int64_t of) { return degree_scale<W>(graph.degrees[of]); };
  sum_over_neighbours<W>(graph, row, x.width, scale, x, [&](int feature, W sum) {
    const W update = (retention + alpha) * x(row, feature) - alpha * scale(row) * sum;
    y.store(row, feature, source.data == nullptr ? update : source(row, feature) + update);
  });
}

}  // namespace

void normalized_laplacian(Stream stream, Tensor adjacency, Tensor scales, Tensor laplacian) {
  with_float_type(adjacency.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Weighted<T> graph(adjacency, scales);
    launch(find_scales<T>, warp_each(graph.rows), stream, graph);
    launch(weighted_laplacian<T>, warp_each(graph.rows), stream, graph, laplacian.as<T>());
  });
}

void normalized_laplacian_backward(Stream stream, Tensor adjacency, Tensor scales,
                                   Tensor d_laplacian, Tensor column_sums, Tensor d_adjacency) {
  with_float_type(adjacency.dtype, [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    const Weighted<T> graph(adjacency, scales);
    const Features<T> gradient(d_laplacian);
    const Grid strips{adjacency.sizes[0] * ceil_div(graph.nodes, kLanes), kBlockThreads,
                      kBlockThreads * sizeof(W)};
    launch(sum_columns<T>, strips, stream, graph, gradient, column_sums.as<W>());
    launch(adjacency_gradient<T>, warp_each(graph.rows), stream, graph, gradient,
           column_sums.as<W>(), d_adjacency.as<T>());
  });
}

void laplacian_update(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor source,
                      double retention, double alpha, Tensor y) {
  const Graph graph(bits, degrees);
  with_float_type(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(apply<T>, warp_each(graph.rows), stream, graph, Features<T>(x), Features<T>(source),
           Wide<T>(retention), Wide<T>(alpha), Features<T>(y));
  });
}

}  // namespace slotfuse
