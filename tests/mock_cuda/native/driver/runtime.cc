// Stands in for libcudart, through which the plugin registers and launches the kernels that are compiled into it.
#include <cuda_runtime_api.h>

#include <unordered_map>

#include "driver/builtins.h"

namespace {

// By the address of the host function that launches each.
auto& registered = *new std::unordered_map<const void*, Kernel>;

// What stands between <<< and >>>.
struct CallConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  CUstream stream;
};

thread_local CallConfiguration pushed;

Kernel* kernel_of(const void* host_function) {
  DeviceLock lock;
  return &registered.at(host_function);
}

// The runtime numbers its errors as the driver does.
cudaError_t from_driver(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace

extern "C" {

// What the code that nvcc generates calls.

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name) {
  DeviceLock lock;
  registered[host_function] = builtin_kernel(name);
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream stream) {
  pushed = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, CUstream* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(Kernel** kernel, const void* host_function) {
  return cudaGetFuncBySymbol(kernel, host_function);
}

cudaError_t __cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               CUstream stream) {
  return from_driver(cuLaunchKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes, stream,
                                    arguments, nullptr));
}

// The public functions.

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* kernel, const void* host_function) {
  *kernel = kernel_of(host_function);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* host_function, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return __cudaLaunchKernel(kernel_of(host_function), grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* host_function, void** arguments) {
  return cudaLaunchKernel(host_function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

// CUB asks this and the occupancy, to size its scratch space.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // The caller's structure may be of an older version, and so shorter.
  memset(attributes, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  attributes->ptxVersion = card().arch;
  attributes->binaryVersion = card().arch;
  attributes->maxThreadsPerBlock = MAX_BLOCK_THREADS;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(static_cast<CUdevice_attribute>(attribute));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return from_driver(cuMemsetD8Async(address_of(to), value, bytes, stream));
}

cudaError_t cudaRuntimeGetVersion(int* version) { return from_driver(cuDriverGetVersion(version)); }
cudaError_t cudaDriverGetVersion(int* version) { return from_driver(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* devices) { return from_driver(cuDeviceGetCount(devices)); }
cudaError_t cudaGetDevice(int* device) { return from_driver(cuCtxGetDevice(device)); }
cudaError_t cudaSetDevice(int) { return from_driver(cuCtxSetCurrent(the_context())); }
cudaError_t cudaFree(void* pointer) { return from_driver(cuMemFree(address_of(pointer))); }
cudaError_t cudaDeviceSynchronize() { return from_driver(cuCtxSynchronize()); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "not in the mock"; }
const char* cudaGetErrorName(cudaError_t) { return "not in the mock"; }

}  // extern "C"
