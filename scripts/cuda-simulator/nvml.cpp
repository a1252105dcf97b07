// NVML, which reports the driver's single device.
#include "driver.h"

using namespace simulator;

constexpr int NVML_SUCCESS = 0, NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3;
struct NvmlMemory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

static int copy_nvml_text(char* buffer, unsigned size, const char* text) {
    snprintf(buffer, size, "%s", text);
    return NVML_SUCCESS;
}

extern "C" {

int nvmlInit_v2() { return NVML_SUCCESS; }
int nvmlShutdown() { return NVML_SUCCESS; }
int nvmlSystemGetDriverVersion(char* buffer, unsigned size) { return copy_nvml_text(buffer, size, "999.99"); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = settings.driver_version, NVML_SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, NVML_SUCCESS; }
int nvmlDeviceGetName(void*, char* buffer, unsigned size) { return copy_nvml_text(buffer, size, "CUDA Simulator"); }
int nvmlDeviceGetMigMode(void*, unsigned*, unsigned*) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNumGpuCores(void*, unsigned* count) {
    return *count = settings.multiprocessor_count * 128, NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const void** device) {
    *device = &settings;
    return index == 0 ? NVML_SUCCESS : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(void*, char* buffer, unsigned size) {
    return copy_nvml_text(buffer, size, "GPU-51515151-5151-5151-5151-515151515151");
}

int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
    *major = settings.capability / 10;
    *minor = settings.capability % 10;
    return NVML_SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void*, NvmlMemory* memory) {
    size_t free_bytes = get_free_memory();
    *memory = {memory->version, settings.memory_bytes, 0, free_bytes, settings.memory_bytes - free_bytes};
    return NVML_SUCCESS;
}

}  // extern "C"
