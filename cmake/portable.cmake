# The portable kernels, one unit for each cell.

foreach(cell IN LISTS CELLS)
  generate_unit(gpu_sources "portable_${cell}.cu" "#include \"gpu/portable/kernels.cuh\"
template const void* jaxrnn::gpu::portable_kernel<jaxrnn::${cell}>(const jaxrnn::Problem&,
                                                                   const jaxrnn::PortablePlan&);")
endforeach()
