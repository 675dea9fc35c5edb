// Whether a function that we declare ourselves is called just as the vendor's own declaration is.
#pragma once

#include <type_traits>

// A number of the same size; or a pointer, to something alike unless ours is opaque.
template <class Ours, class Theirs>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) {
    return false;
  } else if constexpr (!std::is_pointer_v<Ours>) {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
           !std::is_floating_point_v<Theirs>;
  } else if constexpr (std::is_void_v<std::remove_pointer_t<Ours>>) {
    return true;
  } else {
    return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  }
}

template <class Result, class... Ours>
struct Signature {
  template <class Status, class... Theirs>
  static constexpr bool like(Status (*)(Theirs...)) {
    return alike<Result, Status>() && (alike<Ours, Theirs>() && ...);
  }
};

#define SAME_ABI(function, ...) static_assert(Signature<int, __VA_ARGS__>::like(&::function));

// A header may redirect a name to a newer symbol, which is then the one to look up.
#define QUOTED(name) #name
#define SAME_FUNCTION(function, ...)                            \
  static_assert(sizeof(#function) == sizeof(QUOTED(function))); \
  SAME_ABI(function, __VA_ARGS__)
