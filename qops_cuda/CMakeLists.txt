include(formats/formats.cmake)
set(hopper -gencode=arch=compute_90a,code=sm_90a)
message(STATUS "qops: building ${formats} with ${CMAKE_CUDA_COMPILER} for ${gencodes}")

find_package(CUDAToolkit REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

include_directories(.) # every #include gives its path from here

add_library(qops_cuda MODULE
  binding/binding.cpp binding/marlin.cpp gemm/linear.cpp gemm/plan/costs.cpp gemm/plan/plan.cpp
  gemm/tensor_maps.cpp)
target_include_directories(qops_cuda SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(qops_cuda PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000)
# The stable ABI's symbols come from the torch that is already loaded, so no path to this one is kept.
target_link_directories(qops_cuda PRIVATE ${torch_dir}/lib)
target_link_libraries(qops_cuda PRIVATE CUDA::cudart_static -Wl,--no-as-needed torch torch_cpu -Wl,--as-needed)
target_link_options(qops_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS qops_cuda DESTINATION qops)

function(add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;OPTIONS")
  add_library(${name} OBJECT ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all ${arg_OPTIONS})
  if(QOPS_STRICT)
    target_compile_options(${name} PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
    set_target_properties(${name} PROPERTIES CUDA_COMPILER_LAUNCHER "sh;${CMAKE_CURRENT_SOURCE_DIR}/strict.sh")
  endif()
  target_sources(qops_cuda PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernels(small_kernels OPTIONS ${gencodes}
  SOURCES gemm/epilogue/partials.cu passes/gather.cu passes/quantize_tokens.cu passes/ragged.cu
          passes/rms_norm.cu runtime/probe.cu)
add_kernels(lora_kernels SOURCES lora/fused.cu OPTIONS ${gencodes})
target_sources(qops_cuda PRIVATE lora/binding.cpp lora/plan.cpp)
add_kernels(attention_kernels SOURCES attention/decode.cu OPTIONS ${gencodes})
target_sources(qops_cuda PRIVATE attention/binding.cpp attention/plan.cpp)
add_kernels(experts_kernels SOURCES experts/activate.cu experts/combine.cu experts/sort.cu OPTIONS ${gencodes})
target_sources(qops_cuda PRIVATE experts/binding.cpp experts/experts.cpp)
# A translation unit for each format. Marlin's and W8A8's have so few kernels that the headers would take a
# third of their time, so those go in threes.
set(waiting ${formats})
while(waiting)
  list(POP_FRONT waiting format)
  set(unit "-DQOPS_UNIT=QOPS_FORMAT(${format})")
  foreach(_ 2 3)
    if(waiting AND format MATCHES "^Marlin|8A8$")
      list(POP_FRONT waiting next)
      string(APPEND unit "QOPS_FORMAT(${next})")
    endif()
  endforeach()
  add_kernels(mma_${format} SOURCES gemm/mma_gemm.cu OPTIONS ${unit} ${gencodes})
  if(hopper IN_LIST gencodes)
    add_kernels(wgmma_${format} SOURCES gemm/wgmma_gemm.cu OPTIONS ${unit} ${hopper})
  endif()
endwhile()
list(TRANSFORM formats PREPEND Format::k OUTPUT_VARIABLE built)
list(JOIN built , built)
list(GET formats 0 first)
set_property(SOURCE gemm/linear.cpp PROPERTY
  COMPILE_DEFINITIONS QOPS_BUILT_FORMATS=${built} QOPS_WITH_WGMMA=$<TARGET_EXISTS:wgmma_${first}>)
