// Decides which threads run when.
//
// Blocks run one after another. The warps of a block take turns, each running until it is at a barrier. Within a warp,
// the lanes that are furthest behind run first, which brings lanes that took different branches together again.
#include "ptx/machine.h"

#include <climits>

#include "ptx/step.h"

namespace {

// The `turn`th of `count` things to run.
u64 in_order(u64 turn, u64 count) { return settings().reverse ? count - 1 - turn : turn; }

Extent coordinates(u64 index, Extent extent) {
  u64 row = index / extent.x;
  return {static_cast<u32>(index % extent.x), static_cast<u32>(row % extent.y), static_cast<u32>(row / extent.y)};
}

void move_lanes(Warp& warp, Mask lanes, int target) {
  for (int lane : LanesOf{lanes}) warp.next[lane] = target;
}

// The first instruction, from `least` on, that any of the lanes is at.
int earliest(const Warp& warp, Mask lanes, int least = 0) {
  int result = INT_MAX;
  for (int lane : LanesOf{lanes}) {
    if (warp.next[lane] >= least) result = std::min(result, warp.next[lane]);
  }
  return result;
}

Mask lanes_at(const Warp& warp, int position) {
  return to_mask(each_lane([position](int next) -> u32 { return next == position; }, warp.next));
}

// The lanes that must be at an instruction together.
Mask members_of(const Step& step) {
  switch (step.instruction.operation.members) {
    case Operation::WHOLE_WARP:
      return ALL_LANES;
    case Operation::LAST_OPERAND:
      return step.read_uniform<u32>(step.operand_count() - 1);
    default:
      return 0;
  }
}

// Takes the step's lanes wherever the instruction sends them. `following` is the instruction after it.
void transfer_control(const Step& step, int following) {
  Warp& warp = step.warp;
  switch (step.instruction.operation.flow) {
    case Operation::CALL:
      step.write(broadcast(following));
      [[fallthrough]];
    case Operation::BRANCH:
      move_lanes(warp, step.mask, step.instruction.target);
      break;
    case Operation::RETURN:
      for (int lane : LanesOf{step.mask}) warp.next[lane] = step.read<i32>(0)[lane];
      break;
    case Operation::BARRIER:
      warp.at_barrier |= step.mask;
      break;
    default:
      warp.alive &= ~step.mask;
  }
}

class Machine {
 public:
  explicit Machine(const Launch& launch)
      : launch_(launch),
        code_(*launch.kernel->code),
        memories_(launch),
        warps_(round_up(launch.block.volume(), WARP_SIZE) / WARP_SIZE) {
    static auto& registers = *new std::vector<RegisterRow>;  // kept between launches, since it is large
    registers.resize(std::max(registers.size(), warps_.size() * code_.register_rows));
    for (size_t index = 0; index < warps_.size(); index++) {
      Warp& warp = warps_[index];
      warp.index = index;
      warp.registers = &registers[index * code_.register_rows];
      warp.local.resize(WARP_SIZE * code_.local_bytes);
      set_thread_registers(warp);
    }
  }

  void run() {
    u64 blocks = launch_.grid.volume();
    for (u64 turn = 0; turn < blocks; turn++) {
      u64 block = in_order(turn, blocks);
      try {
        run_block(block);
      } catch (const Fault& fault) {
        throw Fault{format("%s, block %lu: ", launch_.kernel->name.c_str(), block) + fault.message};
      }
    }
    count("warp_instructions", executed_);
  }

 private:
  static Lanes<u32>& special_register(Warp& warp, std::string_view name) {
    return warp.registers[std::ranges::find(SPECIAL_REGISTERS, name) - SPECIAL_REGISTERS].lanes;
  }

  // The special registers that are the same in every block.
  void set_thread_registers(Warp& warp) {
    Lanes<Extent> threads;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      threads[lane] = coordinates(warp.index * WARP_SIZE + lane, launch_.block);
      special_register(warp, "%laneid")[lane] = lane;
    }
    special_register(warp, "%warpid").fill(warp.index);
    special_register(warp, "%tid.x") = each_lane([](Extent thread) { return thread.x; }, threads);
    special_register(warp, "%tid.y") = each_lane([](Extent thread) { return thread.y; }, threads);
    special_register(warp, "%tid.z") = each_lane([](Extent thread) { return thread.z; }, threads);
    special_register(warp, "%ntid.x").fill(launch_.block.x);
    special_register(warp, "%ntid.y").fill(launch_.block.y);
    special_register(warp, "%ntid.z").fill(launch_.block.z);
    special_register(warp, "%nctaid.x").fill(launch_.grid.x);
    special_register(warp, "%nctaid.y").fill(launch_.grid.y);
    special_register(warp, "%nctaid.z").fill(launch_.grid.z);
  }

  void restart(Warp& warp, Extent block) {
    special_register(warp, "%ctaid.x").fill(block.x);
    special_register(warp, "%ctaid.y").fill(block.y);
    special_register(warp, "%ctaid.z").fill(block.z);
    warp.alive = first_lanes(launch_.block.volume() - warp.index * WARP_SIZE);
    warp.next.fill(0);
    warp.copy_groups.assign(1, {});
  }

  void run_block(u64 block) {
    memories_.begin_block();
    memories_.races.begin_block();
    for (Warp& warp : warps_) restart(warp, coordinates(block, launch_.grid));
    while (true) {
      memories_.races.begin_phase();
      for (size_t turn = 0; turn < warps_.size(); turn++) run_to_barrier(warps_[in_order(turn, warps_.size())]);
      if (std::ranges::none_of(warps_, &Warp::alive)) return;
      if (launch_.kernel->ours) check_barrier();
    }
  }

  // Triton's barriers are for every thread of the block. XLA lets some threads leave before one.
  void check_barrier() const {
    int position = warps_[0].next[0];
    for (const Warp& warp : warps_) {
      if ((warp.alive & lanes_at(warp, position)) == ALL_LANES) continue;
      throw Fault{"only some threads reach " + code_.describe(code_.instructions[position - 1])};
    }
  }

  void run_to_barrier(Warp& warp) {
    memories_.races.begin_turn(warp.index);
    warp.at_barrier = 0;
    Mask blocked = 0;  // lanes that wait for others of their warp
    while (Mask ready = warp.alive & ~warp.at_barrier) {
      if (ready == blocked) throw Fault{"the lanes of a warp wait for each other at different places"};
      int position = earliest(warp, ready & ~blocked);
      Mask group = ready & lanes_at(warp, position);
      blocked &= ~group;
      try {
        if (!run_group(warp, group, position)) blocked |= group;
      } catch (const Fault& fault) {
        std::string instruction = code_.describe(code_.instructions[position]);
        throw Fault{format("%s in warp %d: ", instruction.c_str(), warp.index) + fault.message};
      }
    }
  }

  // Runs lanes that are all at `position` until they part, stop or catch up with others. False if they must wait for
  // others.
  bool run_group(Warp& warp, Mask group, int& position) {
    Mask others = warp.alive & ~warp.at_barrier & ~group;
    int meeting = earliest(warp, others, position + 1);
    while (position < meeting) {
      const Instruction& instruction = code_.instructions[position];
      const Operation& operation = instruction.operation;
      Mask mask = instruction.guard.values.empty() ? group : group & warp.read_predicate(instruction.guard);
      Step step{instruction, warp, mask, memories_};
      executed_++;
      if (!mask) {
        position++;
      } else if (operation.flow == Operation::BRANCH && mask == group) {
        position = instruction.target;
      } else if (operation.flow != Operation::NEXT) {
        move_lanes(warp, group, position + 1);
        transfer_control(step, position + 1);
        return true;
      } else if (others && (others & members_of(step))) {
        move_lanes(warp, group, position);
        return false;
      } else {
        operation.execute(step);
        position++;
      }
    }
    move_lanes(warp, group, position);
    return true;
  }

  const Launch& launch_;
  const Code& code_;
  Memories memories_;
  std::vector<Warp> warps_;
  i64 executed_ = 0;
};

}  // namespace

void interpret(const Launch& launch) { Machine(launch).run(); }
