// The FFI handlers of one extension module. Each handler's source file lists its own.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace jaxrnn {

// Adds handlers to the module while it loads: `const Targets targets{{"jaxrnn_x", handler}};`
class Targets {
 public:
  using Table = std::map<std::string, XLA_FFI_Handler*>;

  Targets(std::initializer_list<Table::value_type> entries) { table().insert(entries); }

  static nanobind::dict capsules() {
    nanobind::dict dict;
    for (const auto& [name, handler] : table()) {
      dict[name.c_str()] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    return dict;
  }

 private:
  static Table& table() {
    static Table entries;
    return entries;
  }
};

}  // namespace jaxrnn
