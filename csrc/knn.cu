// Nearest neighbours. A warp takes four nodes and streams the graph past them in tiles of 256, so a
// score lives only in a register, and neither J nor F is bound by shared memory.
#include "features.cuh"
#include "shortlist.cuh"

namespace slotfuse {
namespace {

constexpr int kPack = 4;             // nodes in one load, and nodes that a warp serves
constexpr int kPerLane = 2 * kPack;  // a lane's share of a tile
constexpr int kTile = kPerLane * kLanes;

template <typename W>
struct __align__(16) Pack {
  W of[kPack];
};

// Unit vectors or scaled points, transposed so that a warp reads one feature of consecutive nodes.
template <typename W>
struct Units {
  W* data;  // [batch, width, padded]
  int64_t batch;
  int width;
  int padded;
  int nodes;
  const bool* mask;

  __device__ bool is_real(int64_t sample, int node) const {
    return node < nodes && (mask == nullptr || mask[sample * nodes + node]);
  }
};

// Where the neighbours go: into indices [B,J,k], or else into graph.
struct Destination {
  int k;
  int64_t* indices;
  Graph graph;
};

// The kernel that prepares the units also calls this, which saves two launches.
__device__ void remove_edges(const Graph& graph) {
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  for (int64_t n = grid_thread(); n < graph.rows * graph.words; n += threads) graph.bits[n] = 0;
  for (int64_t n = grid_thread(); n < graph.rows; n += threads) graph.degrees[n] = 0;
}

// A block a graph, since all of its points get the same scale.
template <typename T>
__global__ void scale_points(Features<T> features, Units<Wide<T>> units, Graph graph) {
  using W = Wide<T>;
  remove_edges(graph);
  const int64_t sample = blockIdx.x, first_row = sample * units.nodes;
  W peak = 0;
  for (int node = threadIdx.x; node < units.nodes; node += kBlockThreads) {
    if (!units.is_real(sample, node)) continue;
    for (int feature = 0; feature < units.width; ++feature) {
      peak = finite_peak(peak, features(first_row + node, feature));
    }
  }
  auto* peaks = reinterpret_cast<W*>(shared_memory);
  peaks[threadIdx.x] = peak;
  __syncthreads();
  for (int source = 0; source < kBlockThreads; ++source) peak = fmax(peak, peaks[source]);

  const W scale = point_scale(peak);
  W* __restrict__ points = units.data + sample * units.width * units.padded;
  for (int column = threadIdx.x; column < units.padded; column += kBlockThreads) {
    const int64_t row = first_row + min(column, units.nodes - 1);
    for (int feature = 0; feature < units.width; ++feature) {
      points[int64_t(feature) * units.padded + column] = scale * features(row, feature);
    }
  }
}

// A thread a node.
template <typename T>
__global__ void normalise(Features<T> features, Units<Wide<T>> units, Graph graph) {
  remove_edges(graph);
  const int64_t sample = grid_thread() / units.padded;
  if (sample >= units.batch) return;
  const int column = grid_thread() % units.padded;
  const int64_t row = sample * units.nodes + min(column, units.nodes - 1);
  const Length<Wide<T>> norm = features.clamped_norm(row);
  Wide<T>* __restrict__ unit = units.data + sample * units.width * units.padded + column;
#pragma unroll 8
  for (int feature = 0; feature < units.width; ++feature) {
    unit[int64_t(feature) * units.padded] = norm.scale * features(row, feature) / norm.scaled;
  }
}

// The node that a lane's n-th score of a tile belongs to.
__device__ int tile_node(int tile, int n) {
  return tile * kTile + (n / kPack * kLanes + lane()) * kPack + n % kPack;
}

// scores[r][n] is that of node first + r for tile_node(tile, n); past the last node, anything.
template <Metric kMetric, typename W>
__device__ void tile_scores(const Units<W>& units, int64_t sample, int first, int tile,
                            W (&scores)[kPack][kPerLane]) {
  const int packs = units.padded / kPack;
  const auto* plane = reinterpret_cast<const Pack<W>*>(units.data) + sample * units.width * packs;
  const int low = min(tile_node(tile, 0) / kPack, packs - 1);
  const int high = min(tile_node(tile, kPack) / kPack, packs - 1);
#pragma unroll 2  // 4 spills registers on sm_100 and sm_120
  for (int feature = 0; feature < units.width; ++feature, plane += packs) {
    const Pack<W> own = plane[first / kPack];
    const Pack<W> others[] = {plane[low], plane[high]};
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const W other = others[n / kPack].of[n % kPack];
        scores[r][n] = add_to_score<kMetric>(scores[r][n], own.of[r], other);
      }
    }
  }
}

// Sets A_ij. Whoever sets it first counts it, so the result does not depend on the order.
__device__ void set_edge(const Graph& graph, int64_t first_row, int i, int j) {
  const unsigned bit = 1u << j % kLanes;
  const unsigned before = atomicOr(&graph.bits[(first_row + i) * graph.words + j / kLanes], bit);
  if ((before & bit) == 0) atomicAdd(&graph.degrees[first_row + i], 1);
}

// j is i where there is no neighbour of this rank.
__device__ void deliver(const Destination& to, int64_t first_row, int i, int rank, int j) {
  if (to.indices != nullptr) {
    to.indices[(first_row + i) * to.k + rank] = j;
  } else if (j != i) {
    set_edge(to.graph, first_row, i, j);
    set_edge(to.graph, first_row, j, i);
  }
}

// Only the usual case, float32 with one slot, has few enough registers for two blocks an SM.
template <typename W, int kSlots, Metric kMetric>
__global__ void __launch_bounds__(kBlockThreads, sizeof(W) == 4 && kSlots == 1 ? 2 : 1)
    find_nearest(Units<W> units, Destination to) {
  const int packs = units.padded / kPack;
  const int64_t sample = grid_warp() / packs;
  if (sample >= units.batch) return;
  const int first = grid_warp() % packs * kPack;
  const int tiles = ceil_div(units.nodes, kTile);

  Shortlist<W, kSlots> nearest[kPack];
  for (int visited = 0; visited < tiles; ++visited) {
    // The nodes' own tile comes first: where features vary smoothly, it holds the neighbours.
    const int tile = (first / kTile + visited) % tiles;
    W scores[kPack][kPerLane] = {};
    tile_scores<kMetric>(units, sample, first, tile, scores);
    unsigned real = 0;  // a bit for each of this lane's nodes
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) real |= units.is_real(sample, tile_node(tile, n)) << n;
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
      Candidate<W> candidates[kPerLane];
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const int node = tile_node(tile, n);
        const bool eligible = (real >> n & 1) && node != first + r;
        candidates[n] = eligible ? Candidate<W>::of(scores[r][n], node) : Candidate<W>::nobody();
      }
      if (visited == 0) nearest[r].seed(candidates, to.k);
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) nearest[r].offer(candidates[n], to.k);
    }
  }

#pragma unroll
  for (int r = 0; r < kPack; ++r) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int rank = slot * kLanes + lane();
      if (first + r < units.nodes && rank < to.k) {
        const int node = nearest[r].entries[slot].node;
        const bool found = node >= 0 && units.is_real(sample, first + r);
        deliver(to, sample * units.nodes, first + r, rank, found ? node : first + r);
      }
    }
  }
}

template <Metric kMetric, typename W>
void launch_search(Stream stream, const Units<W>& units, const Destination& to) {
  launch(to.k <= kLanes ? find_nearest<W, 1, kMetric> : find_nearest<W, 4, kMetric>,
         warp_each(units.batch * units.padded / kPack), stream, units, to);
}

void search(Stream stream, const Tensor& features, const Tensor& mask, Metric metric,
            const Tensor& unit, const Destination& to) {
  with_float_type(features.dtype, [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    const Units<W> units{unit.as<W>(),       unit.sizes[0],          int(unit.sizes[1]),
                         int(unit.sizes[2]), int(features.sizes[1]), mask.as<bool>()};
    if (metric == Metric::Cosine) {
      const Grid columns = thread_each(units.batch * units.padded);
      launch(normalise<T>, columns, stream, Features<T>(features), units, to.graph);
      launch_search<Metric::Cosine>(stream, units, to);
    } else {
      const Grid graphs{units.batch, kBlockThreads, kBlockThreads * sizeof(W)};
      launch(scale_points<T>, graphs, stream, Features<T>(features), units, to.graph);
      launch_search<Metric::Euclidean>(stream, units, to);
    }
  });
}

}  // namespace

int64_t knn_columns(int64_t nodes) { return ceil_div<int64_t>(nodes, kPack) * kPack; }

void knn(Stream stream, Tensor features, Tensor mask, Metric metric, Tensor unit, Tensor indices) {
  const Destination to{int(indices.sizes[2]), indices.as<int64_t>(), Graph()};
  search(stream, features, mask, metric, unit, to);
}

void knn_graph(Stream stream, Tensor features, Tensor mask, Metric metric, int k, Tensor unit,
               Tensor bits, Tensor degrees) {
  search(stream, features, mask, metric, unit, {k, nullptr, Graph(bits, degrees)});
}

}  // namespace slotfuse
