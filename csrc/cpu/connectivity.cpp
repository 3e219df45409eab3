// The second eigenvalue of the normalised Laplacian L, by Lanczos on one thread a graph.
// bracket.h has the method. The vectors are double, so that a hub's long sum costs no accuracy.
#include <numeric>
#include <vector>

#include "bracket.h"
#include "graph.h"

namespace slotfuse {
namespace {

// The Trials of bracket.h. A lane tries one z.
class LaneTrials {
 public:
  static constexpr int size() { return kSize; }

  void record(int, LanczosStep step) { steps_.push_back(step); }

  void attempt(int count, float lower, float spacing) {
    for (int first = 0; first < kSize; first += kLanes<float>) {
      const Vector<float> z = lower + (lane_numbers<float>() + float(first)) * spacing;
      store(sums_ + first, sum_of_squares(steps_.data(), count, z));
    }
  }

  int reaching(float least) const {
    return std::count_if(sums_, sums_ + kSize, [&](float sum) { return sum >= least; });
  }

  float sum(int index) const { return sums_[index]; }

 private:
  static constexpr int kSize = 32;
  std::vector<LanczosStep> steps_;
  float sums_[kSize];
};

// One graph without its padding. The nodes are put in the order of their degrees, and a node's
// position in that order is its "place". So a slice of consecutive places has lists of about the
// same length, which are walked side by side without a mispredicted branch at the end of each.
class Edges {
 public:
  static constexpr int kSlice = 8;

  std::vector<int> nodes;    // by place
  std::vector<int> degrees;  // by node
  bool has_isolated_node = false;

  Edges(const Graph& graph, int64_t first_row, const bool* mask)
      : degrees(graph.nodes),
        graph_(graph),
        first_row_(first_row),
        places_(graph.nodes),
        neighbours_(graph.words) {
    for (int node = 0; node < graph.nodes; ++node) {
      degrees[node] = graph.count_bits(first_row + node);
      if (degrees[node] > 0) nodes.push_back(node);
      has_isolated_node |= degrees[node] == 0 && (mask == nullptr || mask[first_row + node]);
    }
    if (has_isolated_node) return;
    std::stable_sort(nodes.begin(), nodes.end(),
                     [&](int a, int b) { return degrees[a] > degrees[b]; });
    for (int place = 0; place < count(); ++place) places_[nodes[place]] = place;
    const int64_t volume = std::accumulate(degrees.begin(), degrees.end(), int64_t(0));
    if (volume <= int64_t(kMostListed) * count()) make_lists();
  }

  int count() const { return nodes.size(); }

  // differences_i = sum_j A_ij (x_i - x_j), by place. Both are a whole number of slices long.
  void differences(const double* x, double* differences) {
    if (lists_.empty()) return differences_by_bits(x, differences);
    const uint16_t* list = lists_.data();
    for (int first = 0; first < count(); first += kSlice) {
      const int length = degrees[nodes[first]];
      Vector<double, 16> sums[kSlice / 2] = {};
      for (int n = 0; n < length; ++n, list += kSlice) {
        for (int pair = 0; pair < kSlice / 2; ++pair) {
          sums[pair] += Vector<double, 16>{x[list[2 * pair]], x[list[2 * pair + 1]]};
        }
      }
      for (int lane = 0; lane < kSlice; ++lane) {
        differences[first + lane] = length * x[first + lane] - sums[lane / 2][lane % 2];
      }
    }
  }

  bool is_connected() {
    std::vector<bool> seen(graph_.nodes);
    std::vector<int> reached{nodes[0]};
    seen[nodes[0]] = true;
    for (size_t next = 0; next < reached.size(); ++next) {
      for (const int node : neighbours_of(reached[next])) {
        if (!seen[node]) reached.push_back(node);
        seen[node] = true;
      }
    }
    return int(reached.size()) >= count();
  }

 private:
  static constexpr int kMostListed =
      1024;  // a graph with a higher mean degree is walked by its bits

  const BitList& neighbours_of(int node) {
    neighbours_.fill(graph_.row(first_row_ + node), graph_.nodes);
    return neighbours_;
  }

  // A list that is shorter than its slice's first is filled up with the node itself.
  void make_lists() {
    for (int first = 0; first < count(); first += kSlice) {
      const int length = degrees[nodes[first]];
      lists_.resize(lists_.size() + length * kSlice);
      uint16_t* slice = &lists_.back() + 1 - length * kSlice;
      for (int place = first; place < first + kSlice; ++place, ++slice) {
        int n = 0;
        if (place < count()) {
          for (const int node : neighbours_of(nodes[place])) slice[n++ * kSlice] = places_[node];
        }
        while (n < length) slice[n++ * kSlice] = place;
      }
    }
  }

  void differences_by_bits(const double* x, double* differences) {
    for (int place = 0; place < count(); ++place) {
      double sum = 0;
      for (const int node : neighbours_of(nodes[place])) sum += x[place] - x[places_[node]];
      differences[place] = sum;
    }
  }

  const Graph& graph_;
  const int64_t first_row_;
  std::vector<uint16_t> places_;  // by node
  std::vector<uint16_t> lists_;   // for each slice, [length, kSlice] places
  BitList neighbours_;
};

// The Lanczos recurrence on one graph. Entries past its last place stay 0.
class Lanczos {
 public:
  explicit Lanczos(Edges& edges)
      : edges_(edges),
        padded_(round_up(edges.count(), Edges::kSlice)),
        roots_(padded_, 0),
        scales_(padded_, 0),
        scaled_(padded_, 0),
        differences_(padded_, 0),
        residual_(padded_, 0),
        vector_(padded_, 0) {
    for (int place = 0; place < edges.count(); ++place) {
      const int degree = edges.degrees[edges.nodes[place]];
      roots_[place] = sqrt(double(degree));
      scales_[place] = 1 / roots_[place];
      residual_[place] = start_value(edges.nodes[place]);
      volume_ += degree;
    }
    orthogonalise(0);
  }

  LanczosStep step() {
    const double alpha = multiply();
    orthogonalise(alpha);
    return {float(alpha), float(beta_), float(1 / beta_)};
  }

  bool is_connected() { return edges_.is_connected(); }

 private:
  using Doubles = Vector<double>;

  // Takes the next vector v, sets residual = (L + 2 u u^T) v - beta v_previous, and returns alpha.
  double multiply() {
    edges_.differences(scaled_, differences_);
    const double beta = beta_, inverse_beta = 1 / beta, shift = shift_;
    return sum_vectors<double>(padded_, [&](int i) {
      const Doubles v = load(&residual_[i]) * inverse_beta;
      const Doubles product = load(&differences_[i]) * load(&scales_[i]) + shift * load(&roots_[i]);
      const Doubles residual = product * inverse_beta - beta * load(&vector_[i]);
      store(&residual_[i], residual);
      store(&vector_[i], v);
      return residual * v;
    });
  }

  // Takes alpha v out of the residual, and measures what is left.
  void orthogonalise(double alpha) {
    Doubles along_u{};
    const double squares = sum_vectors<double>(padded_, [&](int i) {
      const Doubles residual = load(&residual_[i]) - alpha * load(&vector_[i]);
      store(&residual_[i], residual);
      store(&scaled_[i], residual * load(&scales_[i]));
      along_u += residual * load(&roots_[i]);
      return residual * residual;
    });
    beta_ = std::max<double>(sqrt(squares), kBreakdown / 2);
    shift_ = 2 * sum_lanes<double>(along_u) / volume_;
  }

  Edges& edges_;
  const int padded_;
  Buffer<double> roots_;        // sqrt(degree)
  Buffer<double> scales_;       // the diagonal of D^-1/2
  Buffer<double> scaled_;       // D^-1/2 residual
  Buffer<double> differences_;  // (D - A) scaled
  Buffer<double> residual_;     // beta times the next Lanczos vector
  Buffer<double> vector_;       // the latest Lanczos vector
  double volume_ = 0;           // the sum of the degrees
  double beta_;
  double shift_;  // 2 u u^T residual is sqrt(degree) times this
};

float connectivity_of(const Graph& graph, int64_t sample, const bool* mask) {
  Edges edges(graph, sample * graph.nodes, mask);
  if (edges.has_isolated_node || edges.count() == 0) return 0;
  Lanczos lanczos(edges);
  LaneTrials trials;
  return second_eigenvalue(lanczos, trials, edges.count());
}

}  // namespace

// The lists depend on the edges, so each thread allocates its own.
int64_t connectivity_workspace(int) { return 0; }

void algebraic_connectivity(Stream threads, Tensor bits, Tensor degrees, Tensor mask, Tensor,
                            Tensor lambda2) {
  const Graph graph(bits, degrees);
  in_parallel(threads, graph.batch, 300 * graph.nodes, [&](int64_t first, int64_t last) {
    for (int64_t sample = first; sample < last; ++sample) {
      lambda2.as<float>()[sample] = connectivity_of(graph, sample, mask.as<bool>());
    }
  });
}

}  // namespace slotfuse
