// Streams. Work is done at once in the calling thread, unless the stream is being captured into a graph.
#pragma once

#include "driver/device.h"

CUresult enqueue(CUstream stream, CUgraphNodeType type, Work work);

bool is_capturing(CUstream stream);

// Advances the made-up clock that events read.
void spend_time(i64 ticks);
