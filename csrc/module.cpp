// fgvc_fast._C. Private: the functions in fgvc_fast.ops check shapes and devices before they call it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "csrc/instruction_sets.h"
#include "csrc/tensor_caster.h"
#include "kernels/cuda/anchor_nms.h"

namespace py = pybind11;

namespace fgvc {
namespace {

const std::vector<InstructionSet> usable = usable_instruction_sets();
const InstructionSet* chosen = &usable.back();

void set_instruction_set(const std::string& name) {
  for (const InstructionSet& set : usable) {
    if (set.name == name) return void(chosen = &set);
  }
  throw py::value_error("this processor cannot run the instruction set '" + name + "'");
}

// The Python function takes the thread count, then the kernel's own arguments.
template <class... Arguments>
void bind(py::module_& module, const char* name, void (*CpuKernels::*kernel)(Arguments...)) {
  const auto call = [kernel](int threads, Arguments... arguments) {
    const auto function = chosen->kernels->*kernel;
    const py::gil_scoped_release unlocked;
    thread_limit = std::max(threads, 1);
    function(arguments...);
  };
  module.def(name, call);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::detail::type_caster<DType>::find_dtypes();

#define FGVC_BIND(name, parameters) bind(module, #name, &CpuKernels::name);
  FGVC_CPU_KERNELS(FGVC_BIND)

  module.def("set_instruction_set", &set_instruction_set);
  module.def("instruction_set", [] { return chosen->name; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : usable) names.push_back(set.name);
    return names;
  });

#ifdef _OPENMP
  module.attr("has_openmp") = true;
#else
  module.attr("has_openmp") = false;
#endif

#ifdef FGVC_CUDA_VERSION
  module.attr("cuda_version") = FGVC_CUDA_VERSION;
  module.attr("cuda_shared_anchors") = cuda::kSharedAnchors;
  module.def("cuda_anchor_nms", &cuda::anchor_nms);
#else
  module.attr("cuda_version") = "";
#endif
}

}  // namespace fgvc
