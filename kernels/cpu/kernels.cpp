#include "kernels/cpu/kernels.h"

namespace fgvc::FGVC_ISA {

#define FGVC_ADDRESS(name, parameters) &name,
extern const CpuKernels kernels = {FGVC_CPU_KERNELS(FGVC_ADDRESS)};

}  // namespace fgvc::FGVC_ISA
