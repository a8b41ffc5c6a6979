# The one list of sources and flags. setup.py passes in where torch is.
cmake_minimum_required(VERSION 3.25)
project(fgan_ops LANGUAGES CXX)

set(FGAN_TORCH_DIR "" CACHE PATH "The torch package; without it only the native tests are built")
set(FGAN_OUTPUT_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where the extension goes")
option(FGAN_CUDA "Build the CUDA kernels" OFF)
set(FGAN_NVCC_THREADS 1 CACHE STRING "GPU architectures to compile at once")
option(FGAN_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FGAN_WERROR})
include_directories(csrc)
# Contraction stays off, here and under nvcc: see csrc/core/number.h.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

add_library(fgan_core OBJECT csrc/core/catalogue.cpp csrc/core/recipe.cpp csrc/core/segment.cpp)
set(FGAN_KERNELS fgan_core)

# GCC interleaves independent chains of arithmetic only when asked to, which gains a third.
function(add_cpu_kernels isa)
  add_library(fgan_${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(fgan_${isa} PRIVATE FGAN_ISA=${isa})
  target_compile_options(fgan_${isa} PRIVATE -Wdouble-promotion ${ARGN}
                         "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  set(FGAN_KERNELS ${FGAN_KERNELS} fgan_${isa} PARENT_SCOPE)
endfunction()

add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(FGAN_AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 ${FGAN_AVX2_FLAGS})
  add_cpu_kernels(avx512 ${FGAN_AVX2_FLAGS} -mavx512f -mavx512dq -mavx512bw -mavx512vl
                  -mprefer-vector-width=512)
endif()

if(FGAN_CUDA)
  include(cmake/cuda.cmake)
  foreach(real float double)
    add_library(fgan_cuda_${real} OBJECT csrc/cuda/launch.cu)
    target_compile_definitions(fgan_cuda_${real} PRIVATE FGAN_REAL=${real})
    target_compile_options(fgan_cuda_${real} PRIVATE --fmad=false --expt-relaxed-constexpr
                           --threads=${FGAN_NVCC_THREADS} -Xfatbin=-compress-all
                           -Xcompiler=-ffp-contract=off)
    list(APPEND FGAN_KERNELS fgan_cuda_${real})
  endforeach()
endif()

if(NOT FGAN_TORCH_DIR)
  add_subdirectory(tests/native)
  return()
endif()

# find_package(Torch) would override the architectures, and needs a full CUDA toolkit. pybind11
# is the copy in torch's include folder, which is the one that libtorch_python was built with.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
add_library(fgan_torch OBJECT csrc/torch/autograd.cpp csrc/torch/module.cpp csrc/torch/call.cpp
            csrc/torch/cpu.cpp csrc/torch/ops.cpp csrc/torch/pairwise.cpp csrc/torch/products.cpp
            csrc/torch/tables.cpp)
target_include_directories(fgan_torch SYSTEM PRIVATE "${FGAN_TORCH_DIR}/include"
                           "${FGAN_TORCH_DIR}/include/torch/csrc/api/include")
target_link_libraries(fgan_torch PRIVATE Python::Module)

Python_add_library(_C MODULE WITH_SOABI)
target_link_directories(_C PRIVATE "${FGAN_TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE fgan_torch ${FGAN_KERNELS} c10 torch_cpu torch_python)
# Importing torch loads its libraries and CUDA's, so the extension needs no path to them.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${FGAN_OUTPUT_DIR}" SKIP_BUILD_RPATH ON)

# at::parallel_for is a serial loop in code that was compiled without OpenMP. On macOS its header
# and library are torch's own.
if(APPLE)
  target_compile_options(fgan_torch PRIVATE "SHELL:-Xpreprocessor -fopenmp")
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(fgan_torch PUBLIC OpenMP::OpenMP_CXX)
endif()

if(FGAN_CUDA)
  target_sources(fgan_torch PRIVATE csrc/torch/cuda.cpp)
  target_include_directories(fgan_torch SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_C PRIVATE c10_cuda ${FGAN_CUDART})
endif()

# Copied after linking, so that a failed build cannot put a new stamp on an old extension.
file(WRITE "${CMAKE_BINARY_DIR}/stamp.py"
     "TORCH = \"${FGAN_TORCH_VERSION}\"\nCUDA = \"${CMAKE_CUDA_COMPILER_VERSION}\"\n"
     "ARCHITECTURES = \"${FGAN_ARCHITECTURES}\"\n")
add_custom_command(TARGET _C POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E copy stamp.py "${FGAN_OUTPUT_DIR}/_build.py")
