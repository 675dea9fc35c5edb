# The compilation units that are generated for each cell. This needs neither Python nor XLA.

# CELLS: the C++ types of the cells, from their one list.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${NATIVE}/cells/cells.h")
file(READ "${NATIVE}/cells/cells.h" cells_header)
string(REGEX MATCH "using Cells =[ \n]*std::tuple<([^>]*)>" cells_line "${cells_header}")
string(REGEX MATCHALL "[A-Za-z0-9_]+" CELLS "${CMAKE_MATCH_1}")

# Writes a small source file that instantiates templates, so that they compile in parallel,
# and appends it to the list `sources`.
function(generate_unit sources name content)
  set(path "${PROJECT_BINARY_DIR}/units/${name}")
  file(CONFIGURE OUTPUT "${path}" CONTENT "${content}\n" @ONLY)
  set(${sources} ${${sources}} "${path}" PARENT_SCOPE)
endfunction()

# Sets `result` to the tensor-core kernels and their launcher.
function(find_tensor_sources result)
  file(GLOB found CONFIGURE_DEPENDS "${NATIVE}/gpu/tensor/*.cu")
  foreach(cell IN LISTS CELLS)
    foreach(real Bfloat16 Half float)
      generate_unit(found "tensor_${cell}_${real}.cu" "#include \"gpu/tensor/instantiate.cuh\"
namespace jaxrnn::gpu {
template TensorKernels tensor_kernels<${cell}, ${real}>(bool, int);
}")
    endforeach()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()
