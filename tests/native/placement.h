// Where a back end finds a check's arrays.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "array.h"

namespace jaxrnn {

// This one leaves them on the host. Another copies them in `place`, and back in `fetch`.
struct Memory {
  virtual ~Memory() = default;
  // For a workspace, which always has an allocation of its own.
  virtual void* place(void* data, size_t /*bytes*/) { return data; }
  // For an operand or a result, whose elements have `item` bytes.
  virtual void* place_items(void* data, size_t bytes, size_t /*item*/) {
    return place(data, bytes);
  }
  virtual void fetch() {}

  void* place_array(Array& a) { return place_items(a.data(), a.bytes(), a.item_bytes()); }
  template <class T>
  T* place_array(std::vector<T>& v) {
    return static_cast<T*>(place_items(v.data(), v.size() * sizeof(T), sizeof(T)));
  }
};

// Places each operand and result one element into a larger array in another memory, as XLA may pass
// the slice `whole[1:]`.
class SlicedMemory : public Memory {
 public:
  explicit SlicedMemory(Memory& base) : base_(base) {}

  void* place(void* data, size_t bytes) override { return base_.place(data, bytes); }

  void* place_items(void* data, size_t bytes, size_t item) override {
    if (bytes == 0) return nullptr;
    Slice& slice = slices_.emplace_back(
        Slice{static_cast<uint8_t*>(data), item, std::vector<uint8_t>(item + bytes, kUntouched)});
    std::copy_n(slice.home, bytes, slice.whole.begin() + item);
    return static_cast<uint8_t*>(base_.place(slice.whole.data(), slice.whole.size())) + item;
  }

  void fetch() override {
    base_.fetch();
    for (const auto& [home, item, whole] : slices_) {
      if (std::count(whole.begin(), whole.begin() + item, kUntouched) != std::ptrdiff_t(item))
        throw std::runtime_error("a kernel wrote before the start of a slice");
      std::copy(whole.begin() + item, whole.end(), home);
    }
    slices_.clear();
  }

 private:
  static constexpr uint8_t kUntouched = 0xff;  // NaN in every type, so a read of it shows too

  struct Slice {
    uint8_t* home;
    size_t item;
    std::vector<uint8_t> whole;
  };

  Memory& base_;
  std::vector<Slice> slices_;
};

}  // namespace jaxrnn
