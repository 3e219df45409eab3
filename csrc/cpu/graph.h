// The bit matrix of a batch of graphs, and walks over its edges. A "row" counts nodes through the
// whole batch: node i of graph b is row b * J + i.
#pragma once

#include "rows.h"

namespace slotfuse {

constexpr int kWordBits = 32;

// An entry of D^-1/2.
template <typename W>
W degree_scale(W degree) {
  return 1 / sqrt(degree + W(kDegreeEps));
}

// The positions of the set bits of a row of words, in ascending order.
class BitList {
 public:
  explicit BitList(int words)
      : words_(words), busy_words_(words + 1), positions_((int64_t(words) + 1) * kWordBits) {}

  // Lists the bits below `limit`, so that no file's contents lead outside a tensor.
  void fill(const uint32_t* words, int limit);

  int size() const { return size_; }
  int* begin() const { return positions_; }
  int* end() const { return positions_ + size_; }

 private:
  const int words_;
  Buffer<int> busy_words_;
  Buffer<int> positions_;
  int size_ = 0;
};

struct Graph {
  uint32_t* bits;  // [rows, words]
  int* degrees;    // [rows]
  int64_t batch;
  int nodes;
  int words;

  Graph(const Tensor& bit_matrix, const Tensor& bit_counts)
      : bits(bit_matrix.as<uint32_t>()),
        degrees(bit_counts.as<int>()),
        batch(bit_matrix.sizes[0]),
        nodes(bit_matrix.sizes[1]),
        words(bit_matrix.sizes[2]) {}

  int64_t rows() const { return batch * nodes; }
  uint32_t* row(int64_t index) const { return bits + index * words; }

  // Bits past the last node are not counted.
  int count_bits(int64_t index) const {
    const uint32_t* held = row(index);
    int count = __builtin_popcount(held[words - 1] << (words * kWordBits - nodes));
    for (int word = 0; word < words - 1; ++word) count += __builtin_popcount(held[word]);
    return count;
  }
};

// One node, as a walk over the graph presents it.
template <typename W>
struct Visit {
  int64_t row;
  int64_t first_row;  // of its graph
  const BitList& neighbours;
  const Rows<W>& scratch;  // two rows

  // The sum of the neighbours' rows, in the first row of scratch.
  W* sum(const Rows<W>& rows) const {
    for (int index = 0; index < rows.padded; index += kLanes<W>) {
      const W* column = rows[first_row] + index;
      Vector<W> total{};
      for (const int64_t j : neighbours) total += load(column + j * rows.padded);
      store(scratch[0] + index, total);
    }
    return scratch[0];
  }
};

// Calls visit(Visit) for every node, with scratch rows of `width` entries.
template <typename W, typename Visitor>
void for_each_node(Stream threads, const Graph& graph, int width, Visitor visit) {
  in_parallel(threads, graph.rows(), 30 + graph.words + width / 4,
              [&](int64_t first, int64_t last) {
                BitList neighbours(graph.words);
                const Rows<W> scratch(width, 2);
                for (int64_t row = first; row < last; ++row) {
                  neighbours.fill(graph.row(row), graph.nodes);
                  visit(Visit<W>{row, row - row % graph.nodes, neighbours, scratch});
                }
              });
}

// The diagonal of D^-1/2 for all rows.
template <typename W>
Buffer<W> degree_scales(const Graph& graph) {
  Buffer<W> scales(graph.rows());
  std::transform(graph.degrees, graph.degrees + graph.rows(), &scales[0],
                 [](int degree) { return degree_scale<W>(degree); });
  return scales;
}

}  // namespace slotfuse
