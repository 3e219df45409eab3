// The Python module. It includes no torch header, so one binary serves every version of torch.
#include <pybind11/pybind11.h>

#include "api.h"

namespace pybind11::detail {

// A Tensor arrives as the tuple (address, dtype, *shape).
template <>
struct type_caster<slotfuse::Tensor> {
  PYBIND11_TYPE_CASTER(slotfuse::Tensor, const_name("tuple[int, ...]"));

  bool load(handle source, bool) {
    if (!isinstance<tuple>(source)) return false;
    const auto fields = reinterpret_borrow<tuple>(source);
    if (fields.size() < 2 || fields.size() > 6) return false;
    value = {reinterpret_cast<void*>(fields[0].cast<uintptr_t>()),
             static_cast<slotfuse::Dtype>(fields[1].cast<int>()),
             {1, 1, 1, 1}};
    for (size_t field = 2; field < fields.size(); ++field) {
      value.sizes[field - 2] = fields[field].cast<int64_t>();
    }
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cuda, module) {
  using namespace slotfuse;
  module.def("probe", probe);
  module.def("graph_from_dense", graph_from_dense);
  module.def("graph_adjacency", graph_adjacency);
  module.def("graph_laplacian", graph_laplacian);
  module.def("knn", knn);
  module.def("knn_graph", knn_graph);
  module.def("normalized_laplacian", normalized_laplacian);
  module.def("normalized_laplacian_backward", normalized_laplacian_backward);
  module.def("laplacian_apply", laplacian_apply);
  module.def("evolve_field", evolve_field);
  module.def("evolve_field_backward", evolve_field_backward);
  module.def("total_variation", total_variation);
  module.def("total_variation_backward", total_variation_backward);
  module.def("synchrony", synchrony);
  module.def("synchrony_backward", synchrony_backward);
  module.def("connectivity_workspace", connectivity_workspace);
  module.def("algebraic_connectivity", algebraic_connectivity);
}
