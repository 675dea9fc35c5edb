# What the checks are made of, for a GPU or the emulated one. `*_kernels` are in CUDA, and `*_host`
# are not.

set(CMAKE_CXX_STANDARD 17)
set(NATIVE "${CMAKE_CURRENT_LIST_DIR}/../../../native")
include("${NATIVE}/../cmake/units.cmake")

find_tensor_sources(tensor_kernels)
list(APPEND tensor_kernels "${NATIVE}/gpu/device_query.cu")
set(tensor_host "${CMAKE_CURRENT_LIST_DIR}/check_tensor.cc" "${NATIVE}/plan/tensor_cost.cc"
                "${NATIVE}/plan/tensor_plan.cc")

include("${NATIVE}/../cmake/portable.cmake")
set(portable_kernels ${gpu_sources} "${NATIVE}/gpu/portable/launch.cu")
set(portable_host "${CMAKE_CURRENT_LIST_DIR}/check_portable.cc" "${NATIVE}/plan/portable_plan.cc")
