// The k best of one node's scores.
//
// Deal the scores into about 2k groups. The k-th largest of the groups' maxima is a threshold that
// at least k scores reach, and usually only about 1.4 k. Those few are ranked by counting, for
// each, how many come before it. Unlike a heap or a sort, none of this branches on a score.
#pragma once

#include "graph.h"

namespace slotfuse {

template <typename W>
class Selector {
 public:
  // columns is a multiple of 32.
  explicit Selector(int columns)
      : columns_(columns), flags_(columns / kWordBits), candidates_(columns / kWordBits) {}

  // The columns of the k best scores, best first. At least k scores must be above kNoScore.
  const int* best(const W* scores, int k) {
    const Vector<W> least = splat(threshold(scores, k));
    for (int word = 0; word < columns_ / kWordBits; ++word) {
      uint32_t flags = 0;
      for (int bit = 0; bit < kWordBits; bit += kLanes<W>) {
        flags |= lanes_reaching<W>(load(scores + word * kWordBits + bit), least) << bit;
      }
      flags_[word] = flags;
    }
    candidates_.fill(flags_, columns_);
    return candidates_.size() <= kMostCounted ? rank_by_counting(scores) : sort_best(scores, k);
  }

 private:
  static constexpr int kMostCounted = 256;  // counting takes time in proportion to the square
  using Counts = decltype(Vector<W>{} < Vector<W>{});  // a comparison gives -1 where it holds

  W threshold(const W* scores, int k) {
    const int groups = round_up(2 * k, kWordBits);
    if (groups > std::min(columns_, kMostCounted)) return kLastScore<W>;
    for (int first = 0; first < groups; first += kWordBits) {
      Vector<W> maxima[kWordBits / kLanes<W>];
      for (Vector<W>& maximum : maxima) maximum = splat(kLastScore<W>);
      for (int column = first; column < columns_; column += groups) {
        for (int n = 0; n < kWordBits / kLanes<W>; ++n) {
          maxima[n] = larger(maxima[n], load(scores + column + n * kLanes<W>));
        }
      }
      std::memcpy(held_ + first, maxima, sizeof maxima);
    }
    Vector<W> least = splat(-kNoScore<W>);
    for (int first = 0; first < groups; first += kLanes<W>) {
      const Vector<W> maxima = load(held_ + first);
      Counts above{};
#pragma GCC unroll 8
      for (int other = 0; other < groups; ++other) above -= held_[other] > maxima;
      least = above < k ? smaller(maxima, least) : least;
    }
    return fold_lanes<W>(least, [](auto a, auto b) { return smaller(a, b); });
  }

  const int* rank_by_counting(const W* scores) {
    const int count = candidates_.size();
    const int* columns = candidates_.begin();
    for (int n = 0; n < count; ++n) held_[n] = scores[columns[n]];
    for (int first = 0; first < count; first += kLanes<W>) {
      // The candidates are in the order of their nodes, so their places can settle ties.
      const Vector<W> own = load(held_ + first), places = lane_numbers<W>() + W(first);
      Vector<W> place{};
      Counts ranks{};
      for (int other = 0; other < count; ++other, place += 1) {
        ranks -= ranks_before(splat(held_[other]), place, own, places);
      }
      std::memcpy(ranks_ + first, &ranks, sizeof ranks);
    }
    for (int n = 0; n < count; ++n) ranked_[ranks_[n]] = columns[n];
    return ranked_;
  }

  // For a large k, or many equal scores.
  const int* sort_best(const W* scores, int k) {
    int* columns = candidates_.begin();
    std::partial_sort(columns, columns + k, candidates_.end(),
                      [&](int a, int b) { return ranks_before(scores[a], a, scores[b], b); });
    return columns;
  }

  const int columns_;
  Buffer<uint32_t> flags_;
  BitList candidates_;
  alignas(64) W held_[kMostCounted] = {};
  alignas(64) std::conditional_t<sizeof(W) == 4, int32_t, int64_t> ranks_[kMostCounted];
  int ranked_[kMostCounted];
};

}  // namespace slotfuse
