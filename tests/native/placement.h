// Where a back end finds a check's arrays.
#pragma once

#include <cstddef>

namespace jaxrnn {

// This one leaves them on the host. Another copies them in `place`, and back in `fetch`.
struct Memory {
  virtual ~Memory() = default;
  virtual void* place(void* data, size_t /*bytes*/) { return data; }
  virtual void fetch() {}
};

}  // namespace jaxrnn
