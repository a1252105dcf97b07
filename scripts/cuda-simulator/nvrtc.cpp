// NVRTC, implemented with g++.
//
// A cubin is a header and the CUDA source. Loading it finds the shared object in a cache, or compiles it again, so a
// cubin stays valid in other processes, in later versions of the simulator, and across CUDA_SIMULATOR_EXECUTE values.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

struct Program {
    std::string source, log, cubin;
};

namespace simulator {

constexpr char CUBIN_MAGIC[] = "CUDA simulator cubin";
struct CubinHeader {
    char magic[24];
    int32_t capability;
    uint32_t source_size;
    uint64_t source_digest, header_digest;
};

// 64-bit FNV-1a.
static uint64_t compute_digest(const void* bytes, size_t size) {
    uint64_t digest = 0xcbf29ce484222325;
    for (size_t index = 0; index < size; index++)
        digest = (digest ^ static_cast<const uint8_t*>(bytes)[index]) * 0x100000001b3;
    return digest;
}

static std::string serialize_cubin(const Cubin& cubin) {
    const std::string& source = cubin.source;
    CubinHeader header = {
        {}, cubin.capability, uint32_t(source.size()), compute_digest(source.data(), source.size()), 0};
    strcpy(header.magic, CUBIN_MAGIC);
    header.header_digest = compute_digest(&header, offsetof(CubinHeader, header_digest));
    return std::string(reinterpret_cast<char*>(&header), sizeof header) + source;
}

bool parse_cubin(const void* image, Cubin& cubin) {
    auto* bytes = static_cast<const char*>(image);
    if (!bytes || strncmp(bytes, CUBIN_MAGIC, sizeof CUBIN_MAGIC)) return false;
    CubinHeader header;
    memcpy(&header, bytes, sizeof header);
    if (header.header_digest != compute_digest(&header, offsetof(CubinHeader, header_digest))) return false;
    // The image has no length. The source has no null byte, so this usually stops early in a truncated image.
    cubin = {header.capability, {bytes + sizeof header, strnlen(bytes + sizeof header, header.source_size)}};
    return header.source_digest == compute_digest(cubin.source.data(), cubin.source.size());
}

static std::string find_build_directory() {
    Dl_info library;
    dladdr(CUBIN_MAGIC, &library);
    std::unique_ptr<char, void (*)(void*)> resolved(realpath(library.dli_fname, nullptr), free);
    std::string path = resolved ? resolved.get() : library.dli_fname;
    return path.substr(0, path.rfind('/'));
}

static bool write_file(const std::string& path, const std::string& text) {
    FILE* file = fopen(path.c_str(), "we");
    if (!file) return false;
    bool is_written = fwrite(text.data(), 1, text.size(), file) == text.size();
    return fclose(file) == 0 && is_written;
}

// Runs the compiler, and appends its output to `log`. Its environment is fixed, since tests may clear their own.
static bool run_compiler(const std::vector<std::string>& arguments, const std::string& temporary_directory,
                         std::string& log) {
    std::vector<char*> argument_pointers;
    for (const std::string& argument : arguments)
        if (!argument.empty()) argument_pointers.push_back(const_cast<char*>(argument.c_str()));
    argument_pointers.push_back(nullptr);
    std::string path = "PATH=" + arguments[0].substr(0, arguments[0].rfind('/')) + ":/usr/bin:/bin";
    std::string temporary = "TMPDIR=" + temporary_directory;
    char* environment[] = {path.data(), temporary.data(), nullptr};

    int output[2];
    if (pipe2(output, O_CLOEXEC)) return log = std::string("cannot create a pipe: ") + strerror(errno), false;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDERR_FILENO);
    pid_t process;
    int error = posix_spawn(&process, argument_pointers[0], &actions, nullptr, argument_pointers.data(), environment);
    posix_spawn_file_actions_destroy(&actions);
    close(output[1]);
    char buffer[4096];
    for (ssize_t size; (size = TEMP_FAILURE_RETRY(read(output[0], buffer, sizeof buffer))) > 0;)
        log.append(buffer, size);
    close(output[0]);
    if (error) return log = "cannot start " + arguments[0] + ": " + strerror(error), false;
    int status;
    return TEMP_FAILURE_RETRY(waitpid(process, &status, 0)) == process && status == 0;
}

std::string compile_shared_object(const Cubin& cubin, bool is_optimized, std::string& log) {
    static const std::string& directory = *new std::string(find_build_directory());
    const char* optimization = is_optimized ? "-O1" : "-O0";
    char name[64];
    snprintf(name, sizeof name, "/kernels/%016lx-sm_%d%s", compute_digest(cubin.source.data(), cubin.source.size()),
             cubin.capability, optimization);
    std::string path = directory + name + ".so";
    if (access(path.c_str(), R_OK) == 0) return path;

    std::string stem = directory + name + "." + std::to_string(gettid()), source_path = stem + ".cpp";
    if (!write_file(source_path, translate_source(cubin.source, cubin.capability)))
        return log = "cannot write " + source_path + ": " + strerror(errno), "";
    // -ffp-contract=off makes the results independent of the optimization level.
    bool is_compiled = run_compiler({COMPILER_PATH,
                                     "-std=c++17",
                                     optimization,
                                     ARCHITECTURE_OPTION,
                                     "-pipe",
                                     "-w",
                                     "-Wno-narrowing",
                                     "-fmax-errors=10",
                                     "-fPIC",
                                     "-shared",
                                     "-nostdlib",
                                     "-fvisibility=hidden",
                                     "-fno-plt",
                                     "-fno-exceptions",
                                     "-fno-asynchronous-unwind-tables",
                                     "-fno-stack-protector",
                                     "-fno-strict-aliasing",
                                     "-fwrapv",
                                     "-fno-math-errno",
                                     "-ffp-contract=off",
                                     "-fsanitize=alignment",
                                     "-fno-sanitize-recover=alignment",
                                     "-include",
                                     directory + "/device.h",
                                     source_path,
                                     directory + "/libcuda-simulator.so",
                                     "-o",
                                     stem},
                                    directory + "/kernels", log);
    unlink(source_path.c_str());
    return is_compiled && rename(stem.c_str(), path.c_str()) == 0 ? path : "";
}

// Returns the capability that `options` name, or 0 with a message in `log`.
static int parse_options(int option_count, const char* const* options, std::string& log) {
    int capability = 0;
    for (int index = 0; index < option_count; index++) {
        const char* option = options[index];
        if (sscanf(option, "--gpu-architecture=sm_%d", &capability) == 1 ||
            sscanf(option, "-arch=sm_%d", &capability) == 1)
            continue;
        std::string name(option + strspn(option, "-"));
        name = name.substr(0, name.find('='));
        if (name != "use_fast_math" && name != "std" && name != "lineinfo" && name != "generate-line-info" &&
            name != "maxrregcount")
            return log = std::string("the simulator does not support the option ") + option, 0;
    }
    if (!capability) log = "--gpu-architecture=sm_NN is required";
    return capability;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

// No NVRTC release has this version, so a cache that is keyed by it never mixes simulated and real cubins.
NvrtcStatus nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 99, NVRTC_SUCCESS; }

const char* nvrtcGetErrorString(NvrtcStatus status) {
    if (status == NVRTC_SUCCESS) return "NVRTC_SUCCESS";
    return status == NVRTC_INVALID_OPTION ? "NVRTC_ERROR_INVALID_OPTION" : "NVRTC_ERROR_COMPILATION";
}

NvrtcStatus nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
    *program = new Program{source, "", ""};
    return NVRTC_SUCCESS;
}

NvrtcStatus nvrtcDestroyProgram(Program** program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}

NvrtcStatus nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
    Cubin cubin = {parse_options(option_count, options, program->log), program->source};
    if (!cubin.capability) return NVRTC_INVALID_OPTION;
    for (const KernelSignature& kernel : find_kernels(cubin.source)) write_log("compile %s", kernel.name.c_str());
    if (settings.compiles_kernels && compile_shared_object(cubin, false, program->log).empty())
        return NVRTC_COMPILATION;
    program->cubin = serialize_cubin(cubin);
    return NVRTC_SUCCESS;
}

NvrtcStatus nvrtcGetProgramLogSize(Program* program, size_t* size) {
    return *size = program->log.size() + 1, NVRTC_SUCCESS;
}
NvrtcStatus nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), NVRTC_SUCCESS; }
NvrtcStatus nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), NVRTC_SUCCESS; }
NvrtcStatus nvrtcGetCUBIN(Program* program, char* cubin) {
    return program->cubin.copy(cubin, std::string::npos), NVRTC_SUCCESS;
}

}  // extern "C"
