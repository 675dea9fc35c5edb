// A table that is filled on demand, from any thread.
#pragma once

#include <map>
#include <mutex>
#include <utility>

#include "program/failure.h"

namespace jaxrnn::gpu {

// No lock is held while a value is made: the driver may then wait for a kernel, which waits in a
// collective for another device's thread. If two threads race, the first value stays.
template <class Key, class Value>
class Memo {
 public:
  // `make(Value&)` returns a Failure, which is not remembered. Values never move.
  template <class Make>
  Failure get(const Key& key, const Value*& value, Make make) {
    std::unique_lock lock(mutex_);
    auto entry = values_.find(key);
    if (entry == values_.end()) {
      lock.unlock();
      Value made{};
      if (Failure failure = make(made)) return failure;
      lock.lock();
      entry = values_.emplace(key, std::move(made)).first;
    }
    value = &entry->second;
    return {};
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace jaxrnn::gpu
