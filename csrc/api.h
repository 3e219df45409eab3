// What Python calls. The .cu files implement it for a GPU, and cpu/ for a CPU. The caller has
// checked the arguments, allocated every output and workspace, and made the tensors' device
// current. B graphs, J nodes, F features, W = ceil(J / 32) words; "wide" is float64 beside float64
// inputs and float32 otherwise. A mask is bool [B,J] and marks the real nodes; without data, all
// are real.
#pragma once

#include <cstdint>

namespace slotfuse {

// In the order of DTYPES in extension.py.
enum class Dtype { Float32, BFloat16, Float16, Float64, Int32, Int64, Bool, UInt8 };

// In the order of METRICS in ops/knn.py.
enum class Metric { Cosine, Euclidean };

// Contiguous memory of up to four dimensions.
struct Tensor {
  void* data;
  Dtype dtype;
  int64_t sizes[4];

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Where the work runs: a cudaStream_t, or on a CPU the number of threads that it may take.
using Stream = uintptr_t;

// On a GPU only. Throws if the driver or the current device cannot run this build.
void probe();

// On a CPU only. Has the kernels run on the threads of the OpenMP runtime whose GOMP_parallel is at
// this address. Given 0, they start threads of their own for each call.
void share_threads(uintptr_t gomp_parallel);

// bits [B,J,W] and degrees [B,J] are int32; the dense matrices are [B,J,J].
void graph_from_dense(Stream, Tensor adjacency, Tensor bits, Tensor degrees);
void graph_adjacency(Stream, Tensor bits, Tensor degrees, Tensor adjacency);
void graph_laplacian(Stream, Tensor bits, Tensor degrees, Tensor laplacian);

// features [B,J,F]; unit is a wide workspace [B, F, knn_columns(J)]; on a GPU, k <= 128. A rank for
// which there is no neighbour gets the node's own index. knn_graph needs J <= 65,536.
int64_t knn_columns(int64_t nodes);
void knn(Stream, Tensor features, Tensor mask, Metric, Tensor unit, Tensor indices);
void knn_graph(Stream, Tensor features, Tensor mask, Metric, int k, Tensor unit, Tensor bits,
               Tensor degrees);

// scales and column_sums are wide [B,J].
void normalized_laplacian(Stream, Tensor adjacency, Tensor scales, Tensor laplacian);
void normalized_laplacian_backward(Stream, Tensor adjacency, Tensor scales, Tensor d_laplacian,
                                   Tensor column_sums, Tensor d_adjacency);
void laplacian_apply(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor y);
// y = source + retention x + alpha L x. A source without data is zero.
void laplacian_update(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor source,
                      double retention, double alpha, Tensor y);

// Each tensor but unit is a stack of T, and the floating ones are wide. The caller has filled in
// the first of fields, and the last of d_drives.
void evolve_field(Stream, Tensor drives, double retention, double alpha, int k, Tensor unit,
                  Tensor fields, Tensor bits, Tensor degrees);
void evolve_field_backward(Stream, Tensor bits, Tensor degrees, Tensor d_fields, double retention,
                           double alpha, Tensor d_drives);

// x [B,J,F] and mean [B] share a dtype. inverses (of the norms) and row_sums [B,J] are wide, and
// so is terms [B], the divisor of the mean.
void total_variation(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor row_sums, Tensor terms,
                     Tensor mean);
void total_variation_backward(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor terms,
                              Tensor d_mean, Tensor d_x);
void synchrony(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor inverses, Tensor row_sums,
               Tensor terms, Tensor mean);
void synchrony_backward(Stream, Tensor bits, Tensor degrees, Tensor x, Tensor inverses,
                        Tensor row_sums, Tensor terms, Tensor d_mean, Tensor d_x);

// workspace is uint8 [B, connectivity_workspace(J)]; lambda2 is float32 [B]; J <= 65,536.
int64_t connectivity_workspace(int nodes);
void algebraic_connectivity(Stream, Tensor bits, Tensor degrees, Tensor mask, Tensor workspace,
                            Tensor lambda2);

}  // namespace slotfuse
