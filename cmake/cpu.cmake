# jaxrnn._cpu

add_extension(_cpu cpu decoding)
file(GLOB cpu_sources CONFIGURE_DEPENDS "${NATIVE}/cpu/*.cc")
target_sources(_cpu PRIVATE ${cpu_sources})
