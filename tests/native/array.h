// A buffer of any of the four dtypes, read and written as float64. Its allocation has no slack, so
// AddressSanitizer sees any access past its end.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "plan/problem.h"

class Array {
 public:
  using Dtype = jaxrnn::Dtype;

  // Starts as NaN, so that an element that should have been written, or not read, stands out.
  Array(Dtype dtype, int64_t size) : dtype_(dtype), bytes_(size * size_of(dtype), 0xff) {}

  Array(Dtype dtype, int64_t size, double scale, std::mt19937& random) : Array(dtype, size) {
    for (int64_t i = 0; i < size; ++i) draw(i, scale, random);
  }

  void draw(int64_t i, double scale, std::mt19937& random) {
    set(i, std::uniform_real_distribution(-scale, scale)(random));
  }

  void* data() { return bytes_.empty() ? nullptr : bytes_.data(); }
  size_t bytes() const { return bytes_.size(); }
  bool same_bits(const Array& other) const { return bytes_ == other.bytes_; }

  void poison(int64_t first, int64_t count) {
    if (data()) std::memset(&bytes_[first * size_of(dtype_)], 0xff, count * size_of(dtype_));
  }

  // An empty array stands for zeros.
  double operator[](int64_t i) const {
    if (bytes_.empty()) return 0;
    if (dtype_ == Dtype::kFloat64) return read<double>(i);
    if (dtype_ == Dtype::kFloat32) return read<float>(i);
    const int bits = read<uint16_t>(i), exponent = (bits & 0x7fff) >> mantissa();
    if (exponent == 2 * bias() + 1) return NAN;
    const int digits = bits % (1 << mantissa()) + (exponent ? 1 << mantissa() : 0);
    return std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - bias() - mantissa());
  }

 private:
  int mantissa() const { return dtype_ == Dtype::kFloat16 ? 10 : 7; }
  int bias() const { return dtype_ == Dtype::kFloat16 ? 15 : 127; }

  void set(int64_t i, double value) {
    if (dtype_ == Dtype::kFloat64) return write<double>(i, value);
    if (dtype_ == Dtype::kFloat32) return write<float>(i, value);
    const int exponent = std::max(std::ilogb(value), 1 - bias());
    const int digits = std::ldexp(std::abs(value), mantissa() - exponent);
    write<uint16_t>(i, (value < 0) << 15 | (((exponent + bias() - 1) << mantissa()) + digits));
  }

  template <class T>
  T read(int64_t i) const {
    T value;
    std::memcpy(&value, &bytes_[i * sizeof(T)], sizeof(T));
    return value;
  }

  template <class T>
  void write(int64_t i, T value) {
    std::memcpy(&bytes_[i * sizeof(T)], &value, sizeof(T));
  }

  Dtype dtype_;
  std::vector<uint8_t> bytes_;
};

inline double relative_error(const Array& result, const std::vector<double>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(result[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

// The accuracy that the layers promise. Unless it is exact, float32 is TF32-class.
inline double tolerance_of(jaxrnn::Dtype dtype, bool exact = true) {
  const double tolerances[] = {1.5e-3, 1e-2, exact ? 1e-5 : 1e-3, 1e-12};
  return tolerances[static_cast<int>(dtype)];
}
