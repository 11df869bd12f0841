// A parallel loop for kernels that last tens of microseconds, which is less than waking a sleeping thread takes.
//
// So workers spin for a moment between kernels. Each thread starts on its own run of consecutive items, which keeps its
// reads sequential, and then takes what is left of the others'. The caller never waits for a worker to arrive.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "native/ffi.h"

class Team {
 public:
  static Team& get() {
    static Team* team = new Team;  // never destroyed: its workers outlive the program's destructors
    return *team;
  }

  int size() const { return size_; }

  // Before any kernel runs; only the first call counts. Returns how many threads the system allowed.
  int start(int threads) {
    std::lock_guard lock(mutex_);
    if (size_) return size_;
    shares_ = std::vector<Share>(threads);
    try {
      for (size_ = 1; size_ < threads; size_++) std::thread([this, member = size_] { serve(member); }).detach();
    } catch (const std::system_error&) {
    }
    return size_;
  }

  // Calls body(item) for each item below `count`. While one caller has the team, any other works alone.
  template <class Body>
  void run(int64_t count, const Body& body) {
    run(count, [](const void* body, int64_t item) { (*static_cast<const Body*>(body))(item); }, &body);
  }

 private:
  using Function = void (*)(const void*, int64_t);
  static constexpr std::chrono::microseconds SPIN{500};

  struct alignas(128) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void run(int64_t count, Function function, const void* body) {
    if (count < 2 || size() < 2 || taken_.exchange(true)) {
      for (int64_t item = 0; item < count; item++) function(body, item);
      return;
    }
    function_ = function, body_ = body;
    std::fegetenv(&environment_);
    for (int member = 0; member < size(); member++) {
      shares_[member].next.store(count * member / size(), std::memory_order_relaxed);
      shares_[member].end = count * (member + 1) / size();
    }
    open_ = loops_ + 1;
    loops_++;
    if (sleepers_) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    open_ = 0;
    for (int turn = 1; inside_; turn++) relax(turn);
    taken_ = false;
  }

  void work(int member) {
    for (int step = 0; step < size(); step++) {
      Share& share = shares_[(member + step) % size()];
      for (int64_t item; share.next < share.end && (item = share.next++) < share.end;) function_(body_, item);
    }
  }

  void serve(int member) {
    for (uint64_t seen = 0;;) {
      seen = await_loop(seen);
      // The caller closes the loop and then reads `inside_`; this does the reverse, so one of them sees the other.
      inside_++;
      if (open_ == seen) {
        std::fesetenv(&environment_);  // XLA flushes subnormals, and a result must not depend on its thread
        work(member);
      }
      inside_--;
    }
  }

  uint64_t await_loop(uint64_t seen) {
    auto deadline = std::chrono::steady_clock::now() + SPIN;
    for (int turn = 1; loops_ == seen; turn++) {
      if (relax(turn) && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [&] { return loops_ != seen; });
        sleepers_--;
      }
    }
    return loops_;
  }

  // Now and then gives the core to any thread that wants it, such as XLA's own, and says so.
  static bool relax(int turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (turn % 64 == 0) std::this_thread::yield();
    return turn % 64 == 0;
  }

  int size_ = 0;
  std::vector<Share> shares_;
  Function function_;
  const void* body_;
  std::fenv_t environment_;
  std::atomic<uint64_t> loops_{0}, open_{0};  // how many have begun; the number of the one that may be joined, or 0
  std::atomic<int> inside_{0}, sleepers_{0};
  std::atomic<bool> taken_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// At least `count` floats for the calling thread, aligned for vectors and valid until it asks again.
inline float* scratch(int64_t count) {
  thread_local std::vector<Floats> space;
  if (int64_t(space.size()) * LANES < count) space.resize(ceil_div(count, LANES));
  return reinterpret_cast<float*>(space.data());
}
