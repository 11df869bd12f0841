// The device's record, and the functions through which driver.py reads it.
#include "driver/device.h"

#include <sysexits.h>

#include <atomic>
#include <cstdarg>
#include <map>
#include <mutex>
#include <utility>

namespace {

i64 variable(const char* name, i64 otherwise) {
  const char* text = getenv(name);
  return text ? atoll(text) : otherwise;
}

FILE* open_to_append(const char* variable) {
  const char* path = getenv(variable);
  return path ? fopen(path, "a") : nullptr;
}

void write_line(FILE* file, const std::string& line) {
  if (!file) return;
  fprintf(file, "%s\n", line.c_str());
  fflush(file);
}

struct Device {
  Settings settings{
      .arch = static_cast<int>(variable("MOCK_CUDA_ARCH", 90)),
      .memory_bytes = static_cast<u64>(variable("MOCK_CUDA_MEMORY_MIB", 0)) << 20,
      .skip_over = static_cast<u64>(variable("MOCK_CUDA_SKIP_OVER", INT64_MAX)),
      .reverse = variable("MOCK_CUDA_REVERSE", 0) != 0,
  };
  std::recursive_mutex mutex;
  std::map<std::string, i64> counts;
  std::string problems;  // a line each
  std::atomic<CUresult> error = CUDA_SUCCESS;
  FILE* trace = open_to_append("MOCK_CUDA_TRACE");
  int trace_depth = 0;
};

Device& device = *new Device;  // never destroyed: XLA's threads outlive the program's destructors

void report(const char* field, const std::string& message) {
  DeviceLock lock;
  count(field);
  trace("problem " + message);
  device.problems += message + "\n";
  write_line(stderr, "mock cuda: " + message);
  if (FILE* log = open_to_append("MOCK_CUDA_PROBLEM_LOG")) {
    write_line(log, message);
    fclose(log);
  }
}

// A race raises no error in JAX, so a process that never asked about it would otherwise succeed.
[[gnu::destructor]] void fail_if_problems_are_unread() {
  if (device.problems.empty()) return;
  fflush(nullptr);
  _Exit(EX_SOFTWARE);
}

}  // namespace

std::string format(const char* pattern, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

const Settings& settings() { return device.settings; }

DeviceLock::DeviceLock() { device.mutex.lock(); }

DeviceLock::~DeviceLock() { device.mutex.unlock(); }

void count(const std::string& field, i64 amount) {
  DeviceLock lock;
  device.counts[field] += amount;
}

void trace(const std::string& line) {
  if (!device.trace) return;
  DeviceLock lock;
  write_line(device.trace, std::string(2 * device.trace_depth, ' ') + line);
}

TraceIndent::TraceIndent() { device.trace_depth++; }

TraceIndent::~TraceIndent() { device.trace_depth--; }

void report_race(const std::string& message) { report("races", message); }

CUresult refuse(CUresult error, const std::string& message) {
  report("faults", message);
  return error;
}

CUresult perform(const Work& work) {
  DeviceLock lock;
  if (device.error) return device.error;
  try {
    work();
  } catch (const Fault& fault) {
    device.error = refuse(CUDA_ERROR_ILLEGAL_ADDRESS, fault.message);
  }
  return device.error;
}

CUresult sticky_error() { return device.error; }

extern "C" {

// A line for each count, which then starts again from zero.
const char* mock_take_counts() {
  DeviceLock lock;
  static std::string text;
  text.clear();
  for (const auto& [field, total] : std::exchange(device.counts, {})) text += field + format(" %ld\n", total);
  return text.c_str();
}

const char* mock_take_problems() {
  DeviceLock lock;
  static std::string text;
  text = std::exchange(device.problems, "");
  device.error = CUDA_SUCCESS;
  return text.c_str();
}

void mock_set_skip_over(i64 threads) {
  DeviceLock lock;
  device.settings.skip_over = threads;
}

void mock_mark(const char* text) { trace(std::string("# ") + text); }

}  // extern "C"
