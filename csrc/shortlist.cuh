// A node's best neighbours so far, sorted, in the registers of one warp.
#pragma once

#include "warp.cuh"

namespace slotfuse {

template <typename W>
struct Candidate {
  W score;
  int node;

  __device__ static Candidate of(W score, int node) { return {fmax(score, kLastScore<W>), node}; }
  __device__ static Candidate nobody() { return {kNoScore<W>, -1}; }

  __device__ bool beats(const Candidate& other) const {
    return ranks_before(score, node, other.score, other.node);
  }

  __device__ Candidate in_lane(int source) const {
    return {__shfl_sync(kAllLanes, score, source), __shfl_sync(kAllLanes, node, source)};
  }
};

// Rank r is entries[r / 32] of lane r % 32. The whole warp calls each method together.
template <typename W, int kSlots>
struct Shortlist {
  using Entry = Candidate<W>;

  Entry entries[kSlots];
  Entry cutoff;  // rank k - 1, in every lane

  // Starts from the best candidate of each lane, and takes those out of candidates. That puts the
  // cutoff so near its final value that few of the others need inserting.
  template <int kCount>
  __device__ void seed(Entry (&candidates)[kCount], int k) {
    Entry best = candidates[0];
#pragma unroll
    for (int n = 1; n < kCount; ++n) {
      if (candidates[n].beats(best)) best = candidates[n];
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (candidates[n].node == best.node) candidates[n] = Entry::nobody();
    }
    entries[0] = sorted_across_lanes(best);
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) entries[slot] = Entry::nobody();
    cutoff = at(k - 1);
  }

  // Considers one candidate from each lane.
  __device__ void offer(Entry candidate, int k) {
    unsigned contenders = __ballot_sync(kAllLanes, candidate.beats(cutoff));
    if (contenders == 0) return;
    while (contenders != 0) insert(candidate.in_lane(pop_lowest(contenders)));
    cutoff = at(k - 1);
  }

 private:
  // A bitonic sort, best first.
  __device__ static Entry sorted_across_lanes(Entry held) {
#pragma unroll
    for (int run = 2; run <= kLanes; run *= 2) {
#pragma unroll
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const Entry other = held.in_lane(lane() ^ distance);
        const bool keeps_better = ((lane() & distance) == 0) == ((lane() & run) == 0);
        if (other.beats(held) == keeps_better) held = other;
      }
    }
    return held;
  }

  __device__ Entry at(int rank) const {
    Entry held = entries[0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) {
      if (rank >= slot * kLanes) held = entries[slot];
    }
    return held.in_lane(rank % kLanes);
  }

  // Moves every entry that the newcomer beats down by one rank.
  __device__ void insert(Entry newcomer) {
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      Entry passed = entries[slot];
      if (slot > 0 && lane() == kLanes - 1) passed = entries[slot - 1];
      const Entry above = passed.in_lane((lane() + kLanes - 1) % kLanes);
      const bool moves = (slot > 0 || lane() > 0) && newcomer.beats(above);
      if (newcomer.beats(entries[slot])) entries[slot] = moves ? above : newcomer;
    }
  }
};

}  // namespace slotfuse
