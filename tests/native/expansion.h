// sequence_expand and its gradient on any back end, with any counts. Values are small whole
// numbers, so every order of summation gives the same result.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "placement.h"
#include "plan/expansion.h"

namespace jaxrnn {

constexpr Dtype kExpandedTypes[] = {Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat64};

using Expander = std::function<void(const Expansion&, bool gradient)>;

// Says which results are wrong.
std::vector<std::string> check_expansions(Dtype dtype, Memory& memory, const Expander& run);

}  // namespace jaxrnn
