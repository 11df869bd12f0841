// A kernel's view of XLA's call. This is XLA's C interface: its C++ wrapper would double the time of the build.
//
// The Python function in front of each kernel checks shapes and types. A kernel checks every index that it reads.
#pragma once

#include <string_view>

#include "native/formats.h"

struct Tensor {
  XLA_FFI_DataType type;
  char* data;
  const int64_t* shape;
  int64_t size;  // 0 stands for an optional argument that was left out

  explicit Tensor(const void* argument) {
    auto* buffer = static_cast<const XLA_FFI_Buffer*>(argument);
    type = buffer->dtype, data = static_cast<char*>(buffer->data), shape = buffer->dims, size = 1;
    for (int axis = 0; axis < buffer->rank; axis++) size *= shape[axis];
  }

  explicit operator bool() const { return size > 0; }
  char* at(int64_t index) const { return data + index * element_bytes(type); }
  float* floats() const { return reinterpret_cast<float*>(data); }
  const int32_t* ints() const { return reinterpret_cast<const int32_t*>(data); }
  int64_t index_below(int64_t limit) const { return std::clamp<int64_t>(*ints(), 0, limit - 1); }  // of a scalar
  void read(int64_t index, int count, float* to) const { read_row(type, at(index), count, to); }
  void write(int64_t index, int count, const float* from) const { write_row(type, at(index), count, from); }

  // Rows of float32 in whole vectors are used where they lie. Any other goes through `space`.
  bool is_plain(int count) const { return type == XLA_FFI_DataType_F32 && count % LANES == 0; }
  float* place(int64_t index, int count, float* space) const { return is_plain(count) ? floats() + index : space; }
  const float* fetch(int64_t index, int count, float* space) const {
    if (!is_plain(count)) read(index, count, space);
    return place(index, count, space);
  }
  void commit(int64_t index, int count, const float* place) const {
    if (!is_plain(count)) write(index, count, place);
  }
};

struct Call {
  const XLA_FFI_CallFrame* frame;

  int64_t inputs() const { return frame->args.size; }
  Tensor input(int index) const { return Tensor(frame->args.args[index]); }
  Tensor output(int index) const { return Tensor(frame->rets.rets[index]); }

  // The input at `index` is a number, which picks one of the inputs after it.
  Tensor chosen(int index) const { return input(index + 1 + input(index).index_below(inputs() - index - 1)); }

  // Integers and flags come as int64, and other numbers as float32.
  template <class T = int64_t>
  T setting(std::string_view name) const {
    for (int i = 0; i < frame->attrs.size; i++) {
      if (name == std::string_view(frame->attrs.names[i]->ptr, frame->attrs.names[i]->len)) {
        return load<T>(static_cast<const XLA_FFI_Scalar*>(frame->attrs.attrs[i])->value);
      }
    }
    return T{};
  }
};

// XLA first calls a handler to ask which version of the interface it was built for.
inline bool answer_version(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
  return true;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

#define KERNEL(name, function)                           \
  EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    if (!answer_version(frame)) function(Call{frame});   \
    return nullptr;                                      \
  }
