# What every check is built on: the planners as `plan`, and the float64 loop and cases as `cases`.

set(CMAKE_CXX_STANDARD 17)
set(CHECKS "${CMAKE_CURRENT_LIST_DIR}")
get_filename_component(NATIVE "${CHECKS}/../../native" ABSOLUTE)
include_directories("${CHECKS}" "${NATIVE}")
add_library(warnings INTERFACE)
target_compile_options(warnings INTERFACE -Wall -Wextra -Werror)

file(GLOB plan_sources CONFIGURE_DEPENDS "${NATIVE}/plan/*.cc" "${NATIVE}/program/*.cc")
add_library(plan STATIC ${plan_sources})
target_link_libraries(plan PRIVATE warnings)

add_library(cases STATIC "${CHECKS}/case.cc" "${CHECKS}/cells.cc" "${CHECKS}/expansion.cc"
                         "${CHECKS}/pass.cc" "${CHECKS}/reference.cc" "${CHECKS}/spread.cc")
set_target_properties(cases PROPERTIES UNITY_BUILD ON)
target_compile_options(cases PRIVATE -O2 -fno-sanitize=all)
target_link_libraries(cases PUBLIC plan warnings)

# The checks that a real GPU and the emulated one share.
file(GLOB gpu_checks CONFIGURE_DEPENDS "${CHECKS}/gpu/check_*.cc" "${CHECKS}/gpu/main.cc")
