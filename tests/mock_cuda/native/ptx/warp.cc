// Reads and writes registers.
#include "ptx/warp.h"

namespace {

template <class Word>
Lanes<Word>& as_lanes(RegisterRow& first_row) {
  return reinterpret_cast<Lanes<Word>&>(first_row);
}

template <class Word, class T>
void store(Lanes<Word>& __restrict target, const Lanes<T>& __restrict values, Mask mask) {
  if (mask == ALL_LANES) {
    for (int lane = 0; lane < WARP_SIZE; lane++) target[lane] = values[lane];
  } else {
    for (int lane : LanesOf{mask}) target[lane] = values[lane];
  }
}

}  // namespace

template <class T>
Lanes<T> Warp::read(Value value) const {
  if (value.kind == Value::NARROW) return cast_lanes<T>(as_lanes<u32>(registers[value.number]));
  if (value.kind == Value::WIDE) return cast_lanes<T>(as_lanes<u64>(registers[value.number]));
  return broadcast<T>(value.number);
}

template <class T>
void Warp::write(Value target, const Lanes<T>& values, Mask mask) {
  if (target.kind == Value::NARROW) return store(as_lanes<u32>(registers[target.number]), values, mask);
  if (target.kind == Value::WIDE) return store(as_lanes<u64>(registers[target.number]), values, mask);
  throw Fault{"a constant cannot be written"};
}

template Lanes<u16> Warp::read(Value) const;
template Lanes<i16> Warp::read(Value) const;
template Lanes<u32> Warp::read(Value) const;
template Lanes<i32> Warp::read(Value) const;
template Lanes<u64> Warp::read(Value) const;
template Lanes<i64> Warp::read(Value) const;
template void Warp::write(Value, const Lanes<u16>&, Mask);
template void Warp::write(Value, const Lanes<i16>&, Mask);
template void Warp::write(Value, const Lanes<u32>&, Mask);
template void Warp::write(Value, const Lanes<i32>&, Mask);
template void Warp::write(Value, const Lanes<u64>&, Mask);
template void Warp::write(Value, const Lanes<i64>&, Mask);
