# Sets CMAKE_CUDA_COMPILER and `gencodes`, or says in `cuda_obstacle` why the CUDA library cannot be built.
if(NOT QOPS_CXX_SUFFICES)
  set(cuda_obstacle "there is no GCC or Clang with C++20")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -B -m toolchain ${PROJECT_BINARY_DIR}/toolkit
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/qops_cuda
  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE status)
if(status EQUAL 3)
  set(cuda_obstacle "${answer}")
  return()
elseif(NOT status EQUAL 0)
  message(FATAL_ERROR "qops: could not choose a CUDA compiler and its architectures; the reason is above")
endif()
set(gencodes ${answer})
list(POP_FRONT gencodes nvcc)

# nvcc refuses a host compiler or a C library that is newer than itself. That must not fail a plain install.
set(host "")
if(DEFINED ENV{CUDAHOSTCXX})
  set(host -ccbin $ENV{CUDAHOSTCXX})
elseif(CMAKE_CUDA_HOST_COMPILER)
  set(host -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
file(CONFIGURE OUTPUT trial.cu CONTENT "#include <cuda_bf16.h>\n#include <span>\n")
execute_process(
  COMMAND ${nvcc} ${host} -std=c++20 -c trial.cu WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
  OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint RESULT_VARIABLE status)
if(status EQUAL 0)
  set(CMAKE_CUDA_COMPILER ${nvcc})
else()
  set(cuda_obstacle "${nvcc} does not work with the host compiler, which CUDAHOSTCXX chooses:\n${complaint}")
endif()
