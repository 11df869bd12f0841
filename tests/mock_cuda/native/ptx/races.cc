// The race detector. Its method is described in races.h.
#include "ptx/races.h"

// XLA's own kernels are not watched: they are not ours to fix, and some order their blocks with atomics.
RaceDetector::RaceDetector(const Kernel& kernel, std::span<const u8> shared)
    : kernel_(kernel),
      enabled_(kernel.ours),
      shared_(shared),
      shared_pages_(enabled_ ? shared.size() / PAGE_BYTES + 1 : 0) {}

void RaceDetector::begin_turn(int warp) {
  warp_ = warp;
  turn_start_ = next_time();
}

void RaceDetector::begin_instruction(const Instruction& instruction) {
  if (enabled_) accesses_.push_back({&instruction, warp_});
}

// Whether nothing orders an earlier access before what this warp does now. It has no branch, so that its loops
// vectorise.
inline bool RaceDetector::is_unordered(Time earlier, bool is_shared) const {
  bool by_other_warp = (phase_start_ <= earlier) & (earlier < turn_start_);
  bool by_other_block = (0 < earlier) & (earlier < block_start_);
  return by_other_warp | (by_other_block & !is_shared);
}

inline RaceDetector::History RaceDetector::history_of(const u8* place) {
  u64 offset = address_of(place) - address_of(shared_.data());
  if (offset < shared_.size()) {
    Page& page = shared_pages_[offset / PAGE_BYTES];
    return {page.loaded + offset % PAGE_BYTES, page.stored + offset % PAGE_BYTES, true};
  }
  u64 page_number = address_of(place) / PAGE_BYTES;
  if (recent_page_.first != page_number) recent_page_ = {page_number, &global_pages_[page_number]};
  Page& page = *recent_page_.second;
  offset = address_of(place) % PAGE_BYTES;
  return {page.loaded + offset, page.stored + offset, false};
}

void RaceDetector::watch_load(const u8* place, int bytes) {
  auto [loaded, stored, is_shared] = history_of(place);
  Time time = now();
  Time rival = 0;
#pragma omp simd reduction(max : rival)
  for (int byte = 0; byte < bytes; byte++) {
    rival = std::max(rival, is_unordered(stored[byte], is_shared) ? stored[byte] : 0);
    // Another's load is kept, since it races with every store that this one would race with, and with our own.
    loaded[byte] = is_unordered(loaded[byte], is_shared) ? loaded[byte] : time;
  }
  if (rival) report(rival, is_shared);
}

void RaceDetector::watch_store(const u8* place, int bytes) {
  auto [loaded, stored, is_shared] = history_of(place);
  Time time = now();
  // Triton repeats a value in lanes and warps that have no part of their own, and all of them store it to shared
  // memory.
  bool by_this_instruction = accesses_[stored[0]].instruction == accesses_[time].instruction;
  bool is_repeated = stored[0] == time || (is_shared && by_this_instruction && is_unordered(stored[0], is_shared));
  if (is_repeated) note_ambiguous_store();
  Time rival = 0;
#pragma omp simd reduction(max : rival)
  for (int byte = 0; byte < bytes; byte++) {
    rival = std::max(rival, is_unordered(stored[byte], is_shared) & !is_repeated ? stored[byte] : 0);
    rival = std::max(rival, is_unordered(loaded[byte], is_shared) ? loaded[byte] : 0);
    stored[byte] = time;
  }
  if (rival) report(rival, is_shared);
}

std::string RaceDetector::describe(Time time) const {
  auto [instruction, warp] = accesses_[time];
  const char* block = time < block_start_ ? " of another block" : "";
  return kernel_.code->describe(*instruction) + format(" in warp %d%s", warp, block);
}

void RaceDetector::note_ambiguous_store() const {
  count("ambiguous_stores " + kernel_.name);
  trace("ambiguous_store " + describe(now()));
}

void RaceDetector::report(Time earlier, bool is_shared) {
  std::string memory = is_shared ? "shared" : "global";
  report_race(kernel_.name + ": race in " + memory + " memory between " + describe(earlier) + " and " +
              describe(now()));
  enabled_ = false;
}
