// The FFI handlers of one extension module. Each handler's source file lists its own.
#pragma once

#include <initializer_list>
#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace jaxrnn {

// The stages of one custom call. XLA runs `instantiate` when it compiles a program, but not when it
// loads a compiled one. In each run, it calls every `initialize` before anything executes, also for
// calls inside a command buffer, whose `execute` it calls only to capture them.
struct Stages {
  Stages(XLA_FFI_Handler* execute, XLA_FFI_Handler* initialize = nullptr,
         XLA_FFI_Handler* instantiate = nullptr)
      : execute(execute), initialize(initialize), instantiate(instantiate) {}

  XLA_FFI_Handler *execute, *initialize, *instantiate;
};

// Adds handlers to the module while it loads: `const Targets targets{{"jaxrnn_x", handler}};`
class Targets {
 public:
  using Table = std::map<std::string, Stages>;

  Targets(std::initializer_list<Table::value_type> entries) { table().insert(entries); }

  static Table& table() {
    static Table entries;
    return entries;
  }
};

}  // namespace jaxrnn
