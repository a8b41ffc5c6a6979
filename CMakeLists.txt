# The one list of sources, flags and GPU architectures. setup.py passes in where torch is.
cmake_minimum_required(VERSION 3.25)
project(fgan_ops LANGUAGES CXX)

set(FGAN_TORCH_DIR "" CACHE PATH "The torch package; without it only the native tests are built")
set(FGAN_OUTPUT_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where the extension goes")
option(FGAN_CUDA "Build the CUDA kernels" OFF)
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

add_library(fgan_core OBJECT csrc/core/catalogue.cpp csrc/core/segment.cpp)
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
  cmake_minimum_required(VERSION 3.25.2) # for CUDA C++20
  set(CMAKE_CUDA_ARCHITECTURES 80) # only for CMake's test of the compiler
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared) # the copy that torch has loaded

  string(REGEX MATCHALL "[^; ,]+" requested "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT requested)
    # Code for x.0 runs on every x.y, and the PTX serves GPUs newer than this list.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
      set(requested 7.5 8.0 9.0+PTX 10.0 12.0)
    elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      set(requested 7.0 8.0 9.0+PTX 10.0 12.0)
    else()
      set(requested 7.0 8.0 9.0+PTX)
    endif()
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "")
  foreach(entry IN LISTS requested)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'; expected entries like 8.6 or 9.0+PTX")
    elseif(CMAKE_MATCH_1 LESS 7)
      message(WARNING "Skipping ${entry}: the kernels need compute capability 7.0 or later")
      list(REMOVE_ITEM requested ${entry})
    elseif(CMAKE_MATCH_3)
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
    endif()
  endforeach()
  list(JOIN requested " " FGAN_ARCHITECTURES)

  foreach(real float double)
    add_library(fgan_cuda_${real} OBJECT csrc/cuda/launch.cu)
    target_compile_definitions(fgan_cuda_${real} PRIVATE FGAN_REAL=${real})
    target_compile_options(fgan_cuda_${real} PRIVATE --fmad=false --expt-relaxed-constexpr
                           -Xfatbin=-compress-all -Xcompiler=-ffp-contract=off)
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
Python_add_library(_C MODULE WITH_SOABI csrc/torch/autograd.cpp csrc/torch/module.cpp
                   csrc/torch/call.cpp csrc/torch/cpu.cpp csrc/torch/ops.cpp)
target_include_directories(_C SYSTEM PRIVATE "${FGAN_TORCH_DIR}/include"
                           "${FGAN_TORCH_DIR}/include/torch/csrc/api/include")
target_link_directories(_C PRIVATE "${FGAN_TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE ${FGAN_KERNELS} c10 torch_cpu torch_python)
# Importing torch loads its libraries, so the extension needs no path to them.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${FGAN_OUTPUT_DIR}" SKIP_BUILD_RPATH ON)

# at::parallel_for is a serial loop in code that was compiled without OpenMP.
if(APPLE)
  target_compile_options(_C PRIVATE -Xpreprocessor -fopenmp)
else()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
endif()

if(FGAN_CUDA)
  target_sources(_C PRIVATE csrc/torch/cuda.cpp)
  target_link_libraries(_C PRIVATE c10_cuda CUDA::cudart)
endif()

# Copied after linking, so that a failed build cannot put a new stamp on an old extension.
file(WRITE "${CMAKE_BINARY_DIR}/stamp.py"
     "TORCH = \"${FGAN_TORCH_VERSION}\"\nCUDA = \"${CMAKE_CUDA_COMPILER_VERSION}\"\n"
     "ARCHITECTURES = \"${FGAN_ARCHITECTURES}\"\n")
add_custom_command(TARGET _C POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E copy stamp.py "${FGAN_OUTPUT_DIR}/_build.py")
