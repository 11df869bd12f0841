// Finds races in one launch of one of our kernels.
//
// Two accesses to a byte race if one is a store and they come from two blocks, or from two warps with no barrier
// between them. Storing the value that is already there is harmless, and Triton relies on that. If the lanes of one
// instruction store different values to one address, PTX lets any of them win: that is counted as an ambiguous store.
//
// Blocks run one after another, and from one barrier to the next so do the warps of a block. So if time counts the
// memory instructions that have run, the time of an earlier access tells who made it. Each byte keeps the time of a
// load and of a store.
#pragma once

#include <span>
#include <unordered_map>

#include "driver/kernels.h"
#include "ptx/code.h"

class RaceDetector {
 public:
  RaceDetector(const Kernel& kernel, std::span<const u8> shared);

  void begin_block() { block_start_ = next_time(); }
  void begin_phase() { phase_start_ = next_time(); }  // the time between two barriers
  void begin_turn(int warp);
  void begin_instruction(const Instruction& instruction);

  // Notes a load. An access is aligned to its size, which is at most 64 bytes.
  void load(const u8* place, int bytes) {
    if (enabled_) watch_load(place, bytes);
  }

  // Notes a store, and makes it.
  void store(u8* place, const u8* data, int bytes) {
    if (enabled_ && memcmp(place, data, bytes) != 0) watch_store(place, bytes);
    memcpy(place, data, bytes);
  }

 private:
  using Time = u32;  // 0 is never
  static constexpr int PAGE_BYTES = 256;

  struct Page {
    Time loaded[PAGE_BYTES] = {};
    Time stored[PAGE_BYTES] = {};
  };

  // What is known of the bytes from some place on.
  struct History {
    Time* loaded;
    Time* stored;
    bool is_shared;
  };

  struct Access {
    const Instruction* instruction;
    int warp;
  };

  Time now() const { return accesses_.size() - 1; }
  Time next_time() const { return accesses_.size(); }
  bool is_unordered(Time earlier, bool is_shared) const;
  History history_of(const u8* place);
  void watch_load(const u8* place, int bytes);
  void watch_store(const u8* place, int bytes);
  std::string describe(Time time) const;
  void note_ambiguous_store() const;
  void report(Time earlier, bool is_shared);

  const Kernel& kernel_;
  bool enabled_;  // until the first race, which is the only one reported
  std::span<const u8> shared_;
  std::vector<Page> shared_pages_;
  std::unordered_map<u64, Page> global_pages_;
  std::pair<u64, Page*> recent_page_{};
  std::vector<Access> accesses_{1};  // by time
  Time block_start_ = 1;
  Time phase_start_ = 1;
  Time turn_start_ = 1;
  int warp_ = 0;
};
