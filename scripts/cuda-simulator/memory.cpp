// Device and pinned allocations, copies and fills.
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "driver.h"

namespace simulator {

// The CUDA_MEMCPY2D structure has one of these for the source and one for the destination.
struct PitchedMemory {
    size_t x_bytes, y;
    int memory_type;
    char *host, *device;
    void* array;
    size_t pitch;

    bool is_host() const { return memory_type == 1; }
    char* get_row(size_t row) const { return (is_host() ? host : device) + (y + row) * pitch + x_bytes; }
};
struct PitchedCopy {
    PitchedMemory source, destination;
    size_t width_bytes, height;
};

using Allocations = std::map<const char*, size_t>;
constexpr size_t GUARD_BYTES = 1 << 20, POISON_FILE_BYTES = 4 << 20, MAX_DEFERRED_STAGING_BYTES = 64 << 20;
static const size_t page_size = sysconf(_SC_PAGESIZE);
static Allocations& device_allocations = *new Allocations;
static Allocations& pinned_allocations = *new Allocations;
static std::atomic<size_t> allocated_bytes;
static size_t staged_bytes;

static size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

size_t get_free_memory() { return settings.memory_bytes - allocated_bytes; }

static bool map_zero_pages(char* start, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    return mmap(start, size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
}

char* map_guarded_pages(size_t size) {
    void* mapping =
        mmap(nullptr, size + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char* start = static_cast<char*>(mapping) + GUARD_BYTES;
    if (map_zero_pages(start, size)) return start;
    munmap(mapping, size + 2 * GUARD_BYTES);
    return nullptr;
}

// Fills pages with 0xff, which is NaN in f32, f16 and bf16. Copy-on-write mappings of one file keep untouched pages
// free.
static bool poison_pages(char* start, size_t size) {
    static const int descriptor = [] {
        int descriptor = memfd_create("cuda-simulator-poison", MFD_CLOEXEC);
        std::string bytes(POISON_FILE_BYTES, '\xff');
        return write(descriptor, bytes.data(), bytes.size()) == ssize_t(bytes.size()) ? descriptor : -1;
    }();
    for (size_t offset = 0; offset < size; offset += POISON_FILE_BYTES) {
        size_t length = std::min(POISON_FILE_BYTES, size - offset);
        int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
        if (mmap(start + offset, length, PROT_READ | PROT_WRITE, flags, descriptor, 0) == MAP_FAILED) return false;
    }
    return true;
}

// An allocation ends within 15 bytes of its guard region. It is aligned to 256 bytes if `size` is a multiple of 256.
static Status allocate_guarded(Allocations& allocations, void** pointer, size_t size, bool is_poisoned) {
    if (size == 0) return INVALID_VALUE;
    size_t mapped_bytes = round_up(size, page_size);
    char* start = map_guarded_pages(mapped_bytes);
    if (!start || (is_poisoned && !poison_pages(start, mapped_bytes)))
        return report_error(OUT_OF_MEMORY, "cannot map %zu bytes: %m", size);
    char* address = start + mapped_bytes - round_up(size, 16);
    allocations[address] = size;
    *pointer = address;
    return SUCCESS;
}

static Status free_guarded(const char* caller, Allocations& allocations, void* pointer) {
    auto allocation = allocations.find(static_cast<char*>(pointer));
    if (allocation == allocations.end())
        return report_error(INVALID_VALUE, "%s: %p is not an allocation", caller, pointer);
    size_t size = allocation->second, mapped_bytes = round_up(size, page_size);
    char* start = static_cast<char*>(pointer) + round_up(size, 16) - mapped_bytes - GUARD_BYTES;
    // The address range stays reserved, so that a use after free faults.
    mmap(start, mapped_bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1,
         0);
    static auto& quarantine = *new std::deque<std::pair<char*, size_t>>;
    quarantine.emplace_back(start, mapped_bytes + 2 * GUARD_BYTES);
    if (quarantine.size() > 256) {
        munmap(quarantine.front().first, quarantine.front().second);
        quarantine.pop_front();
    }
    if (&allocations == &device_allocations) allocated_bytes -= size;
    allocations.erase(allocation);
    return SUCCESS;
}

static Status allocate_device(void** pointer, size_t size) {
    if (size > get_free_memory()) return OUT_OF_MEMORY;
    RETURN_IF_FAILED(allocate_guarded(device_allocations, pointer, size, is_execution_enabled));
    allocated_bytes += size;
    write_log("allocate %zu", size);
    return SUCCESS;
}

static bool contains_range(const Allocations& allocations, const void* pointer, size_t size) {
    auto allocation = allocations.upper_bound(static_cast<const char*>(pointer));
    if (allocation == allocations.begin()) return false;
    --allocation;
    size_t offset = static_cast<const char*>(pointer) - allocation->first;
    return offset <= allocation->second && size <= allocation->second - offset;
}

Status check_device_range(const char* caller, const void* pointer, size_t size) {
    if (contains_range(device_allocations, pointer, size)) return SUCCESS;
    return report_error(INVALID_VALUE, "%s: %zu bytes at %p are not within a device allocation", caller, size, pointer);
}

// Queues a copy between device or pinned ranges. They are checked again when it runs, since either may have been freed.
static Status submit_copy(Stream* handle, void* destination, const void* source, size_t size) {
    return submit_operation(handle, {[=] {
                                for (const void* pointer : {static_cast<const void*>(destination), source})
                                    if (!contains_range(pinned_allocations, pointer, size) &&
                                        check_device_range("queued copy", pointer, size))
                                        return ILLEGAL_ADDRESS;
                                memmove(destination, source, size);
                                return SUCCESS;
                            }});
}

static Status copy_to_device(const char* caller, void* destination, const void* source, size_t size, Stream* handle) {
    if (size == 0) return SUCCESS;
    RETURN_IF_FAILED(check_device_range(caller, destination, size));
    if (contains_range(pinned_allocations, source, 1)) return submit_copy(handle, destination, source, size);
    if (is_capturing(handle)) return prohibit_during_capture("a copy from pageable memory", handle);
    if (staged_bytes + size > MAX_DEFERRED_STAGING_BYTES) {
        RETURN_IF_FAILED(drain_stream(handle));
        return memcpy(destination, source, size), SUCCESS;
    }
    staged_bytes += size;
    return submit_operation(handle, {[=, bytes = std::string(static_cast<const char*>(source), size)] {
                                staged_bytes -= size;
                                if (check_device_range("queued copy", destination, size)) return ILLEGAL_ADDRESS;
                                return memcpy(destination, bytes.data(), size), SUCCESS;
                            }});
}

static Status copy_to_host(const char* caller, void* destination, const void* source, size_t size, Stream* handle) {
    if (size == 0) return SUCCESS;
    RETURN_IF_FAILED(check_device_range(caller, source, size));
    if (contains_range(pinned_allocations, destination, 1)) return submit_copy(handle, destination, source, size);
    if (is_capturing(handle)) return prohibit_during_capture("a copy to pageable memory", handle);
    RETURN_IF_FAILED(drain_stream(handle));
    return memcpy(destination, source, size), SUCCESS;
}

static Status copy_on_device(const char* caller, void* destination, const void* source, size_t size, Stream* handle) {
    if (size == 0) return SUCCESS;
    RETURN_IF_FAILED(check_device_range(caller, destination, size));
    RETURN_IF_FAILED(check_device_range(caller, source, size));
    return submit_copy(handle, destination, source, size);
}

// A large range of zeros is remapped, so that clearing a KV cache commits no memory.
static void fill_bytes(char* start, unsigned char value, size_t size) {
    if (value == 0 && size >= POISON_FILE_BYTES) {
        size_t head_bytes = -reinterpret_cast<uintptr_t>(start) % page_size;
        size_t body_bytes = (size - head_bytes) / page_size * page_size;
        if (map_zero_pages(start + head_bytes, body_bytes)) {
            memset(start, 0, head_bytes);
            memset(start + head_bytes + body_bytes, 0, size - head_bytes - body_bytes);
            return;
        }
    }
    memset(start, value, size);
}

}  // namespace simulator

using namespace simulator;

extern "C" {

Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
    ENTER_CONTEXT();
    *free_bytes = get_free_memory();
    *total_bytes = settings.memory_bytes;
    return SUCCESS;
}

Status cuMemAllocAsync(void** pointer, size_t size, Stream* handle) {
    ENTER_CONTEXT();
    RETURN_IF_FAILED(prohibit_during_capture("a device allocation", handle));
    return allocate_device(pointer, size);
}

Status cuMemAlloc_v2(void** pointer, size_t size) { return cuMemAllocAsync(pointer, size, nullptr); }

// Only the stream `handle` is drained: work on another stream that still uses the memory faults.
Status cuMemFreeAsync(void* pointer, Stream* handle) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(prohibit_during_capture(__func__, handle));
    drain_stream(handle);
    return free_guarded(__func__, device_allocations, pointer);
}

Status cuMemFree_v2(void* pointer) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(prohibit_during_capture(__func__));
    drain_all_streams();
    return free_guarded(__func__, device_allocations, pointer);
}

Status cuMemHostAlloc(void** pointer, size_t size, unsigned) {
    ENTER_CONTEXT();
    RETURN_IF_FAILED(prohibit_during_capture("a pinned allocation"));
    return allocate_guarded(pinned_allocations, pointer, size, false);
}

Status cuMemAllocHost_v2(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
Status cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) { return *device = host, SUCCESS; }

Status cuMemFreeHost(void* pointer) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(prohibit_during_capture(__func__));
    drain_all_streams();
    return free_guarded(__func__, pinned_allocations, pointer);
}

Status cuMemcpyHtoDAsync_v2(void* destination, const void* source, size_t size, Stream* handle) {
    ENTER_CONTEXT();
    write_log("copy_to_device %zu", size);
    return copy_to_device(__func__, destination, source, size, handle);
}

Status cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t size, Stream* handle) {
    ENTER_CONTEXT();
    write_log("copy_to_host %zu", size);
    return copy_to_host(__func__, destination, source, size, handle);
}

Status cuMemcpyDtoDAsync_v2(void* destination, const void* source, size_t size, Stream* handle) {
    ENTER_CONTEXT();
    return copy_on_device(__func__, destination, source, size, handle);
}

Status cuMemcpy2DAsync_v2(const PitchedCopy* copy, Stream* handle) {
    ENTER_CONTEXT();
    auto& [source, destination, width_bytes, height] = *copy;
    auto copy_row = source.is_host() ? copy_to_device : destination.is_host() ? copy_to_host : copy_on_device;
    if (copy_row != copy_on_device)
        write_log("copy_to_%s %zu", source.is_host() ? "device" : "host", width_bytes * height);
    for (size_t row = 0; row < height; row++)
        RETURN_IF_FAILED(copy_row(__func__, destination.get_row(row), source.get_row(row), width_bytes, handle));
    return SUCCESS;
}

Status cuMemsetD8Async(void* destination, unsigned char value, size_t size, Stream* handle) {
    ENTER_CONTEXT();
    if (size == 0) return SUCCESS;
    RETURN_IF_FAILED(check_device_range(__func__, destination, size));
    return submit_operation(handle, {[=] {
                                if (check_device_range("queued fill", destination, size)) return ILLEGAL_ADDRESS;
                                return fill_bytes(static_cast<char*>(destination), value, size), SUCCESS;
                            }});
}

}  // extern "C"
