// The driver's allocators: plain, stream-ordered, virtual and pinned.
//
// Fresh memory has every bit set, which reads as NaN or -1. A freed address is never given out again, and an unused
// page follows each allocation, so a stale or stray pointer finds no allocation.
#include "driver/memory.h"

#include <sys/mman.h>

#include <map>

#include "driver/card.h"

namespace {

constexpr u64 PAGE = 4096;
constexpr u64 CONTEXT_BYTES = 520 << 20;  // what a real context takes from the card
constexpr u64 POISONED_BYTES = 64 << 20;  // the rest of an allocation stays untouched, and so costs the host nothing

// Memory of `cuMemCreate`. It is freed with its last handle or mapping.
struct Physical {
  u64 bytes;
  int references = 1;
};

struct Memory {
  std::map<u64, Span> live;  // by first address
  std::map<u64, Physical*> mapped;
  u64 used = CONTEXT_BYTES;
};

Memory& memory = *new Memory;

CUmemoryPool the_pool() { return reinterpret_cast<CUmemoryPool>(&memory); }

u64 reserve_addresses(u64 bytes, u64 alignment = PAGE) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + alignment + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) {
    perror("mock cuda: the host refuses the address space for the card's memory");
    abort();
  }
  return round_up(address_of(start), alignment);
}

Span make_live(u64 address, u64 bytes) {
  DeviceLock lock;
  return memory.live[address] = {address, address + bytes};
}

void poison(u64 address, u64 bytes) { memset(pointer_to(address), 0xff, std::min(bytes, POISONED_BYTES)); }

// Takes bytes from the card's memory, if it has them.
bool charge(u64 bytes) {
  DeviceLock lock;
  if (memory.used + bytes > settings().memory_bytes) {
    count("refused_allocations");
    trace(format("out_of_memory %lu", bytes));
    return false;
  }
  count("allocations");
  trace(format("allocation %lu", bytes));
  memory.used += bytes;
  return true;
}

// Ends the allocation that starts at `address`, and returns its size.
u64 retire(u64 address) {
  u64 bytes = memory.live.at(address).end - address;
  memory.live.erase(address);
  madvise(pointer_to(address), bytes, MADV_DONTNEED);
  return bytes;
}

}  // namespace

Span allocation_at(u64 address) {
  DeviceLock lock;
  auto next = memory.live.upper_bound(address);
  if (next == memory.live.begin()) return {};
  Span before = std::prev(next)->second;
  return address < before.end ? before : Span{};
}

void check_allocated(u64 address, u64 bytes, const char* user) {
  if (bytes == 0 || allocation_at(address).holds(address, bytes)) return;
  throw Fault{format("%s: %lu bytes at %#lx are not in one live allocation", user, bytes, address)};
}

Span allocate_variable(u64 bytes) { return make_live(reserve_addresses(bytes), bytes); }

bool too_large_to_move(u64 bytes) {
  const u64 bytes_a_thread = 64;
  return bytes / bytes_a_thread > settings().skip_over;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = settings().memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  DeviceLock lock;
  *total = settings().memory_bytes;
  *free = *total - memory.used;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (!charge(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reserve_addresses(bytes);
  make_live(*address, bytes);
  poison(*address, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  DeviceLock lock;
  if (!address) return CUDA_SUCCESS;
  if (!memory.live.contains(address)) return refuse(CUDA_ERROR_INVALID_VALUE, "free of what is not allocated");
  memory.used -= retire(address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* begin, size_t* bytes, CUdeviceptr address) {
  Span span = allocation_at(address);
  if (begin) *begin = span.begin;
  if (bytes) *bytes = span.end - span.begin;
  return span.end ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (!allocation_at(address).end) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
    *static_cast<CUcontext*>(value) = the_context();
  } else {
    *static_cast<int*>(value) = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  }
  return CUDA_SUCCESS;
}

// The stream-ordered allocator pools nothing, so each array has exact bounds.

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
  return cuMemAlloc(address, bytes);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice) {
  *pool = the_pool();
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return cuDeviceGetDefaultMemPool(pool, 0); }

CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, void* value) {
  *static_cast<int*>(value) = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAccess(CUmemoryPool, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }
CUresult cuMemPoolDestroy(CUmemoryPool) { return CUDA_SUCCESS; }

// Virtual memory. The contents belong to the mapping, so memory that is mapped twice is not shared.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (!charge(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = address_of(new Physical{bytes});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  DeviceLock lock;
  Physical* physical = pointer_to<Physical>(handle);
  if (--physical->references == 0) {
    memory.used -= physical->bytes;
    delete physical;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment, CUdeviceptr, unsigned long long) {
  *address = reserve_addresses(bytes, std::max(alignment, PAGE));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  munmap(pointer_to(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  DeviceLock lock;
  Physical* physical = pointer_to<Physical>(handle);
  physical->references++;
  memory.mapped[address] = physical;
  make_live(address, bytes);
  poison(address, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t) {
  DeviceLock lock;
  Physical* physical = memory.mapped.at(address);
  memory.mapped.erase(address);
  retire(address);
  return cuMemRelease(address_of(physical));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  DeviceLock lock;
  auto mapping = memory.mapped.find(allocation_at(address_of(pointer)).begin);
  if (mapping == memory.mapped.end()) return CUDA_ERROR_INVALID_VALUE;
  Physical* physical = mapping->second;
  physical->references++;
  *handle = address_of(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

// Pinned host memory, which kernels may use too.

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = pointer_to(make_live(reserve_addresses(bytes), bytes).begin);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
  DeviceLock lock;
  retire(address_of(pointer));
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  *address = address_of(pointer);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void*, size_t, unsigned) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void*) { return CUDA_SUCCESS; }
