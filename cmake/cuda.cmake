# Compiles `gpu_sources` and the tensor-core kernels for jaxrnn._cuda.

file(GLOB tensor_sources CONFIGURE_DEPENDS "${NATIVE}/gpu/tensor/*.cu")
foreach(cell IN LISTS CELLS)
  foreach(real Bfloat16 Half float)
    generate_unit(tensor_sources "tensor_${cell}_${real}.cu" "#include \"gpu/tensor/instantiate.cuh\"
namespace jaxrnn::gpu {
template const void* tensor_kernel<${cell}, ${real}>(bool, int);
}")
  endforeach()
endforeach()

# Machine code for each architecture, and PTX for the newest, which later cards compile on first use.
list(SORT JAXRNN_ARCHS COMPARE NATURAL)
list(POP_BACK JAXRNN_ARCHS newest)
list(TRANSFORM JAXRNN_ARCHS APPEND "-real")
list(APPEND JAXRNN_ARCHS ${newest})

add_library(cuda_kernels OBJECT ${gpu_sources} ${tensor_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${JAXRNN_ARCHS}"
                                              CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
target_link_libraries(cuda_kernels PRIVATE warnings)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE cuda_kernels)
