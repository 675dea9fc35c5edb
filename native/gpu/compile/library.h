// A vendor's shared library, opened at run time so that the module imports without it.
#pragma once

#include <dlfcn.h>

#include <string>

#include "program/failure.h"

namespace jaxrnn::gpu {

// It is never closed.
class Library {
 public:
  explicit Library(const std::string& name)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
    if (!handle_) failure = dlerror();
  }

  // Null if there is no such function.
  template <class Function>
  void find(Function*& function, const std::string& symbol) const {
    function = handle_ ? reinterpret_cast<Function*>(dlsym(handle_, symbol.c_str())) : nullptr;
  }

  template <class Function>
  void require(Function*& function, const std::string& symbol) {
    find(function, symbol);
    if (!function && !failure) failure = name_ + " is too old: it has no " + symbol;
  }

  Failure failure;  // the first

 private:
  std::string name_;
  void* handle_;
};

}  // namespace jaxrnn::gpu

// For a list of F(name, parameters...), of functions that return a status.
#define JAXRNN_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
#define JAXRNN_REQUIRE(name, ...) library.require(name, #name);
#define JAXRNN_FIND(name, ...) library.find(name, #name);
