// Arrays of floating-point numbers whose type is known only at run time.
#pragma once

#include <library_types.h>

#include "formats.h"

struct RealArray {
  u64 address;
  cudaDataType type;

  bool is_supported() const { return type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF; }

  int element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }

  float load(i64 index) const {
    if (type == CUDA_R_32F) return pointer_to<float>(address)[index];
    u16 bits = pointer_to<u16>(address)[index];
    return type == CUDA_R_16F ? from_half(bits) : from_bfloat(bits);
  }

  void store(i64 index, float value) const {
    if (type == CUDA_R_32F) {
      pointer_to<float>(address)[index] = value;
    } else {
      pointer_to<u16>(address)[index] = type == CUDA_R_16F ? to_half(value) : to_bfloat(value);
    }
  }
};
