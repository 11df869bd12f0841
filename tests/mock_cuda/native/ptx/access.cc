// Loads, stores and asynchronous copies.
#include "driver/graphs.h"
#include "ptx/step.h"

namespace {

constexpr int MAX_ELEMENTS = 8;

// `Stored` is the type of an element in memory, and `Held` is what it is extended to.
template <class Stored, class Held>
void load_elements(const Step& step, const Lanes<u8*>& places) {
  for (int element = 0; element < step.element_count(0); element++) {
    Lanes<Held> values;
    for (int lane : LanesOf{step.mask}) values[lane] = reinterpret_cast<const Stored*>(places[lane])[element];
    step.write(values, element);
  }
}

void load(const Step& step) {
  Type type = step.type();
  int bytes = type.bytes() * step.element_count(0);
  Lanes<u8*> places = step.locate(1, bytes);
  if (!step.has("param local")) {
    RaceDetector& races = step.memories.races;
    races.begin_instruction(step.instruction);
    const u8* previous = nullptr;
    for (int lane : LanesOf{step.mask}) {
      if (places[lane] != previous) races.load(places[lane], bytes);  // neighbours often load the same
      previous = places[lane];
    }
  }
  switch (type.bytes()) {
    case 1:
      return type.is_signed() ? load_elements<i8, i32>(step, places) : load_elements<u8, u32>(step, places);
    case 2:
      return type.is_signed() ? load_elements<i16, i32>(step, places) : load_elements<u16, u32>(step, places);
    case 4:
      return type.is_signed() ? load_elements<i32, i32>(step, places) : load_elements<u32, u32>(step, places);
    default:
      return load_elements<u64, u64>(step, places);
  }
}

void store(const Step& step) {
  int element_bytes = step.type().bytes();
  int bytes = element_bytes * step.element_count(1);
  // Each element is written as 8 bytes, of which the next overwrites the surplus.
  Lanes<u8[MAX_ELEMENTS * sizeof(u64)]> data;
  for (int element = 0; element < step.element_count(1); element++) {
    Lanes<u64> values = step.read<u64>(1, element);
    for (int lane : LanesOf{step.mask}) memcpy(data[lane] + element * element_bytes, &values[lane], sizeof(u64));
  }
  Lanes<u8*> places = step.locate(0, bytes);
  if (step.has("local")) {
    for (int lane : LanesOf{step.mask}) memcpy(places[lane], data[lane], bytes);
    return;
  }
  RaceDetector& races = step.memories.races;
  races.begin_instruction(step.instruction);
  for (int lane : LanesOf{step.mask}) races.store(places[lane], data[lane], bytes);
}

// `cp.async` reads its source at once, and writes as late as it may. Until then its target is NaN.
void start_copy(const Step& step) {
  Memories& memories = step.memories;
  int bytes = step.read_uniform<i32>(2);
  Lanes<i32> source_bytes = step.read<i32>(step.operand_count() > 3 ? 3 : 2);  // zeros make up the rest
  Lanes<u8*> targets = memories.locate(Space::SHARED, step.read_address(0), bytes, step.warp, step.mask);
  Lanes<u64> sources = step.read_address(1);
  u8 poison[sizeof PendingCopy::data];
  memset(poison, 0xff, sizeof poison);

  memories.races.begin_instruction(step.instruction);
  for (int lane : LanesOf{step.mask}) {
    PendingCopy copy{.to = targets[lane], .bytes = bytes, .data = {}};
    if (int wanted = std::min(source_bytes[lane], bytes); wanted > 0) {
      if (sources[lane] % bytes) throw Fault{format("%d bytes at %#lx are misaligned", bytes, sources[lane])};
      const u8* source = memories.locate_global(sources[lane], wanted);
      memories.races.load(source, wanted);
      memcpy(copy.data, source, wanted);
    }
    memories.races.store(copy.to, poison, bytes);
    step.warp.copy_groups.back().push_back(copy);
  }
}

// Writes the oldest groups of copies, until at most `left` committed ones remain.
void finish_copies(const Step& step, size_t left) {
  RaceDetector& races = step.memories.races;
  auto& groups = step.warp.copy_groups;
  while (groups.size() - 1 > left) {
    races.begin_instruction(step.instruction);
    for (const PendingCopy& copy : groups.front()) races.store(copy.to, copy.data, copy.bytes);
    groups.pop_front();
  }
}

void copy_asynchronously(const Step& step) {
  if (!step.has("commit_group wait_group wait_all")) return start_copy(step);
  if (step.has("commit_group wait_all")) step.warp.copy_groups.emplace_back();
  if (step.has("wait_group")) finish_copies(step, step.read_uniform<u32>(0));
  if (step.has("wait_all")) finish_copies(step, 0);
}

// The local memory at an operand that is a constant address.
u8* local_at(const Step& step, int operand, int bytes, int lane) {
  return step.memories.locate_local(step.value(operand).number, bytes, step.warp, lane);
}

// Passes an argument or a result of a call.
void copy_local(const Step& step) {
  int bytes = step.value(2).number;
  for (int lane : LanesOf{step.mask}) memcpy(local_at(step, 0, bytes, lane), local_at(step, 1, bytes, lane), bytes);
}

void set_graph_condition(const Step& step) {
  int lane = lowest_lane(step.mask);
  u64 handle = *reinterpret_cast<u64*>(local_at(step, 0, sizeof(u64), lane));
  u32 value = *reinterpret_cast<u32*>(local_at(step, 1, sizeof(u32), lane));
  set_condition(handle, value);
}

constexpr Operation TABLE[] = {
    {"ld", load},
    {"st", store},
    {"cp", copy_asynchronously},
    // These two are not PTX: the compiler emits them for calls.
    {"copy_local", copy_local},
    {"cudaGraphSetConditional", set_graph_condition},
};

}  // namespace

const Operations ACCESS_OPERATIONS = TABLE;
