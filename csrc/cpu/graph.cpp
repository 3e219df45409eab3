// Between the bit matrix, lists of neighbours and dense matrices.
#include "graph.h"

namespace slotfuse {
namespace {

// For each byte, where its set bits are and how many.
struct ByteTable {
  alignas(32) int positions[256][8] = {};
  uint8_t counts[256] = {};

  constexpr ByteTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) positions[byte][counts[byte]++] = bit;
      }
    }
  }
};
constexpr ByteTable kBytes;

uint32_t pack_word(const uint8_t* flags, int count) {
  uint32_t word = 0;
  for (int bit = 0; bit < count; ++bit) word |= uint32_t(flags[bit] != 0) << bit;
  return word;
}

// Swaps the off-diagonal halves of a square of bits, then those of its quarters, and so on.
void transpose(uint32_t (&square)[kWordBits]) {
  uint32_t low = 0x0000ffff;
  for (int half = kWordBits / 2; half > 0; half /= 2, low ^= low << half) {
    for (int i = 0; i < kWordBits; i = (i + half + 1) & ~half) {
      const uint32_t change = (square[i] >> half ^ square[i + half]) & low;
      square[i] ^= change << half;
      square[i + half] ^= change;
    }
  }
}

// Fills one band of 32 rows of a graph, square by square.
void pack_band(const uint8_t* adjacency, const Graph& graph, int64_t first_row, int band) {
  const auto extent = [&](int word) { return std::min(kWordBits, graph.nodes - word * kWordBits); };
  const auto pack_square = [&](int down, int across, uint32_t(&square)[kWordBits]) {
    for (int i = 0; i < extent(down); ++i) {
      const int64_t row = first_row + down * kWordBits + i;
      square[i] = pack_word(adjacency + row * graph.nodes + across * kWordBits, extent(across));
    }
  };
  const int64_t top = first_row + band * kWordBits;
  for (int word = 0; word < graph.words; ++word) {
    uint32_t direct[kWordBits] = {}, mirrored[kWordBits] = {};
    pack_square(band, word, direct);
    pack_square(word, band, mirrored);
    transpose(mirrored);
    for (int i = 0; i < extent(band); ++i) {
      graph.row(top + i)[word] = (direct[i] | mirrored[i]) & ~(uint32_t(word == band) << i);
    }
  }
  for (int i = 0; i < extent(band); ++i) graph.degrees[top + i] = graph.count_bits(top + i);
}

// Writes dense rows that hold `diagonal`, and entry(row, neighbour's row) for each edge.
template <typename W, typename Entry>
void expand(Stream threads, const Graph& graph, const Tensor& dense, W diagonal, Entry entry) {
  const bool is_wide = dense.dtype == Dtype::Float32 || dense.dtype == Dtype::Float64;
  for_each_node<W>(threads, graph, graph.nodes, [&](const Visit<W>& node) {
    W* entries = is_wide ? dense.as<W>() + node.row * graph.nodes : node.scratch[0];
    std::fill_n(entries, graph.nodes, W(0));
    for (const int j : node.neighbours) entries[j] = entry(node.row, node.first_row + j);
    entries[node.row - node.first_row] += diagonal;
    if (!is_wide) write(dense, node.row * graph.nodes, graph.nodes, entries);
  });
}

}  // namespace

// A branch on each bit would be mispredicted about once a bit, so there is none.
void BitList::fill(const uint32_t* words, int limit) {
  int* const busy_words = busy_words_;
  int busy = 0;
  for (int index = 0, count = words_; index < count; ++index) {
    busy_words[busy] = index;
    busy += words[index] != 0;
  }
  constexpr int kBytesAtOnce = std::min(kVectorBytes, 32);
  int* next = positions_;
  for (int n = 0; n < busy; ++n) {
    uint32_t word = words[busy_words[n]];
    Vector<int, kBytesAtOnce> start = Vector<int, kBytesAtOnce>{} + busy_words[n] * kWordBits;
    for (int byte = 0; byte < 4; ++byte, word >>= 8, start += 8) {
      for (int part = 0; part < 8; part += kBytesAtOnce / 4) {
        Vector<int, kBytesAtOnce> found;
        std::memcpy(&found, kBytes.positions[word & 0xff] + part, sizeof found);
        found += start;
        std::memcpy(next + part, &found, sizeof found);
      }
      next += kBytes.counts[word & 0xff];
    }
  }
  while (next > begin() && next[-1] >= limit) --next;
  size_ = next - begin();
}

void graph_from_dense(Stream threads, Tensor adjacency, Tensor bits, Tensor degrees) {
  const Graph graph(bits, degrees);
  in_parallel(threads, graph.batch * graph.words, 8 * graph.nodes,
              [&](int64_t first, int64_t last) {
                for (int64_t band = first; band < last; ++band) {
                  pack_band(adjacency.as<uint8_t>(), graph, band / graph.words * graph.nodes,
                            band % graph.words);
                }
              });
}

void graph_adjacency(Stream threads, Tensor bits, Tensor degrees, Tensor adjacency) {
  with_wide_type(adjacency.dtype, [&](auto zero) {
    expand(threads, Graph(bits, degrees), adjacency, zero, [](int64_t, int64_t) { return 1; });
  });
}

void graph_laplacian(Stream threads, Tensor bits, Tensor degrees, Tensor laplacian) {
  const Graph graph(bits, degrees);
  with_wide_type(laplacian.dtype, [&](auto zero) {
    using W = decltype(zero);
    const Buffer<W> scales = degree_scales<W>(graph);
    expand(threads, graph, laplacian, W(1),
           [&](int64_t row, int64_t other) { return -scales[row] * scales[other]; });
  });
}

}  // namespace slotfuse
