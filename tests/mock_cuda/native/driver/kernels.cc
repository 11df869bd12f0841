// The driver's functions that describe and launch kernels.
#include "driver/kernels.h"

#include "driver/streams.h"
#include "ptx/machine.h"

namespace {

std::string describe(const Launch& launch) {
  return format("%.200s grid %u,%u,%u threads %lu shared %u", launch.kernel->name.c_str(), launch.grid.x, launch.grid.y,
                launch.grid.z, launch.block.volume(), launch.dynamic_shared_bytes);
}

bool is_allowed(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  i64 threads = launch.block.volume();
  if (launch.grid.volume() == 0 || launch.grid.y > MAX_GRID_YZ || launch.grid.z > MAX_GRID_YZ) return false;
  if (threads == 0 || threads > kernel.max_threads) return false;
  if (kernel.required_threads && threads != kernel.required_threads) return false;
  return i64{launch.dynamic_shared_bytes} <= kernel.max_dynamic_shared_bytes;
}

void run(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  u64 threads = launch.grid.volume() * launch.block.volume();
  count((kernel.ours ? "triton_kernels " : "xla_kernels ") + kernel.name);
  trace((kernel.ours ? "triton_kernel " : "xla_kernel ") + describe(launch));
  spend_time(1 + threads / 1024);
  if (threads > settings().skip_over) return count("skipped");
  if (kernel.code) return interpret(launch);
  if (kernel.builtin) return kernel.builtin(launch);
  throw Fault{"the mock lacks the plugin's kernel " + describe(launch)};
}

}  // namespace

Work kernel_work(const CUDA_KERNEL_NODE_PARAMS& parameters) {
  const Kernel& kernel = *parameters.func;
  Launch launch{
      .kernel = &kernel,
      .grid = {parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ},
      .block = {parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ},
      .dynamic_shared_bytes = parameters.sharedMemBytes,
      .arguments = std::vector<u8>(kernel.argument_bytes()),
  };
  if (!is_allowed(launch)) {
    refuse(CUDA_ERROR_INVALID_VALUE, "cannot launch " + describe(launch));
    return nullptr;
  }
  for (size_t index = 0; index < kernel.parameters.size(); index++) {
    auto [offset, bytes] = kernel.parameters[index];
    memcpy(&launch.arguments[offset], parameters.kernelParams[index], bytes);
  }
  return [launch = std::move(launch)] { run(launch); };
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void**) {
  Work work = kernel_work({kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, arguments});
  return work ? enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL, std::move(work)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
  return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                        extra);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *value = kernel->static_shared_bytes;
      break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      *value = kernel->max_dynamic_shared_bytes;
      break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = kernel->max_threads;
      break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      *value = 32;  // made up, since nothing is assembled
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (kernel->static_shared_bytes + value > card().shared_bytes) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "too much shared memory for " + kernel->name);
  }
  kernel->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int threads, size_t, unsigned) {
  *blocks = std::min(32, card().resident_threads / threads);
  return CUDA_SUCCESS;
}
