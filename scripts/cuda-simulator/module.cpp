// Modules, function attributes and kernel launches.
#include <dlfcn.h>

#include <chrono>

#include "driver.h"

struct Function {
    Module* module;
    simulator::KernelSignature signature;
    // Null with CUDA_SIMULATOR_EXECUTE=0.
    const simulator::KernelDescriptor* descriptor = nullptr;
    unsigned max_shared_bytes = 48 << 10;
};

// A module is never freed, so that a graph that outlives it is reported.
struct Module {
    simulator::Cubin cubin;
    std::vector<Function> functions;
    bool is_unloaded = false, is_optimized = false;
    std::chrono::duration<double> run_time{};
};

namespace simulator {

// Most kernels of a test run for less time than the optimizer takes, so a module starts at -O0.
constexpr std::chrono::milliseconds OPTIMIZATION_THRESHOLD{400};
constexpr size_t MAX_PARAMETER_BYTES = 4096;

// A copy of a launch's parameters.
struct Parameters {
    struct alignas(16) Unit {
        char bytes[16];
    };
    std::vector<Unit> storage;
    std::vector<void*> pointers;

    Parameters(const KernelDescriptor& kernel, void** sources) {
        auto count_units = [&](unsigned index) { return (kernel.parameter_sizes[index] + 15) / 16; };
        size_t unit_count = 0;
        for (unsigned index = 0; index < kernel.parameter_count; index++) unit_count += count_units(index);
        storage.resize(unit_count);
        pointers.resize(kernel.parameter_count);
        Unit* next = storage.data();
        for (unsigned index = 0; index < kernel.parameter_count; next += count_units(index++))
            pointers[index] = memcpy(next, sources[index], kernel.parameter_sizes[index]);
    }
};

static Status link_module(Module& module) {
    std::string log, path = compile_shared_object(module.cubin, module.is_optimized, log);
    if (path.empty()) return report_error(INVALID_IMAGE, "cannot compile the module: %s", log.c_str());
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return report_error(INVALID_IMAGE, "cannot load the module: %s", dlerror());
    for (Function& function : module.functions) {
        std::string symbol = "simulator_kernel_" + function.signature.name;
        function.descriptor = static_cast<const KernelDescriptor*>(dlsym(library, symbol.c_str()));
        size_t parameter_bytes = 0;
        for (const unsigned* size = function.descriptor->parameter_sizes; *size; size++) parameter_bytes += *size;
        if (parameter_bytes > MAX_PARAMETER_BYTES)
            return report_error(INVALID_IMAGE, "kernel %s has %zu bytes of parameters, and the limit is %zu",
                                function.signature.name.c_str(), parameter_bytes, MAX_PARAMETER_BYTES);
    }
    return SUCCESS;
}

static Status run_kernel(Function& function, const LaunchConfig& config, const Parameters* parameters) {
    Module& module = *function.module;
    const char* name = function.signature.name.c_str();
    if (module.is_unloaded) return report_error(LAUNCH_FAILED, "kernel %s: its module has been unloaded", name);
    if (!is_execution_enabled) return SUCCESS;
    if (!parameters) return report_error(LAUNCH_FAILED, "kernel %s was loaded with CUDA_SIMULATOR_EXECUTE=0", name);
    if (!module.is_optimized && module.run_time > OPTIMIZATION_THRESHOLD) {
        module.is_optimized = true;
        RETURN_IF_FAILED(link_module(module));
    }
    auto start = std::chrono::steady_clock::now();
    Dim3 size = {config.grid_x, config.grid_y, config.grid_z};
    Status status =
        run_grid({name, function.descriptor, parameters->pointers.data(), size, config.block_x, config.shared_bytes});
    module.run_time += std::chrono::steady_clock::now() - start;
    return status;
}

static Status check_launch(const LaunchConfig& config, const Function& function) {
    const char* name = function.signature.name.c_str();
    if (function.module->is_unloaded)
        return report_error(INVALID_HANDLE, "kernel %s: its module has been unloaded", name);
    if (!config.grid_x || !config.grid_y || !config.grid_z || config.grid_x > INT32_MAX || config.grid_y > 65535 ||
        config.grid_z > 65535)
        return report_error(INVALID_VALUE,
                            "kernel %s: grid (%u, %u, %u) is empty or exceeds (2147483647, 65535, 65535)", name,
                            config.grid_x, config.grid_y, config.grid_z);
    if (config.block_y != 1 || config.block_z != 1)
        return report_error(INVALID_VALUE, "kernel %s: only one-dimensional blocks are simulated", name);
    if (!config.block_x || config.block_x > function.signature.max_thread_count)
        return report_error(INVALID_VALUE, "kernel %s: block size %u is not between 1 and the launch bound %u", name,
                            config.block_x, function.signature.max_thread_count);
    if (config.shared_bytes > function.max_shared_bytes)
        return report_error(INVALID_VALUE,
                            "kernel %s: %u bytes of shared memory exceed MAX_DYNAMIC_SHARED_SIZE_BYTES, %u", name,
                            config.shared_bytes, function.max_shared_bytes);
    for (unsigned index = 0; index < config.attribute_count; index++) {
        const LaunchAttribute& attribute = config.attributes[index];
        if (attribute.id == 0) continue;
        if (attribute.id != PROGRAMMATIC_STREAM_SERIALIZATION)
            return report_error(NOT_SUPPORTED, "kernel %s: launch attribute %d is not simulated", name, attribute.id);
        if (attribute.value[0] && settings.capability < 90)
            return report_error(NOT_SUPPORTED, "kernel %s: programmatic stream serialization needs sm_90", name);
    }
    return SUCCESS;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

Status cuModuleLoadData(Module** module, const void* image) {
    {
        ENTER_CONTEXT();
        RETURN_IF_FAILED(prohibit_during_capture(__func__));
    }
    auto loaded = std::make_unique<Module>();
    if (!parse_cubin(image, loaded->cubin))
        return report_error(INVALID_IMAGE, "the image is not a valid simulator cubin");
    int capability = loaded->cubin.capability;
    if (capability / 10 != settings.capability / 10 || capability > settings.capability)
        return report_error(NO_BINARY_FOR_GPU, "the cubin is for sm_%d, and the device is sm_%d", capability,
                            settings.capability);
    for (KernelSignature& signature : find_kernels(loaded->cubin.source))
        loaded->functions.push_back({loaded.get(), std::move(signature)});
    if (settings.compiles_kernels) RETURN_IF_FAILED(link_module(*loaded));
    *module = loaded.release();
    return SUCCESS;
}

Status cuModuleUnload(Module* module) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(prohibit_during_capture(__func__));
    if (!module || module->is_unloaded) return INVALID_HANDLE;
    drain_all_streams();
    module->is_unloaded = true;
    std::string().swap(module->cubin.source);
    return SUCCESS;
}

Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
    for (Function& candidate : module->functions)
        if (candidate.signature.name == name) return *function = &candidate, SUCCESS;
    return NOT_FOUND;
}

Status cuFuncSetAttribute(Function* function, int attribute, int value) {
    std::lock_guard lock(driver_mutex);
    if (attribute == PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 && value <= 100) return SUCCESS;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > get_shared_memory_limit())
        return report_error(INVALID_VALUE, "kernel %s: function attribute %d cannot be %d on sm_%d",
                            function->signature.name.c_str(), attribute, value, settings.capability);
    function->max_shared_bytes = value;
    return SUCCESS;
}

Status cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void** extra) {
    ENTER_CONTEXT();
    if (!function) return INVALID_HANDLE;
    if (extra) return report_error(NOT_SUPPORTED, "the `extra` launch parameter is not simulated");
    RETURN_IF_FAILED(check_launch(*config, *function));
    write_log("%s %s", is_capturing(config->stream) ? "capture" : "launch", function->signature.name.c_str());
    auto copy = function->descriptor ? std::make_shared<Parameters>(*function->descriptor, parameters) : nullptr;
    auto run = [function, copy, config = *config] { return run_kernel(*function, config, copy.get()); };
    return submit_operation(config->stream, {std::move(run), true});
}

Status cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* handle, void** parameters,
                      void** extra) {
    LaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, handle, nullptr, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

}  // extern "C"
