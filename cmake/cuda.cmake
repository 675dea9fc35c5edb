# Compiles `gpu_sources` and the tensor-core kernels for jaxrnn._cuda.

find_tensor_sources(tensor_sources)

# Machine code for each architecture, and PTX for the newest, which later cards compile on first use.
# Hopper's code uses instructions that no other card has, so it is no use to them as PTX.
list(SORT JAXRNN_ARCHS COMPARE NATURAL)
list(TRANSFORM JAXRNN_ARCHS APPEND "-real" OUTPUT_VARIABLE targets)
list(TRANSFORM targets REPLACE "^90-real$" "90a-real")
list(FILTER JAXRNN_ARCHS INCLUDE REGEX "^[0-9]+$")
list(REMOVE_ITEM JAXRNN_ARCHS 90)
list(POP_BACK JAXRNN_ARCHS newest)
if(newest)
  list(TRANSFORM targets REPLACE "^${newest}-real$" "${newest}")
endif()

add_library(cuda_kernels OBJECT ${gpu_sources} ${tensor_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${targets}"
                                              CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
target_link_libraries(cuda_kernels PRIVATE warnings)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE cuda_kernels)
