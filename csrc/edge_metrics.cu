// Means over the edges. A warp sums one row's edges and a block adds up one graph's rows. Since A
// is symmetric, a node's gradient is a sum over its own row too, and nothing is scattered.
#include "features.cuh"

namespace slotfuse {
namespace {

// A block a graph: mean = sum of row_sums / terms, with terms = max(sum of degrees, 1).
// The sums are double, since they may be too large for the type that holds the mean.
template <typename T>
__global__ void average(Graph graph, const Wide<T>* row_sums, Wide<T>* terms, T* mean) {
  const int64_t first_row = int64_t(blockIdx.x) * graph.nodes;
  double totals[2] = {};
  for (int i = threadIdx.x; i < graph.nodes; i += kBlockThreads) {
    totals[0] += row_sums[first_row + i];
    totals[1] += graph.degrees[first_row + i];
  }
  block_sum(totals, reinterpret_cast<double*>(shared_memory));
  if (threadIdx.x != 0) return;
  const double count = fmax(totals[1], 1.0);
  terms[blockIdx.x] = count;
  mean[blockIdx.x] = T(Wide<T>(totals[0] / count));
}

template <typename T>
void launch_average(Stream stream, const Graph& graph, const Tensor& row_sums, const Tensor& terms,
                    const Tensor& mean) {
  using W = Wide<T>;
  const Grid graphs{mean.sizes[0], kBlockThreads, 2 * kBlockWarps * sizeof(double)};
  launch(average<T>, graphs, stream, graph, row_sums.as<W>(), terms.as<W>(), mean.as<T>());
}

// The gradient of one edge's value, which enters the mean as both ij and ji.
template <typename T>
__device__ Wide<T> edge_gradient(const T* d_mean, const Wide<T>* terms, int64_t sample) {
  return 2 * Wide<T>(d_mean[sample]) / terms[sample];
}

// The whole warp calls this together.
template <typename T>
__device__ Wide<T> distance(const Features<T>& x, int64_t row, int64_t other) {
  using W = Wide<T>;
  const Length<W> length = find_length<W>([&](W scale) {
    W squares = 0;
#pragma unroll 1
    for (int feature = lane(); feature < x.width; feature += kLanes) {
      const W difference = scale * (x(row, feature) - x(other, feature));
      squares += difference * difference;
    }
    return warp_sum(squares);
  });
  return length.value();
}

// row_sums_i = 2 sum_{j<i} A_ij |x_i - x_j|
template <typename T>
__global__ void sum_distances(Graph graph, Features<T> x, Wide<T>* row_sums) {
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  Wide<T> sum = 0;
  for_each_neighbour(graph, row, [&](int64_t neighbour) {
    if (neighbour < row) sum += distance(x, row, neighbour);
  });
  if (lane() == 0) row_sums[row] = 2 * sum;
}

// dx_i = d_edge sum_j A_ij (x_i - x_j) / |x_i - x_j|, where coincident nodes add nothing.
template <typename T>
__global__ void distance_gradient(Graph graph, Features<T> x, const Wide<T>* terms, const T* d_mean,
                                  Features<T> d_x) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const W d_edge = edge_gradient(d_mean, terms, row / graph.nodes);
  sum_over_neighbours<W>(
      graph, row, x.width,
      [&](int64_t neighbour) { return inverse_distance(distance(x, row, neighbour)); },
      [&](int64_t neighbour, int feature) { return x(row, feature) - x(neighbour, feature); },
      [&](int feature, W sum) { d_x.store(row, feature, d_edge * sum); });
}

// A norm may be too large for its type, but its inverse is not.
template <typename T>
__global__ void invert_norms(int64_t rows, Features<T> x, Wide<T>* inverses) {
  if (grid_thread() >= rows) return;
  const Length<Wide<T>> norm = x.clamped_norm(grid_thread());
  inverses[grid_thread()] = norm.scale / norm.scaled;
}

// Calls finish(f, u_i[f], m_i[f]) for u = x / norm and m_i = sum_j A_ij u_j.
template <typename T, typename Finish>
__device__ void sum_directions(const Graph& graph, const Features<T>& x, const Wide<T>* inverses,
                               int64_t row, Finish finish) {
  sum_over_neighbours<Wide<T>>(
      graph, row, x.width, [&](int64_t neighbour) { return inverses[neighbour]; }, x,
      [&](int feature, Wide<T> sum) { finish(feature, x(row, feature) * inverses[row], sum); });
}

// row_sums_i = u_i . m_i
template <typename T>
__global__ void sum_cosines(Graph graph, Features<T> x, const Wide<T>* inverses,
                            Wide<T>* row_sums) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  W sum = 0;
  sum_directions(graph, x, inverses, row, [&](int, W own, W others) { sum += own * others; });
  sum = warp_sum(sum);
  if (lane() == 0) row_sums[row] = sum;
}

// dx_i = d_edge (m_i - u_i row_sums_i) / norm_i. A clamped norm is constant, so it adds no term.
template <typename T>
__global__ void cosine_gradient(Graph graph, Features<T> x, const Wide<T>* inverses,
                                const Wide<T>* row_sums, const Wide<T>* terms, const T* d_mean,
                                Features<T> d_x) {
  using W = Wide<T>;
  const int64_t row = grid_warp();
  if (row >= graph.rows) return;
  const W factor = edge_gradient(d_mean, terms, row / graph.nodes) * inverses[row];
  const W radial = inverses[row] < 1 / W(kNormEps) ? row_sums[row] : W(0);
  sum_directions(graph, x, inverses, row, [&](int feature, W own, W others) {
    d_x.store(row, feature, factor * (others - own * radial));
  });
}

}  // namespace

void total_variation(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor row_sums,
                     Tensor terms, Tensor mean) {
  const Graph graph(bits, degrees);
  with_float_type(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(sum_distances<T>, warp_each(graph.rows), stream, graph, Features<T>(x),
           row_sums.as<Wide<T>>());
    launch_average<T>(stream, graph, row_sums, terms, mean);
  });
}

void total_variation_backward(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor terms,
                              Tensor d_mean, Tensor d_x) {
  const Graph graph(bits, degrees);
  with_float_type(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(distance_gradient<T>, warp_each(graph.rows), stream, graph, Features<T>(x),
           terms.as<Wide<T>>(), d_mean.as<T>(), Features<T>(d_x));
  });
}

void synchrony(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor inverses,
               Tensor row_sums, Tensor terms, Tensor mean) {
  const Graph graph(bits, degrees);
  with_float_type(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    const Features<T> features(x);
    launch(invert_norms<T>, thread_each(graph.rows), stream, graph.rows, features,
           inverses.as<W>());
    launch(sum_cosines<T>, warp_each(graph.rows), stream, graph, features, inverses.as<W>(),
           row_sums.as<W>());
    launch_average<T>(stream, graph, row_sums, terms, mean);
  });
}

void synchrony_backward(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor inverses,
                        Tensor row_sums, Tensor terms, Tensor d_mean, Tensor d_x) {
  const Graph graph(bits, degrees);
  with_float_type(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    launch(cosine_gradient<T>, warp_each(graph.rows), stream, graph, Features<T>(x),
           inverses.as<W>(), row_sums.as<W>(), terms.as<W>(), d_mean.as<T>(), Features<T>(d_x));
  });
}

}  // namespace slotfuse
