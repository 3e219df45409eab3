// L = I - S A S with S = D^-1/2, for a dense weighted A and for a Graph.
#include "graph.h"

namespace slotfuse {
namespace {

// Calls visit(row, first row of its graph, three scratch rows) for each row of a [B,J,J] matrix.
template <typename W, typename Visitor>
void for_each_row(Stream threads, const Tensor& matrix, Visitor visit) {
  const int nodes = matrix.sizes[1];
  in_parallel(threads, matrix.sizes[0] * nodes, 10 + nodes / 8, [&](int64_t first, int64_t last) {
    const Rows<W> scratch(nodes, 3);
    for (int64_t row = first; row < last; ++row) visit(row, row - row % nodes, scratch);
  });
}

// column_sums_j = sum_i dL_ij A_ij s_i. A task takes a strip of columns down a whole graph, so the
// order of each sum is the same on any number of threads.
template <typename W>
void sum_columns(Stream threads, const Tensor& adjacency, const W* scales,
                 const Tensor& d_laplacian, W* column_sums) {
  constexpr int kStrip = 256;
  const int nodes = adjacency.sizes[1], strips = ceil_div(nodes, kStrip);
  const int64_t cost = int64_t(nodes) * (10 + std::min(nodes, kStrip) / 8);
  in_parallel(threads, adjacency.sizes[0] * strips, cost, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t first_row = task / strips * nodes;
      const int left = task % strips * kStrip, count = std::min(kStrip, nodes - left);
      alignas(64) W weights[kStrip], gradients[kStrip], sums[kStrip] = {};
      for (int64_t row = first_row; row < first_row + nodes; ++row) {
        read(adjacency, row * nodes + left, count, weights);
        read(d_laplacian, row * nodes + left, count, gradients);
        for (int j = 0; j < count; ++j) sums[j] += gradients[j] * weights[j] * scales[row];
      }
      std::copy_n(sums, count, column_sums + first_row + left);
    }
  });
}

}  // namespace

void normalized_laplacian(Stream threads, Tensor adjacency, Tensor scales, Tensor laplacian) {
  const int nodes = adjacency.sizes[1];
  with_wide_type(adjacency.dtype, [&](auto zero) {
    using W = decltype(zero);
    W* const s = scales.as<W>();
    for_each_row<W>(threads, adjacency, [&](int64_t row, int64_t, const Rows<W>& scratch) {
      const W* weights = scratch.fetch(adjacency, row);
      s[row] = degree_scale(sum_vectors<W>(nodes, [&](int j) { return load(weights + j); }));
    });
    for_each_row<W>(threads, adjacency,
                    [&](int64_t row, int64_t first_row, const Rows<W>& scratch) {
                      W* entries = scratch.fetch(adjacency, row);
                      const W scale = s[row];
                      for (int j = 0; j < nodes; ++j)
                        entries[j] = 0 - scale * entries[j] * s[first_row + j];
                      entries[row - first_row] += 1;
                      write(laplacian, row * nodes, nodes, entries);
                    });
  });
}

// dA_ij = s_i^3 (column_sums_i + sum_j dL_ij A_ij s_j) / 2 - s_i dL_ij s_j
void normalized_laplacian_backward(Stream threads, Tensor adjacency, Tensor scales,
                                   Tensor d_laplacian, Tensor column_sums, Tensor d_adjacency) {
  const int nodes = adjacency.sizes[1];
  with_wide_type(adjacency.dtype, [&](auto zero) {
    using W = decltype(zero);
    const W* s = scales.as<W>();
    sum_columns(threads, adjacency, s, d_laplacian, column_sums.as<W>());
    for_each_row<W>(
        threads, adjacency, [&](int64_t row, int64_t first_row, const Rows<W>& scratch) {
          const W* weights = scratch.fetch(adjacency, row, 0);
          const W* others = scratch.fetch(scales, first_row / nodes, 1);
          W* entries = scratch.fetch(d_laplacian, row, 2);
          const W sum = sum_vectors<W>(nodes, [&](int j) {
            return load(entries + j) * load(weights + j) * load(others + j);
          });
          const W scale = s[row];
          const W d_degree = (sum + column_sums.as<W>()[row]) * scale * scale * scale / 2;
          for (int j = 0; j < nodes; ++j) entries[j] = d_degree - scale * entries[j] * others[j];
          write(d_adjacency, row * nodes, nodes, entries);
        });
  });
}

// (L x)_i = x_i - s_i sum_j A_ij s_j x_j
void laplacian_update(Stream threads, Tensor bits, Tensor degrees, Tensor x, Tensor source,
                      double retention, double alpha, Tensor y) {
  const Graph graph(bits, degrees);
  const int width = x.sizes[2];
  with_wide_type(x.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Buffer<W> scales = degree_scales<W>(graph);
    const Rows<W> scaled = all_rows<W>(
        threads, x, [&](int64_t row, W* entries) { multiply(entries, width, scales[row]); });
    for_each_node<W>(threads, graph, width, [&](const Visit<W>& node) {
      W* result = node.sum(scaled);
      const W* own = node.scratch.fetch(x, node.row, 1);
      const W kept = W(retention) + W(alpha), spread = W(alpha) * scales[node.row];
      for (int f = 0; f < width; ++f) result[f] = kept * own[f] - spread * result[f];
      if (source.data != nullptr) {
        const W* added = node.scratch.fetch(source, node.row, 1);
        for (int f = 0; f < width; ++f) result[f] += added[f];
      }
      write(y, node.row * width, width, result);
    });
  });
}

}  // namespace slotfuse
