// Stands in for cuDNN and NVML, which XLA wants at its start. This cuDNN can do nothing, and this NVML knows no NVLink.
#include <library_types.h>

#include <cstdio>

struct NvmlField {
  unsigned id;
  unsigned scope;
  long timestamp;
  long latency;
  int value_type;
  int status;
  long value;
};

namespace {

constexpr int SUCCESS = 0;
constexpr int CUDNN_NOT_SUPPORTED = 3000;
constexpr int NVML_NOT_SUPPORTED = 3;
constexpr int NVML_UNSIGNED_INT = 1;
constexpr int CUDNN_MAJOR = 9;
constexpr int CUDNN_MINOR = 99;  // newer than any that a plugin was built with

char handle;

}  // namespace

extern "C" {

int cudnnCreate(void** created) {
  *created = &handle;
  return SUCCESS;
}

int cudnnGetProperty(libraryPropertyType property, int* value) {
  const int version[] = {CUDNN_MAJOR, CUDNN_MINOR, 0};
  *value = version[property];
  return SUCCESS;
}

size_t cudnnGetVersion() { return CUDNN_MAJOR * 10000 + CUDNN_MINOR * 100; }
int cudnnDestroy(void*) { return SUCCESS; }
int cudnnSetStream(void*, void*) { return SUCCESS; }
int cudnnGraphVersionCheck() { return SUCCESS; }
int cudnnOpsVersionCheck() { return SUCCESS; }
int cudnnAdvVersionCheck() { return SUCCESS; }
int cudnnBackendCreateDescriptor() { return CUDNN_NOT_SUPPORTED; }
const char* cudnnGetErrorString(int) { return "not in the mock"; }
void cudnnGetLastErrorString(char* text, size_t) { *text = '\0'; }

int nvmlSystemGetDriverVersion(char* version, unsigned capacity) {
  snprintf(version, capacity, "580.65.06");
  return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = &handle;
  return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkGeneration(void*, unsigned* generation) {
  *generation = 5;
  return SUCCESS;
}

int nvmlDeviceGetCurrPcieLinkWidth(void*, unsigned* lanes) {
  *lanes = 16;
  return SUCCESS;
}

// XLA asks only for the number of NVLinks.
int nvmlDeviceGetFieldValues(void*, int count, NvmlField* fields) {
  for (int index = 0; index < count; index++) {
    fields[index].value_type = NVML_UNSIGNED_INT;
    fields[index].status = SUCCESS;
    fields[index].value = 0;
  }
  return SUCCESS;
}

int nvmlInit_v2() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlDeviceGetNvLinkState() { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkCapability() { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV() { return NVML_NOT_SUPPORTED; }
const char* nvmlErrorString(int) { return "not in the mock"; }

}  // extern "C"
