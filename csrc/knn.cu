// Nearest neighbours by cosine. A warp takes four nodes and streams the graph past them in tiles of
// 256, so a cosine lives only in a register, and neither J nor F is bound by shared memory.
#include "features.cuh"
#include "shortlist.cuh"

namespace slotfuse {
namespace {

constexpr int kPack = 4;                   // nodes in one load, and nodes that a warp serves
constexpr int kPerLane = 2 * kPack;        // a lane's share of a tile
constexpr int kTile = kPerLane * kLanes;

template <typename W>
struct __align__(16) Pack {
  W of[kPack];
};

// Unit vectors, transposed so that a warp reads one feature of consecutive nodes.
template <typename W>
struct Units {
  W* data;  // [batch, width, padded]
  int64_t batch;
  int width;
  int padded;
  int nodes;
};

// Where the neighbours go: into indices [B,J,k], or else into graph.
struct Destination {
  int k;
  int64_t* indices;
  Graph graph;
};

// A thread a node. Also empties graph, which saves two launches.
template <typename T>
__global__ void normalise(Features<T> features, Units<Wide<T>> units, Graph graph) {
  const int64_t threads = int64_t(gridDim.x) * blockDim.x;
  for (int64_t n = grid_thread(); n < graph.rows * graph.words; n += threads) graph.bits[n] = 0;
  if (grid_thread() < graph.rows) graph.degrees[grid_thread()] = 0;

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

// The node that a lane's n-th cosine of a tile belongs to.
__device__ int tile_node(int tile, int n) {
  return tile * kTile + (n / kPack * kLanes + lane()) * kPack + n % kPack;
}

// cosines[r][n] = unit(first + r) . unit(tile_node(tile, n)); past the last node, anything.
template <typename W>
__device__ void tile_cosines(const Units<W>& units, int64_t sample, int first, int tile,
                             W (&cosines)[kPack][kPerLane]) {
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
        cosines[r][n] += own.of[r] * others[n / kPack].of[n % kPack];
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

__device__ void deliver(const Destination& to, int64_t first_row, int i, int rank, int j) {
  if (to.indices != nullptr) {
    to.indices[(first_row + i) * to.k + rank] = j;
  } else {
    set_edge(to.graph, first_row, i, j);
    set_edge(to.graph, first_row, j, i);
  }
}

// Only the usual case, float32 with one slot, has few enough registers for two blocks an SM.
template <typename W, int kSlots>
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
    W cosines[kPack][kPerLane] = {};
    tile_cosines(units, sample, first, tile, cosines);
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
      Candidate<W> candidates[kPerLane];
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const int node = tile_node(tile, n);
        const bool eligible = node < units.nodes && node != first + r;
        candidates[n] = eligible ? Candidate<W>::of(cosines[r][n], node) : Candidate<W>::nobody();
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
        deliver(to, sample * units.nodes, first + r, rank, nearest[r].entries[slot].node);
      }
    }
  }
}

void search(Stream stream, const Tensor& features, const Tensor& unit, const Destination& to) {
  with_float_type(features.dtype, [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    const Units<W> units{unit.as<W>(), unit.sizes[0], int(unit.sizes[1]), int(unit.sizes[2]),
                         int(features.sizes[1])};
    const int64_t columns = units.batch * units.padded;
    launch(normalise<T>, thread_each(columns), stream, Features<T>(features), units, to.graph);
    launch(to.k <= kLanes ? find_nearest<W, 1> : find_nearest<W, 4>, warp_each(columns / kPack),
           stream, units, to);
  });
}

}  // namespace

void knn(Stream stream, Tensor features, Tensor unit, Tensor indices) {
  search(stream, features, unit, {int(indices.sizes[2]), indices.as<int64_t>(), Graph()});
}

void knn_graph(Stream stream, Tensor features, int k, Tensor unit, Tensor bits, Tensor degrees) {
  search(stream, features, unit, {k, nullptr, Graph(bits, degrees)});
}

}  // namespace slotfuse
