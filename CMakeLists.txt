# Builds qops/libqops_cpu.so where there is a C++ compiler, and qops/libqops_cuda.so where there is also an nvcc.
# With neither, the package is pure Python.
cmake_minimum_required(VERSION 3.25)
project(qops LANGUAGES NONE)

set(QOPS_CPU AUTO CACHE STRING "Build the CPU library: ON, OFF, or AUTO (if GCC or Clang is found)")
set(QOPS_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO (if nvcc is found)")
set(QOPS_FORMATS all CACHE STRING "The CUDA formats or weight types to build, of qops/weight_types.def")
option(QOPS_STRICT "Fail on warnings, register spills and serialized wgmma" OFF)

# Outside the package, so that an engine can call its entry point without importing qops.
install(FILES qops/plugins/entry.py DESTINATION . RENAME qops_entry.py)

string(TOUPPER "${QOPS_CPU}" QOPS_CPU)
string(TOUPPER "${QOPS_CUDA}" QOPS_CUDA)

include(CheckLanguage)
include(CheckSourceCompiles)
check_language(CXX)
if(CMAKE_CXX_COMPILER AND UNIX AND (QOPS_CPU OR QOPS_CUDA))
  enable_language(CXX)
  block()
    set(CMAKE_REQUIRED_FLAGS -std=c++20)
    check_source_compiles(CXX [[
      #include <bit>
      using Vector __attribute__((vector_size(16))) = int;
      int main() { return []<class T>(T v) { return (v < 1 ? v : v + 1)[std::bit_width(0u)]; }(Vector{}); }
    ]] QOPS_CXX_SUFFICES)
  endblock()
endif()
if(NOT QOPS_CPU)
  message(STATUS "qops: building without the CPU library")
elseif(QOPS_CXX_SUFFICES)
  add_subdirectory(qops/backends/cpu_kernel)
elseif(QOPS_CPU STREQUAL AUTO)
  message(WARNING "qops: building without the CPU library, which needs GCC or Clang with C++20")
else()
  message(FATAL_ERROR "qops: QOPS_CPU is ON, but there is no GCC or Clang with C++20")
endif()

if(QOPS_CUDA)
  include(qops_cuda/toolchain/toolchain.cmake)
endif()
if(NOT QOPS_CUDA)
  message(STATUS "qops: building without the CUDA library")
elseif(NOT cuda_obstacle)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # each target names its own
  enable_language(CUDA)
  add_subdirectory(qops_cuda)
elseif(QOPS_CUDA STREQUAL AUTO)
  message(WARNING "qops: building without the CUDA library, as ${cuda_obstacle}")
else()
  message(FATAL_ERROR "qops: QOPS_CUDA is ON, but ${cuda_obstacle}")
endif()
