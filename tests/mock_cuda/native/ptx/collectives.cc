// Instructions through which the lanes of a warp exchange values.
#include "ptx/step.h"

namespace {

// The lane whose value `lane` gets from a shuffle, or -1 if that is outside its segment of the warp.
int shuffle_source(const Step& step, int lane, u32 selector, u32 bounds) {
  int amount = selector % WARP_SIZE;
  int segment_bits = (bounds >> 8) % WARP_SIZE;
  int segment_start = lane & segment_bits;
  int limit = segment_start | (bounds % WARP_SIZE & ~segment_bits);
  if (step.has("up")) return lane - amount >= limit ? lane - amount : -1;
  int source = segment_start | (amount & ~segment_bits);
  if (step.has("down")) source = lane + amount;
  if (step.has("bfly")) source = lane ^ amount;
  return source <= limit ? source : -1;
}

void shuffle(const Step& step) {
  Lanes<u32> values = step.read<u32>(1);
  Lanes<u32> selectors = step.read<u32>(2);
  Lanes<u32> bounds = step.read<u32>(3);
  Lanes<u32> results;
  Lanes<u32> found;
  for (int lane = 0; lane < WARP_SIZE; lane++) {
    int source = shuffle_source(step, lane, selectors[lane], bounds[lane]);
    found[lane] = source >= 0;
    results[lane] = values[found[lane] ? source : lane];
  }
  step.write(results);
  if (step.element_count(0) == 2) step.write(found, 1);
}

u32 count_votes(const Step& step) {
  Mask ayes = step.read_predicate(1) & step.mask;
  if (step.has("ballot")) return ayes;
  if (step.has("all")) return ayes == step.mask;
  if (step.has("any")) return ayes != 0;
  return ayes == 0 || ayes == step.mask;
}

void vote(const Step& step) { step.write(broadcast(count_votes(step))); }

void elect(const Step& step) {
  int leader = lowest_lane(step.mask);
  step.write(broadcast(leader));
  step.write(from_mask(Mask{1} << leader), 1);
}

void active_mask(const Step& step) { step.write(broadcast(step.mask)); }

constexpr Operation TABLE[] = {
    {"shfl", shuffle, Operation::LAST_OPERAND},
    {"vote", vote, Operation::LAST_OPERAND},
    {"elect", elect, Operation::LAST_OPERAND},
    {"bar.warp.sync", [](const Step&) {}, Operation::LAST_OPERAND},
    {"activemask", active_mask},
};

}  // namespace

const Operations COLLECTIVE_OPERATIONS = TABLE;
