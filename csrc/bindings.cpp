// The Python module. It includes no torch header, so one binary serves every version of torch.
#include <pybind11/pybind11.h>

#include "api.h"

namespace pybind11::detail {

// A Tensor arrives as the tuple (address, dtype, *shape), or as None if it has no data.
template <>
struct type_caster<slotfuse::Tensor> {
  PYBIND11_TYPE_CASTER(slotfuse::Tensor, const_name("tuple[int, ...]"));

  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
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

template <>
struct type_caster<slotfuse::Metric> {
  PYBIND11_TYPE_CASTER(slotfuse::Metric, const_name("int"));

  bool load(handle source, bool) {
    value = static_cast<slotfuse::Metric>(source.cast<int>());
    return true;
  }
};

}  // namespace pybind11::detail

// The CPU kernels are built once for each instruction set, under the name that this macro gives.
#ifdef SLOTFUSE_CPU_MODULE
PYBIND11_MODULE(SLOTFUSE_CPU_MODULE, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> running;
  module.def("share_threads", slotfuse::share_threads);
#else
PYBIND11_MODULE(_cuda, module) {
  const pybind11::call_guard<> running;  // a launch returns at once, so it keeps the GIL
  module.def("probe", slotfuse::probe);
#endif
  using namespace slotfuse;
  module.def("graph_from_dense", graph_from_dense, running);
  module.def("graph_adjacency", graph_adjacency, running);
  module.def("graph_laplacian", graph_laplacian, running);
  module.def("knn_columns", knn_columns);
  module.def("knn", knn, running);
  module.def("knn_graph", knn_graph, running);
  module.def("normalized_laplacian", normalized_laplacian, running);
  module.def("normalized_laplacian_backward", normalized_laplacian_backward, running);
  module.def("laplacian_apply", laplacian_apply, running);
  module.def("evolve_field", evolve_field, running);
  module.def("evolve_field_backward", evolve_field_backward, running);
  module.def("total_variation", total_variation, running);
  module.def("total_variation_backward", total_variation_backward, running);
  module.def("synchrony", synchrony, running);
  module.def("synchrony_backward", synchrony_backward, running);
  module.def("connectivity_workspace", connectivity_workspace);
  module.def("algebraic_connectivity", algebraic_connectivity, running);
}
