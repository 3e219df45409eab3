// Means over the edges. Each node sums its own edges, and then a graph's nodes are added up in
// order. Since A is symmetric, a node's gradient is a sum over its own edges too.
#include "graph.h"

namespace slotfuse {
namespace {

// mean = sum of row_sums / terms, with terms = max(sum of degrees, 1).
// The sums are double, since they may be too large for the type that holds the mean.
template <typename W>
void average(const Graph& graph, const W* row_sums, W* terms, const Tensor& mean) {
  for (int64_t sample = 0; sample < graph.batch; ++sample) {
    double total = 0;
    int64_t count = 0;
    for (int64_t row = sample * graph.nodes; row < (sample + 1) * graph.nodes; ++row) {
      total += row_sums[row];
      count += graph.degrees[row];
    }
    count = std::max<int64_t>(count, 1);
    terms[sample] = count;
    const W value = total / count;
    write(mean, sample, 1, &value);
  }
}

// The gradient of one edge's value, which enters the mean as both ij and ji.
template <typename W>
W edge_gradient(const Tensor& d_mean, const Tensor& terms, int64_t sample) {
  W gradient;
  read(d_mean, sample, 1, &gradient);
  return 2 * gradient / terms.as<W>()[sample];
}

template <typename W>
inline W distance(const W* own, const W* other, int padded) {
  return length_of<W>(padded, [&](int f) { return load(own + f) - load(other + f); }).value();
}

}  // namespace

// row_sums_i = 2 sum_{j<i} A_ij |x_i - x_j|
void total_variation(Stream threads, Tensor bits, Tensor degrees, Tensor x, Tensor row_sums,
                     Tensor terms, Tensor mean) {
  const Graph graph(bits, degrees);
  with_wide_type(x.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Rows<W> points = all_rows<W>(threads, x, [](int64_t, W*) {});
    for_each_node<W>(threads, graph, points.width, [&](const Visit<W>& node) {
      W sum = 0;
      for (const int j : node.neighbours) {
        if (node.first_row + j >= node.row) break;
        sum += distance(points[node.row], points[node.first_row + j], points.padded);
      }
      row_sums.as<W>()[node.row] = 2 * sum;
    });
    average(graph, row_sums.as<W>(), terms.as<W>(), mean);
  });
}

// dx_i = d_edge sum_j A_ij (x_i - x_j) / |x_i - x_j|
void total_variation_backward(Stream threads, Tensor bits, Tensor degrees, Tensor x, Tensor terms,
                              Tensor d_mean, Tensor d_x) {
  const Graph graph(bits, degrees);
  with_wide_type(x.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Rows<W> points = all_rows<W>(threads, x, [](int64_t, W*) {});
    const int width = points.width, padded = points.padded;
    for_each_node<W>(threads, graph, width, [&](const Visit<W>& node) {
      const W* own = points[node.row];
      W* sum = node.scratch[0];
      std::fill_n(sum, padded, W(0));
      for (const int j : node.neighbours) {
        const W* other = points[node.first_row + j];
        const W weight = inverse_distance(distance(own, other, padded));
        for (int f = 0; f < padded; f += kLanes<W>) {
          store(sum + f, load(sum + f) + weight * (load(own + f) - load(other + f)));
        }
      }
      multiply(sum, width, edge_gradient<W>(d_mean, terms, node.row / graph.nodes));
      write(d_x, node.row * width, width, sum);
    });
  });
}

// row_sums_i = u_i . m_i, for u = x / norm and m_i = sum_j A_ij u_j
void synchrony(Stream threads, Tensor bits, Tensor degrees, Tensor x, Tensor inverses,
               Tensor row_sums, Tensor terms, Tensor mean) {
  const Graph graph(bits, degrees);
  const int width = x.sizes[2];
  with_wide_type(x.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Rows<W> units = all_rows<W>(threads, x, [&](int64_t row, W* entries) {
      // A norm may be too large for its type, but its inverse is not.
      const Length<W> norm = clamped_norm(entries, width);
      multiply(entries, width, inverses.as<W>()[row] = norm.scale / norm.scaled);
    });
    for_each_node<W>(threads, graph, width, [&](const Visit<W>& node) {
      const W *own = units[node.row], *others = node.sum(units);
      row_sums.as<W>()[node.row] =
          sum_vectors<W>(width, [&](int f) { return load(own + f) * load(others + f); });
    });
    average(graph, row_sums.as<W>(), terms.as<W>(), mean);
  });
}

// dx_i = d_edge (m_i - u_i row_sums_i) / norm_i. A clamped norm is constant, so it adds no term.
void synchrony_backward(Stream threads, Tensor bits, Tensor degrees, Tensor x, Tensor inverses,
                        Tensor row_sums, Tensor terms, Tensor d_mean, Tensor d_x) {
  const Graph graph(bits, degrees);
  const int width = x.sizes[2];
  with_wide_type(x.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Rows<W> units = all_rows<W>(threads, x, [&](int64_t row, W* entries) {
      multiply(entries, width, inverses.as<W>()[row]);
    });
    for_each_node<W>(threads, graph, width, [&](const Visit<W>& node) {
      const W inverse = inverses.as<W>()[node.row];
      const W factor = edge_gradient<W>(d_mean, terms, node.row / graph.nodes) * inverse;
      const W radial = inverse < 1 / W(kNormEps) ? row_sums.as<W>()[node.row] : W(0);
      const W* own = units[node.row];
      W* result = node.sum(units);
      for (int f = 0; f < width; ++f) result[f] = factor * (result[f] - own[f] * radial);
      write(d_x, node.row * width, width, result);
    });
  });
}

}  // namespace slotfuse
