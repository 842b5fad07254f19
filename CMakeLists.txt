cmake_minimum_required(VERSION 3.24)
project(fgvc_fast LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
endif()

# NO_EXTRAS leaves link-time optimisation off: it could move code between instruction sets.
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)

# Compiles every CPU kernel into the namespace `name`, with the remaining arguments as flags.
file(GLOB CPU_SOURCES CONFIGURE_DEPENDS kernels/cpu/*.cpp)
function(add_instruction_set name)
  add_library(${name} STATIC ${CPU_SOURCES})
  target_compile_definitions(${name} PRIVATE FGVC_ISA=${name})
  target_compile_options(${name} PRIVATE -Wall -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  # GCC 12 warns falsely inside its own AVX-512 header.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# Oldest first: the linker keeps the first copy of each standard-library template, which every later set can run.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)  # Clang 16 crashes on the bfloat16 dot product
    add_instruction_set(avx512_bf16 ${AVX512} -mavx512bf16)
    target_compile_definitions(_C PRIVATE FGVC_HAS_AVX512_BF16)
  endif()
endif()

if(CMAKE_CUDA_COMPILER)
  target_sources(_C PRIVATE kernels/cuda/anchor_nms.cu)
  target_compile_definitions(_C PRIVATE FGVC_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
  target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
  # The static runtime lets the module load on a machine without CUDA.
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
endif()
