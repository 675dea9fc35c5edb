// How host code reports an error.
#pragma once

#include <optional>
#include <string>

namespace jaxrnn {

// A message for the user, or nothing on success.
using Failure = std::optional<std::string>;

}  // namespace jaxrnn
