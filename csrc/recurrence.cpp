// The functions of api.h that are made of others, on either device. The loops over a field's tokens
// are here because a token's kernels take less time than Python needs to launch them.
#include "api.h"

namespace slotfuse {
namespace {

// stack[t], for a stack of wide or int32 tensors.
Tensor at(const Tensor& stack, int64_t t) {
  const auto& [_, batch, nodes, width] = stack.sizes;
  const int64_t bytes = batch * nodes * width * (stack.dtype == Dtype::Float64 ? 8 : 4);
  return {stack.as<char>() + t * bytes, stack.dtype, {batch, nodes, width, 1}};
}

}  // namespace

void laplacian_apply(Stream stream, Tensor bits, Tensor degrees, Tensor x, Tensor y) {
  laplacian_update(stream, bits, degrees, x, Tensor{}, 0, 1, y);
}

void evolve_field(Stream stream, Tensor drives, double retention, double alpha, int k, Tensor unit,
                  Tensor fields, Tensor bits, Tensor degrees) {
  for (int64_t t = 0; t < fields.sizes[0]; ++t) {
    if (t > 0) {
      laplacian_update(stream, at(bits, t - 1), at(degrees, t - 1), at(fields, t - 1),
                       at(drives, t), retention, alpha, at(fields, t));
    }
    knn_graph(stream, at(fields, t), Tensor{}, Metric::Cosine, k, unit, at(bits, t),
              at(degrees, t));
  }
}

void evolve_field_backward(Stream stream, Tensor bits, Tensor degrees, Tensor d_fields,
                           double retention, double alpha, Tensor d_drives) {
  for (int64_t t = d_drives.sizes[0] - 2; t >= 0; --t) {
    laplacian_update(stream, at(bits, t), at(degrees, t), at(d_drives, t + 1), at(d_fields, t),
                     retention, alpha, at(d_drives, t));
  }
}

}  // namespace slotfuse
