// The state of the one device: its settings, its lock, and the record of what it was asked and what went wrong.
#pragma once

#include <cuda.h>

#include <functional>

#include "common.h"

// Read from the variables that process.py sets.
struct Settings {
  int arch;
  u64 memory_bytes;
  u64 skip_over;  // threads
  bool reverse;
};

const Settings& settings();

// Held by whoever reads or changes the device's state. A thread may take it more than once.
struct DeviceLock {
  DeviceLock();
  ~DeviceLock();
  DeviceLock(const DeviceLock&) = delete;
};

// Adds to a field of `Counts` in driver.py. A field that counts by kernel is followed by a space and the kernel's name.
void count(const std::string& field, i64 amount = 1);

// Writes a line of the trace, if there is one.
void trace(const std::string& line);

// Indents the trace for as long as it lives.
struct TraceIndent {
  TraceIndent();
  ~TraceIndent();
};

void report_race(const std::string& message);

// Reports a fault, and returns `error` for the caller to pass on.
CUresult refuse(CUresult error, const std::string& message);

// Something that the device does: a kernel, a product, a copy or a fill. It may throw a Fault.
using Work = std::function<void()>;

// Does the work now. After a fault no more is done and every call fails, as on a GPU.
CUresult perform(const Work& work);

CUresult sticky_error();
