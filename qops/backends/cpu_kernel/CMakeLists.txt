find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "from importlib.util import find_spec; print(find_spec('torch').origin)"
  OUTPUT_VARIABLE torch_init OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET torch_init PARENT_PATH torch_dir)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Bits must not depend on which of a loop's copies ran, so only the source may fuse a multiply with an add.
add_compile_options(-std=c++20 -ffp-contract=off -Wall -Wextra $<$<BOOL:${QOPS_STRICT}>:-Werror>)

add_library(qops_cpu MODULE binding.cpp linear.cpp)
set_source_files_properties(binding.cpp PROPERTIES COMPILE_OPTIONS -O1) # runs as fast, and compiles sooner
target_include_directories(qops_cpu SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(qops_cpu PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# The stable ABI's symbols come from the torch that is already loaded, so no path to this one is kept.
target_link_directories(qops_cpu PRIVATE ${torch_dir}/lib)
target_link_libraries(qops_cpu PRIVATE torch_cpu)
install(TARGETS qops_cpu DESTINATION qops)

function(add_path name)
  add_library(tile_${name} OBJECT tile.cpp)
  target_compile_options(tile_${name} PRIVATE -O3 -DQOPS_SUM_TILE=sum_tile_${name} ${ARGN})
  target_sources(qops_cpu PRIVATE $<TARGET_OBJECTS:tile_${name}>)
endfunction()

add_path(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" QOPS_X86)
if(QOPS_X86)
  add_path(avx2 -mavx2 -mfma)
  # GCC 12 warns about its own AVX-512 headers.
  add_path(avx512 -mavx512f -mfma -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
