# Enables CUDA for the architectures that are asked for. Sets FGAN_CUDART, the runtime library to
# link, and FGAN_ARCHITECTURES, for `fgan info`.
cmake_minimum_required(VERSION 3.25.2) # for CUDA C++20

# NVIDIA's wheels have `lib` where nvcc looks in `lib64`, and no unversioned libcudart.so.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS "${nvcc_folder}/../lib/libcudadevrt.a")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${nvcc_folder}/../lib\"")
endif()
set(CMAKE_CUDA_ARCHITECTURES 80) # only for CMake's test of the compiler
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
string(REGEX MATCH "^[0-9]+" cuda_major "${CMAKE_CUDA_COMPILER_VERSION}")
find_library(FGAN_CUDART libcudart.so.${cuda_major} HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             REQUIRED)

set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
# The names that torch accepts, each before any that it contains.
foreach(named "Kepler+Tesla=3.7" "Kepler=3.5+PTX" "Maxwell+Tegra=5.3" "Maxwell=5.0 5.2+PTX"
              "Pascal=6.0 6.1+PTX" "Volta+Tegra=7.2" "Volta=7.0+PTX" "Turing=7.5+PTX"
              "Ampere+Tegra=8.7" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX" "Hopper=9.0+PTX"
              "Blackwell+Tegra=11.0" "Blackwell=10.0 10.3 12.0 12.1+PTX" "Rubin=10.7+PTX")
  string(REGEX MATCH "(.*)=(.*)" named "${named}")
  string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" requested "${requested}")
endforeach()
string(REGEX MATCHALL "[^; ,]+" requested "${requested}")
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
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'; expected 8.6, 9.0+PTX, Hopper or the like")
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
