// Nearest neighbours. A task scores a few nodes against all others, as a matrix product would, and
// then picks the best of each. So the scores that exist at one time fit in a cache.
#include "select.h"

namespace slotfuse {
namespace {

constexpr int kPanel = 64;    // nodes whose features are stored together
constexpr int kTileRows = 4;  // a tile of scores stays in registers
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;

// The real nodes of each graph, moved to the front so that padding costs no time. They are stored
// as unit vectors or scaled points, in panels [width, kPanel]. A node's place there is its
// "column".
template <typename W>
class Points {
 public:
  const int64_t batch;
  const int nodes;
  const int width;

  Points(Stream threads, const Tensor& features, const Tensor& mask, Metric metric,
         const Tensor& unit)
      : batch(features.sizes[0]),
        nodes(features.sizes[1]),
        width(features.sizes[2]),
        data_(unit.as<W>()),
        counts_(batch),
        real_nodes_(batch * nodes) {
    in_parallel(threads, batch, int64_t(nodes) * (10 + width), [&](int64_t first, int64_t last) {
      for (int64_t sample = first; sample < last; ++sample) {
        list_real_nodes(sample, mask.as<bool>());
        fill(sample, features, metric);
      }
    });
  }

  int count(int64_t sample) const { return counts_[sample]; }
  const int* real_nodes(int64_t sample) const { return real_nodes_ + sample * nodes; }

  // The column's first feature. The others follow kPanel apart.
  W* at(int64_t sample, int column) const {
    const int64_t panel_start = sample * knn_columns(nodes) + column / kPanel * kPanel;
    return data_ + panel_start * width + column % kPanel;
  }

 private:
  void list_real_nodes(int64_t sample, const bool* mask) {
    int count = 0;
    for (int node = 0; node < nodes; ++node) {
      if (mask == nullptr || mask[sample * nodes + node])
        real_nodes_[sample * nodes + count++] = node;
    }
    counts_[sample] = count;
  }

  void fill(int64_t sample, const Tensor& features, Metric metric) {
    const Rows<W> scratch(width);
    const int64_t entries = knn_columns(count(sample)) * width;
    W* panels = at(sample, 0);
    std::fill_n(panels, entries, W(0));
    W peak = 0;
    for (int column = 0; column < count(sample); ++column) {
      W* row = scratch.fetch(features, sample * nodes + real_nodes(sample)[column]);
      if (metric == Metric::Cosine) {
        const Length<W> norm = clamped_norm(row, scratch.padded);
        for (int index = 0; index < scratch.padded; index += kLanes<W>) {
          store(row + index, norm.scale * load(row + index) / norm.scaled);
        }
      } else {
        for (int feature = 0; feature < width; ++feature) peak = finite_peak(peak, row[feature]);
      }
      W* to = at(sample, column);
      for (int64_t feature = 0; feature < width; ++feature) to[feature * kPanel] = row[feature];
    }
    if (metric == Metric::Euclidean) {
      const W scale = point_scale(peak);
      for (int64_t index = 0; index < entries; ++index) panels[index] *= scale;
    }
  }

  W* const data_;
  Buffer<int> counts_;
  Buffer<int> real_nodes_;
};

// The scores of the columns from `own` on for those from `others` on, in rows `stride` apart.
template <Metric kMetric, typename W>
void score_tile(const W* own, const W* others, int width, W* scores, int64_t stride) {
  Vector<W> sums[kTileRows][kTileVectors] = {};
  for (int feature = 0; feature < width; ++feature, own += kPanel, others += kPanel) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
      for (int n = 0; n < kTileVectors; ++n) {
        sums[r][n] = add_to_score<kMetric>(sums[r][n], own[r], load(others + n * kLanes<W>));
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
    for (int n = 0; n < kTileVectors; ++n) {
      store(scores + r * stride + n * kLanes<W>, larger(sums[r][n], splat(kLastScore<W>)));
    }
  }
}

// Fills `height` rows of scores, for the columns from `top` on. height divides kPanel.
template <Metric kMetric, typename W>
void score_rows(const Points<W>& points, int64_t sample, int top, int height, W* scores) {
  const int count = points.count(sample);
  const int64_t columns = knn_columns(count);
  const W* own = points.at(sample, top);
  height = std::min(height, count - top);
  for (int column = 0; column < count; column += kTileVectors * kLanes<W>) {
    const W* others = points.at(sample, column);
    for (int r = 0; r < height; r += kTileRows) {
      score_tile<kMetric>(own + r, others, points.width, scores + r * columns + column, columns);
    }
  }
  for (int r = 0; r < height; ++r) {
    std::fill(scores + r * columns + count, scores + (r + 1) * columns, kNoScore<W>);
    scores[r * columns + top + r] = kNoScore<W>;
  }
}

// Fills chosen [B,J,k].
template <typename W, typename Index>
void search(Stream threads, const Points<W>& points, Metric metric, int k, Index* chosen) {
  // More rows at a time read the panels less often, and fewer keep the scores nearer the core.
  const int height = points.width <= 8 ? 4 : points.width <= 32 ? 8 : 32;
  const int64_t tasks = ceil_div(points.nodes, height);  // for each graph
  const int64_t cost = height * (100 + int64_t(points.nodes) * (4 + points.width) / 64);
  const auto score =
      metric == Metric::Cosine ? score_rows<Metric::Cosine, W> : score_rows<Metric::Euclidean, W>;
  in_parallel(threads, points.batch * tasks, cost, [&](int64_t first, int64_t last) {
    const Buffer<W> scores(height * knn_columns(points.nodes));
    for (int64_t task = first; task < last;) {
      const int64_t sample = task / tasks;
      const int count = points.count(sample), found = std::min(k, count - 1);
      const int64_t columns = knn_columns(count);
      const int* real_nodes = points.real_nodes(sample);
      Selector<W> selector(columns);
      for (; task < std::min(last, (sample + 1) * tasks); ++task) {
        const int top = task % tasks * height;
        if (top >= count || found == 0) continue;
        score(points, sample, top, height, scores);
        for (int r = 0; r < std::min(height, count - top); ++r) {
          const int* best = selector.best(scores + r * columns, found);
          Index* to = chosen + (sample * points.nodes + real_nodes[top + r]) * k;
          for (int rank = 0; rank < found; ++rank) to[rank] = real_nodes[best[rank]];
        }
      }
    }
  });
}

template <typename Index>
void find_nearest(Stream threads, const Tensor& features, const Tensor& mask, Metric metric,
                  const Tensor& unit, int k, Index* chosen) {
  const int64_t nodes = features.sizes[1];
  if (mask.data != nullptr) {  // only then can a rank stay without a neighbour
    in_parallel(threads, features.sizes[0] * nodes, k, [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) std::fill_n(chosen + row * k, k, row % nodes);
    });
  }
  with_wide_type(features.dtype, [&](auto zero) {
    const Points<decltype(zero)> points(threads, features, mask, metric, unit);
    search(threads, points, metric, k, chosen);
  });
}

// Joins each node of one graph to those that it chose.
void join(const Graph graph, int64_t first_row, const uint16_t* chosen, int k) {
  std::fill(graph.row(first_row), graph.row(first_row + graph.nodes), 0);
  for (unsigned i = 0; i < unsigned(graph.nodes); ++i) {
    for (int rank = 0; rank < k; ++rank) {
      const unsigned j = chosen[(first_row + i) * k + rank];
      graph.row(first_row + i)[j / kWordBits] |= uint32_t(j != i) << j % kWordBits;
      graph.row(first_row + j)[i / kWordBits] |= uint32_t(j != i) << i % kWordBits;
    }
  }
  for (int64_t row = first_row; row < first_row + graph.nodes; ++row) {
    graph.degrees[row] = graph.count_bits(row);
  }
}

}  // namespace

int64_t knn_columns(int64_t nodes) { return round_up<int64_t>(nodes, kPanel); }

void knn(Stream threads, Tensor features, Tensor mask, Metric metric, Tensor unit, Tensor indices) {
  find_nearest(threads, features, mask, metric, unit, indices.sizes[2], indices.as<int64_t>());
}

void knn_graph(Stream threads, Tensor features, Tensor mask, Metric metric, int k, Tensor unit,
               Tensor bits, Tensor degrees) {
  const Graph graph(bits, degrees);
  const Buffer<uint16_t> chosen(graph.rows() * k);
  find_nearest<uint16_t>(threads, features, mask, metric, unit, k, chosen);
  const int64_t cost = int64_t(graph.nodes) * (2 * k + graph.words);
  in_parallel(threads, graph.batch, cost, [&](int64_t first, int64_t last) {
    for (int64_t sample = first; sample < last; ++sample) {
      join(graph, sample * graph.nodes, chosen, k);
    }
  });
}

}  // namespace slotfuse
