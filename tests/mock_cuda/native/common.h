// What every part of the mock uses.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

// Thrown by work that a GPU could not do, or that the mock cannot.
struct Fault {
  std::string message;
};

// As printf, into a string.
[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

inline u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// Device memory is host memory, so an address on the device is a pointer.
template <class T = u8>
T* pointer_to(u64 address) {
  return reinterpret_cast<T*>(address);
}

inline u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }
