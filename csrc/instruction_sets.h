// The builds of the CPU kernels that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace fgvc {

namespace baseline {
extern const CpuKernels kernels;
}
namespace avx2 {
extern const CpuKernels kernels;
}
namespace avx512 {
extern const CpuKernels kernels;
}
namespace avx512_bf16 {
extern const CpuKernels kernels;
}

struct InstructionSet {
  std::string name;
  const CpuKernels* kernels;
};

// Slowest first. The features match the flags in CMakeLists.txt.
inline std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets = {{"baseline", &baseline::kernels}};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which Clang cannot query here.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2::kernels});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
  sets.push_back({"avx512", &avx512::kernels});
#ifdef FGVC_HAS_AVX512_BF16
  // The bfloat16 dot product doubles the matrix rate on AMD. It has not been measured on Intel.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
    sets.push_back({"avx512_bf16", &avx512_bf16::kernels});
  }
#endif
#endif
  return sets;
}

}  // namespace fgvc
