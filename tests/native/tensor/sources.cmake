# What check_tensor is made of, for a GPU or the emulated one: `tensor_sources` are in CUDA, and
# `host_sources` are not.

set(CMAKE_CXX_STANDARD 17)
set(NATIVE "${CMAKE_CURRENT_LIST_DIR}/../../../native")
include("${NATIVE}/../cmake/units.cmake")

find_tensor_sources(tensor_sources)
list(APPEND tensor_sources "${NATIVE}/gpu/device_query.cu")
set(host_sources "${CMAKE_CURRENT_LIST_DIR}/check_tensor.cc" "${NATIVE}/plan/tensor_cost.cc"
                 "${NATIVE}/plan/tensor_plan.cc")
