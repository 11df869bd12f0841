// The driver's functions that load modules. An image is PTX text, which is how assembler.sh leaves it.
#include "ptx/parser.h"

namespace {

struct FatBinaryHeader {
  u32 magic;
  u16 version;
  u16 header_bytes;
  u64 bytes;
};

constexpr u32 FAT_BINARY_MAGIC = 0xba55ed50;
constexpr std::string_view PTX_OPENING = ".version";

// A fat binary may hold PTX in the clear. Empty if the image has none.
std::string_view ptx_in(const void* image) {
  const auto* header = static_cast<const FatBinaryHeader*>(image);
  if (header->magic == FAT_BINARY_MAGIC) image = memmem(image, header->bytes, PTX_OPENING.data(), PTX_OPENING.size());
  std::string_view text = image ? static_cast<const char*>(image) : "";
  return text.find(PTX_OPENING) == text.npos ? "" : text;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  std::string_view text = ptx_in(image);
  if (text.empty()) return refuse(CUDA_ERROR_INVALID_IMAGE, "a module that did not come through the mock's ptxas");
  try {
    *module = new Module(parse_module(text));
  } catch (const Fault& fault) {
    return refuse(CUDA_ERROR_INVALID_PTX, fault.message);
  }
  trace(format("module %zu", (*module)->kernels.size()));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) { return cuModuleLoadData(module, image); }

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned option_count, CUjit_option* options,
                            void** values) {
  for (unsigned index = 0; index < option_count; index++) {
    CUjit_option option = options[index];
    bool is_log_size = option == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || option == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
    if (is_log_size) values[index] = nullptr;  // the logs are empty
  }
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  auto found = module->kernels.find(name);
  if (found == module->kernels.end()) return refuse(CUDA_ERROR_NOT_FOUND, format("no kernel %s in the module", name));
  *kernel = &found->second;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  auto found = module->variables.find(name);
  if (found == module->variables.end()) return CUDA_ERROR_NOT_FOUND;
  Span span = found->second;
  if (address) *address = span.begin;
  if (bytes) *bytes = span.end - span.begin;
  return CUDA_SUCCESS;
}
