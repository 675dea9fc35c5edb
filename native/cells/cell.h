// What a cell is: one unit's step, as pointwise functions shared by every time loop.
//
// `V` is a number or a SIMD vector of numbers. `M` supplies `sigmoid` and `tanh` for it, so each
// back end picks its own speed and accuracy. A cell declares:
//
//   kName            its name in the FFI attribute `cell`
//   kGates           blocks of H columns in the weights
//   kVectors         per-unit parameters: biases and peepholes
//   kHasC            whether the state has a c beside h
//   kHasExtra        whether `Saved::extra` is used
//   kNeedsH          whether `slopes` reads `Saved::h`
//   kSplitGradient   whether the gradient of h·R differs from that of x·W
//   kRange           how large h can become
//
//   forward<M>(gates, product, vectors, clip, state) -> Saved
//       One step, from x·W and h·R. Updates `state`.
//   slopes<M>(saved, vectors, clip) -> Slopes<V>
//       The step's local derivatives. They do not depend on the incoming gradient, so a loop can
//       compute them while it waits for it.
//   backward(slopes, vectors, d_state, d_vectors) -> Gradient
//       Turns the gradient of the new state into that of the old one, less the share that comes
//       through h·R, and adds to `d_vectors`.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define JAXRNN_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define JAXRNN_INLINE inline __attribute__((always_inline))
#endif

namespace jaxrnn {

enum class Range {
  kUnit,       // |h| <= 1 after any step
  kShrinking,  // |h| <= max(1, |h| before the step)
  kUnbounded,
};

template <class V>
struct State {
  V h, c;
};

// What a step leaves for the backward pass. `gates` are pre-activations without their biases:
// a sigmoid near 1 would lose 1 - f in 16 bits, and a large bias would cost its sum precision.
template <class V, int G>
struct Saved {
  V gates[G];
  V extra;
  V h;  // as the step saw it
};

template <class V, int G>
struct Gradient {
  V gates[G];    // of x·W
  V product[G];  // of h·R
};

}  // namespace jaxrnn
