# Builds qops/libqops_cpu.so where there is a C++ compiler, and qops/libqops_cuda.so where there is an nvcc.
# With neither, the package is pure Python.
cmake_minimum_required(VERSION 3.25)
project(qops LANGUAGES NONE)

set(QOPS_CPU AUTO CACHE STRING "Build the CPU library: ON, OFF, or AUTO (if GCC or Clang is found)")
set(QOPS_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO (if nvcc is found)")
option(QOPS_STRICT "Fail on warnings, register spills and serialized wgmma" OFF)

include(CheckLanguage)
include(CheckSourceCompiles)
check_language(CXX)
if(CMAKE_CXX_COMPILER AND UNIX AND QOPS_CPU)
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

find_program(QOPS_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT QOPS_CUDA OR (QOPS_CUDA STREQUAL AUTO AND NOT (QOPS_NVCC AND CMAKE_CXX_COMPILER)))
  message(STATUS "qops: building without the CUDA library")
elseif(NOT QOPS_NVCC)
  message(FATAL_ERROR "qops: QOPS_CUDA is ON, but there is no nvcc on the PATH or under CUDA_HOME")
else()
  execute_process(COMMAND ${QOPS_NVCC} --version OUTPUT_VARIABLE nvcc_version)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_version "${nvcc_version}")
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    set(CMAKE_CUDA_COMPILER ${QOPS_NVCC})
    set(CMAKE_CUDA_ARCHITECTURES OFF) # each target names its own
    enable_language(CXX CUDA)
    add_subdirectory(qops_cuda)
  elseif(QOPS_CUDA STREQUAL AUTO)
    message(WARNING "qops: building without the CUDA library, which needs nvcc 12.8, not ${nvcc_version}")
  else()
    message(FATAL_ERROR "qops: the CUDA library needs nvcc 12.8 or later, not ${nvcc_version}")
  endif()
endif()
