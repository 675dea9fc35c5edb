// A buffer of any of the four dtypes or of truth values, read and written as float64. Its
// allocation has no slack, so AddressSanitizer sees any access past its end.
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
  Array(Dtype dtype, int64_t size) : Array(dtype, size_of(dtype), size) {}
  Array() : Array(Dtype::kFloat64, 0) {}

  static Array truths(int64_t size) { return {Dtype::kFloat64, 1, size}; }

  Array(Dtype dtype, int64_t size, double scale, std::mt19937& random) : Array(dtype, size) {
    for (int64_t i = 0; i < size; ++i) draw(i, scale, random);
  }

  void draw(int64_t i, double scale, std::mt19937& random) {
    set(i, item_ == 1 ? random() % 4 == 0 : std::uniform_real_distribution(-scale, scale)(random));
  }

  void* data() { return bytes_.empty() ? nullptr : bytes_.data(); }
  int64_t size() const { return bytes_.size() / item_; }
  size_t bytes() const { return bytes_.size(); }
  size_t item_bytes() const { return item_; }
  bool same_bits(const Array& other) const { return bytes_ == other.bytes_; }

  void poison(int64_t first, int64_t count, int byte = 0xff) {
    if (data()) std::memset(&bytes_[first * item_], byte, count * item_);
  }

  // An empty array stands for zeros.
  double operator[](int64_t i) const {
    if (bytes_.empty()) return 0;
    if (item_ == 1) return bytes_[i];
    if (dtype_ == Dtype::kFloat64) return read<double>(i);
    if (dtype_ == Dtype::kFloat32) return read<float>(i);
    const int bits = read<uint16_t>(i), exponent = (bits & 0x7fff) >> mantissa();
    if (exponent == 2 * bias() + 1) return NAN;
    const int digits = bits % (1 << mantissa()) + (exponent ? 1 << mantissa() : 0);
    return std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - bias() - mantissa());
  }

  void set(int64_t i, double value) {
    if (item_ == 1) return write<uint8_t>(i, value);
    if (dtype_ == Dtype::kFloat64) return write<double>(i, value);
    if (dtype_ == Dtype::kFloat32) return write<float>(i, value);
    const int exponent = std::max(std::ilogb(value), 1 - bias());
    const int digits = std::ldexp(std::abs(value), mantissa() - exponent);
    write<uint16_t>(i, (value < 0) << 15 | (((exponent + bias() - 1) << mantissa()) + digits));
  }

 private:
  Array(Dtype dtype, int item, int64_t size)
      : dtype_(dtype), item_(item), bytes_(size * item, 0xff) {}

  int mantissa() const { return dtype_ == Dtype::kFloat16 ? 10 : 7; }
  int bias() const { return dtype_ == Dtype::kFloat16 ? 15 : 127; }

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
  int item_;  // in bytes
  std::vector<uint8_t> bytes_;
};

// With a `width`, each run of that many numbers counts alike, whatever its magnitude. Its numbers
// are first divided by the `scales`, which repeat.
inline double relative_error(const Array& result, const Array& expected, int64_t width = 0,
                             const std::vector<double>& scales = {1}) {
  if (!width) width = expected.size();
  double sum = 0, runs = 0;
  for (int64_t first = 0; first < expected.size(); first += width) {
    double error = 0, size = 0;
    for (int64_t i = first; i < first + width; ++i) {
      const double scale = scales[(i - first) % scales.size()];
      error += std::pow((result[i] - expected[i]) / scale, 2);
      size += std::pow(expected[i] / scale, 2);
    }
    if (error != 0) sum += error / size;
    runs += size != 0;
  }
  return sum == 0 ? 0 : std::sqrt(sum / runs);
}

// The accuracy that the layers promise. Unless it is exact, float32 is TF32-class.
inline double tolerance_of(jaxrnn::Dtype dtype, bool exact = true) {
  const double tolerances[] = {1.5e-3, 1e-2, exact ? 1e-5 : 1e-3, 1e-12};
  return tolerances[static_cast<int>(dtype)];
}
