// jaxrnn._cpu
#include <nanobind/nanobind.h>

#include "ffi/targets.h"

NB_MODULE(_cpu, m) { m.def("targets", &jaxrnn::Targets::capsules); }
