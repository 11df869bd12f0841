// Turns addresses into pointers, or into faults.
#include "ptx/memories.h"

namespace {

size_t shared_end(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  if (launch.dynamic_shared_bytes == 0) return SHARED_START + kernel.static_shared_bytes;
  return kernel.code->dynamic_shared_start + launch.dynamic_shared_bytes;
}

// XLA's kernels may load a whole vector for the last few elements of an array. Ours get exact bounds.
u64 granule_bytes(const Launch& launch) { return launch.kernel->ours ? 1 : 16; }

Space space_of(u64 generic_address) {
  u64 window = generic_address >> 56 << 56;
  if (window == SHARED_WINDOW) return Space::SHARED;
  return window == LOCAL_WINDOW ? Space::LOCAL : Space::GLOBAL;
}

// Says how far past an allocation the access is, since a small overrun is the usual mistake.
[[noreturn]] void fail_out_of_bounds(u64 address, int bytes) {
  std::string message = format("%d bytes at %#lx are out of bounds", bytes, address);
  for (u64 distance = 0; distance < 4096; distance++) {
    Span before = allocation_at(address - distance);
    if (!before.end) continue;
    message +=
        format(": they start at byte %lu of an allocation of %lu", address - before.begin, before.end - before.begin);
    break;
  }
  throw Fault{message};
}

}  // namespace

Memories::Memories(const Launch& launch)
    : arguments_(launch.arguments),
      shared_(shared_end(launch)),
      granule_bytes_(granule_bytes(launch)),
      races(*launch.kernel, shared_) {}

void Memories::begin_block() { memset(shared_.data(), 0xff, shared_.size()); }

Lanes<u8*> Memories::locate(Space space, const Lanes<u64>& addresses, int bytes, Warp& warp, Mask mask) {
  Lanes<u8*> places;
  for (int lane : LanesOf{mask}) {
    u64 address = addresses[lane];
    if (address & (bytes - 1)) throw Fault{format("%d bytes at %#lx are misaligned", bytes, address)};
    switch (space == Space::GENERIC ? space_of(address) : space) {
      case Space::SHARED:
        places[lane] = locate_shared(address, bytes);
        break;
      case Space::LOCAL:
        places[lane] = locate_local(address, bytes, warp, lane);
        break;
      case Space::PARAMETER:
        places[lane] = locate_parameter(address, bytes);
        break;
      default:
        places[lane] = locate_global(address, bytes);
    }
  }
  return places;
}

u8* Memories::locate_shared(u32 address, int bytes) {
  if (Span{SHARED_START, shared_.size()}.holds(address, bytes)) return &shared_[address];
  throw Fault{format("%d bytes at %d are out of bounds: shared memory has %zu", bytes, address - SHARED_START,
                     shared_.size() - SHARED_START)};
}

u8* Memories::locate_global(u64 address, int bytes) {
  if (!recent_.holds(address, bytes)) {
    recent_ = allocation_at(address);
    recent_.end = round_up(recent_.end, granule_bytes_);
    if (!recent_.holds(address, bytes)) fail_out_of_bounds(address, bytes);
  }
  return pointer_to(address);
}

u8* Memories::locate_local(u32 address, int bytes, Warp& warp, int lane) {
  u64 lane_bytes = warp.local.size() / WARP_SIZE;
  if (Span{0, lane_bytes}.holds(address, bytes)) return &warp.local[lane * lane_bytes + address];
  throw Fault{format("%d bytes at %u are out of bounds: local memory has %lu", bytes, address, lane_bytes)};
}

u8* Memories::locate_parameter(u64 offset, int bytes) {
  if (Span{0, arguments_.size()}.holds(offset, bytes)) return &arguments_[offset];
  throw Fault{format("%d bytes at %lu are out of bounds: the arguments have %zu", bytes, offset, arguments_.size())};
}
