// The second eigenvalue of the normalised Laplacian L, by Lanczos in one block a graph.
// bracket.h has the method. Padding has no edges, so its entries start at 0 and stay there.
#include <algorithm>

#include "bracket.h"
#include "graph.cuh"
#include "launch.cuh"

namespace slotfuse {
namespace {

constexpr int kMaxThreads = 1024;

// Four neighbours, in one load. A row's last group is filled up with the node itself.
constexpr int kGroupSize = 4;
struct __align__(8) Group {
  uint16_t nodes[kGroupSize];
};

// Room for lists of 64 neighbours on average. A denser graph is walked by its bits.
__host__ __device__ int max_groups(int nodes) { return nodes * (64 / kGroupSize); }

// What a block keeps in shared memory whatever the size of the graph.
struct __align__(16) Tallies {
  float alpha_partials[kMaxThreads / kLanes];
  float beta_partials[2 * kMaxThreads / kLanes];
  float chosen_sum;
  int groups;
};

// The rest: in shared memory if it fits, otherwise in the workspace.
struct Scratch {
  Group* groups;       // [max_groups]
  LanczosStep* steps;  // [max_steps]
  int* list_starts;    // [J], in groups
  int* degrees;        // [J]
  float* scaled;       // [J], D^-1/2 residual: all that a thread reads of other threads' nodes
  float* residual;     // [J], beta times the next Lanczos vector
  float* vector;       // [J], the latest Lanczos vector

  __device__ Scratch(unsigned char* memory, int nodes)
      : groups(reinterpret_cast<Group*>(memory)),
        steps(reinterpret_cast<LanczosStep*>(groups + max_groups(nodes))),
        list_starts(reinterpret_cast<int*>(steps + max_steps(nodes))),
        degrees(list_starts + nodes),
        scaled(reinterpret_cast<float*>(degrees + nodes)),
        residual(scaled + nodes),
        vector(residual + nodes) {}

  static size_t bytes(int nodes) {
    const size_t exact = max_groups(nodes) * sizeof(Group) +
                         max_steps(nodes) * sizeof(LanczosStep) +
                         nodes * (2 * sizeof(int) + 3 * sizeof(float));
    return ceil_div(exact, sizeof(Group)) * sizeof(Group);
  }
};

// Kahan's sum. A hub adds up thousands of terms, and a plain sum would cost it the tolerance.
struct Compensated {
  float total = 0;
  float lost = 0;

  __device__ void operator+=(float term) {
    const float corrected = term - lost;
    const float next = total + corrected;
    lost = (next - total) - corrected;
    total = next;
  }
};

// The Trials of bracket.h. The whole block calls each method together, and a thread tries one z.
struct BlockTrials {
  LanczosStep* steps;
  float& chosen_sum;  // in shared memory
  float own_sum;

  __device__ int size() const { return blockDim.x; }

  __device__ void record(int index, LanczosStep step) {
    if (threadIdx.x == 0) steps[index] = step;
  }

  __device__ void attempt(int count, float lower, float spacing) {
    __syncthreads();  // for the last step recorded
    own_sum = sum_of_squares(steps, count, lower + int(threadIdx.x) * spacing);
  }

  __device__ int reaching(float least) const { return __syncthreads_count(own_sum >= least); }

  __device__ float sum(int index) {
    if (int(threadIdx.x) == index) chosen_sum = own_sum;
    __syncthreads();
    return chosen_sum;
  }
};

// The Lanczos recurrence on one graph. A thread owns every blockDim.x-th node.
class Lanczos {
 public:
  __device__ Lanczos(const Graph& graph, const Scratch& scratch, Tallies& tallies)
      : graph_(graph),
        scratch_(scratch),
        tallies_(tallies),
        first_row_(int64_t(blockIdx.x) * graph.nodes) {
    count_degrees();
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      if (listed_) list_neighbours(i);
      scratch_.residual[i] = scratch_.degrees[i] > 0 ? start_value(i) : 0;
      scratch_.vector[i] = 0;
    }
    orthogonalise(0);
  }

  __device__ LanczosStep step() {
    const float alpha = multiply();
    orthogonalise(alpha);
    return {alpha, beta_, inverse_beta_};
  }

  // Whether there is no edge at all, or a real node has none.
  __device__ bool has_isolated_node(const bool* mask) const {
    bool found = volume_ < 2;
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      found |= scratch_.degrees[i] == 0 && (mask == nullptr || mask[first_row_ + i]);
    }
    return __syncthreads_count(found) > 0;
  }

  // Floods the graph from one node, with scaled = 1 where it has reached. That ends the recurrence.
  __device__ bool is_connected() {
    int source = 0;
    while (scratch_.degrees[source] == 0) ++source;
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      scratch_.vector[i] = i == source || scratch_.degrees[i] == 0;
    }
    bool spread, unreached;
    do {
      for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
        scratch_.scaled[i] = scratch_.vector[i];
      }
      __syncthreads();
      spread = unreached = false;
      for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
        if (scratch_.vector[i] != 0) continue;
        const bool reached = differences(i, scratch_.degrees[i]) < 0;
        scratch_.vector[i] = reached;
        spread |= reached;
        unreached |= !reached;
      }
    } while (__syncthreads_count(spread) > 0);
    return __syncthreads_count(unreached) == 0;
  }

 private:
  // Also gives each row its place in the lists. Which place it gets changes no sum.
  __device__ void count_degrees() {
    if (threadIdx.x == 0) tallies_.groups = 0;
    __syncthreads();
    float volume[1] = {};
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      int degree = 0;
      for (int index = 0; index < graph_.words; ++index) {
        degree += __popc(graph_.word(first_row_ + i, index));
      }
      scratch_.degrees[i] = degree;
      scratch_.list_starts[i] = atomicAdd(&tallies_.groups, ceil_div(degree, kGroupSize));
      volume[0] += degree;
    }
    block_sum(volume, tallies_.alpha_partials);
    volume_ = fmax(volume[0], 1.0f);
    listed_ = tallies_.groups <= max_groups(graph_.nodes);
  }

  __device__ void list_neighbours(int i) {
    auto* list = reinterpret_cast<uint16_t*>(scratch_.groups + scratch_.list_starts[i]);
    int count = 0;
    for (int index = 0; index < graph_.words; ++index) {
      for (unsigned word = graph_.word(first_row_ + i, index); word != 0;) {
        list[count++] = index * kLanes + pop_lowest(word);
      }
    }
    while (count % kGroupSize != 0) list[count++] = i;
  }

  // sum_j A_ij (scaled_i - scaled_j). Unlike the plain sum, differences stay accurate on the smooth
  // vectors that matter here, at any degree.
  __device__ float differences(int i, int degree) const {
    const float own = scratch_.scaled[i];
    Compensated sum;
    if (listed_) {
      const Group* list = scratch_.groups + scratch_.list_starts[i];
#pragma unroll 2
      for (int index = 0; index < ceil_div(degree, kGroupSize); ++index) {
        const Group group = list[index];
        float part = 0;
#pragma unroll
        for (int n = 0; n < kGroupSize; ++n) part += own - scratch_.scaled[group.nodes[n]];
        sum += part;
      }
      return sum.total;
    }
    for (int index = 0; index < graph_.words; ++index) {
      float part = 0;
      for (unsigned word = graph_.word(first_row_ + i, index); word != 0;) {
        part += own - scratch_.scaled[index * kLanes + pop_lowest(word)];
      }
      sum += part;
    }
    return sum.total;
  }

  // Takes the next vector v, sets residual = (L + 2 u u^T) v - beta v_previous, and returns alpha.
  __device__ float multiply() {
    float alpha[1] = {};
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      const int degree = scratch_.degrees[i];
      const float v = scratch_.residual[i] * inverse_beta_;
      const float product =
          (differences(i, degree) + degree * shift_) * degree_scale<float>(degree) * inverse_beta_;
      const float residual = product - beta_ * scratch_.vector[i];
      scratch_.residual[i] = residual;
      scratch_.vector[i] = v;
      alpha[0] += residual * v;
    }
    block_sum(alpha, tallies_.alpha_partials);
    return alpha[0];
  }

  // Takes alpha v out of the residual, and measures what is left.
  __device__ void orthogonalise(float alpha) {
    float sums[2] = {};
    for (int i = threadIdx.x; i < graph_.nodes; i += blockDim.x) {
      const float degree = scratch_.degrees[i];
      const float residual = scratch_.residual[i] - alpha * scratch_.vector[i];
      const float scaled = residual * degree_scale(degree);
      scratch_.residual[i] = residual;
      scratch_.scaled[i] = scaled;
      sums[0] += residual * residual;
      sums[1] += degree * scaled;
    }
    block_sum(sums, tallies_.beta_partials);
    beta_ = fmax(sqrt(sums[0]), kBreakdown / 2);
    inverse_beta_ = 1 / beta_;
    shift_ = 2 * sums[1] / volume_;
  }

  const Graph& graph_;
  const Scratch& scratch_;
  Tallies& tallies_;
  const int64_t first_row_;
  bool listed_;
  float volume_;  // the sum of the degrees
  float beta_;
  float inverse_beta_;
  float shift_;  // 2 u u^T residual is sqrt(degree) times this
};

template <bool kAllShared>
__global__ void __launch_bounds__(kMaxThreads, 1)
    find_connectivity(Graph graph, const bool* mask, unsigned char* workspace, int64_t stride,
                      float* lambda2) {
  const Scratch scratch(
      kAllShared ? shared_memory + sizeof(Tallies) : workspace + blockIdx.x * stride, graph.nodes);
  auto& tallies = *reinterpret_cast<Tallies*>(shared_memory);
  Lanczos lanczos(graph, scratch, tallies);
  BlockTrials trials{scratch.steps, tallies.chosen_sum, 0};
  const float found =
      lanczos.has_isolated_node(mask) ? 0 : second_eigenvalue(lanczos, trials, graph.nodes);
  if (threadIdx.x == 0) lambda2[blockIdx.x] = found;
}

}  // namespace

int64_t connectivity_workspace(int nodes) {
  const size_t bytes = Scratch::bytes(nodes);
  return sizeof(Tallies) + bytes <= kMaxSharedBytes ? 0 : bytes;
}

void algebraic_connectivity(Stream stream, Tensor bits, Tensor degrees, Tensor mask,
                            Tensor workspace, Tensor lambda2) {
  const Graph graph(bits, degrees);
  const int64_t stride = workspace.sizes[1];
  const bool all_shared = stride == 0;
  const Grid graphs{lambda2.sizes[0], std::min(graph.words * kLanes, kMaxThreads),
                    sizeof(Tallies) + (all_shared ? Scratch::bytes(graph.nodes) : 0)};
  launch(all_shared ? find_connectivity<true> : find_connectivity<false>, graphs, stream, graph,
         mask.as<bool>(), workspace.as<unsigned char>(), stride, lambda2.as<float>());
}

}  // namespace slotfuse
