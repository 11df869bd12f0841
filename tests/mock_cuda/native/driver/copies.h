// Copies and fills, as work for a stream or a graph.
#pragma once

#include "driver/device.h"

Work copy_on_device(u64 to, u64 from, u64 bytes);

// Writes the low `element_bytes` of `value` to each element.
Work fill(u64 to, u32 value, int element_bytes, u64 elements);
