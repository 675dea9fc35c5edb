// Shared memory by address, its barriers, and the stores and copies that land there later.
#pragma once

#include "emulated/intrinsics.h"

namespace emulation {

// Fails unless all the bytes exist, and the first is aligned.
char* shared_at(uint32_t address, size_t bytes, size_t alignment);

template <class T>
T& shared_at(uint32_t address) {
  return *reinterpret_cast<T*>(shared_at(address, sizeof(T), sizeof(T)));
}

uint32_t address_in_peer(uint32_t address, int peer);

void barrier_init(uint32_t barrier, int arrivals = 1);
void barrier_arrive(uint32_t barrier);
void barrier_expect(uint32_t barrier, int bytes);
bool barrier_passed(uint32_t barrier, uint32_t parity);

void store_async(uint32_t address, const uint4& packet, uint32_t barrier);
void copy_bulk(uint32_t address, const void* pointer, int bytes, uint32_t barrier);
void copy_async(uint32_t address, const void* data, size_t bytes);
void end_copy_group();
void await_copy_groups(size_t pending);
void await_copies();

}  // namespace emulation
