// Streams, events, capture and graphs. Work runs as late as CUDA permits: when the host synchronizes with it.
#include <pthread.h>
#include <unistd.h>

#include <chrono>

#include "driver.h"

struct Graph {
    std::shared_ptr<std::vector<simulator::Operation>> operations =
        std::make_shared<std::vector<simulator::Operation>>();
    size_t kernel_count = 0;
};

struct Stream : std::enable_shared_from_this<Stream> {
    std::deque<simulator::Operation> queue;
    uint64_t started_count = 0;

    std::unique_ptr<Graph> capture;
    CaptureMode capture_mode;
    pthread_t capture_thread;
    bool is_capture_invalidated;
};

struct Event {
    using Clock = std::chrono::steady_clock;
    bool has_timing, is_captured = false;
    // The event is complete once `stream` has run `operation_count` operations. `stream` is null until it is recorded.
    std::shared_ptr<Stream> stream{};
    uint64_t operation_count = 0;
    std::shared_ptr<Clock::time_point> time{};
};

namespace simulator {

constexpr size_t MAX_QUEUE_LENGTH = 4096;
constexpr unsigned EVENT_DISABLE_TIMING = 2;
// The first element is the default stream.
static auto& streams = *new std::vector{std::make_shared<Stream>()};

// The handles 0, 1 and 2 are the null, legacy and per-thread streams.
Stream& resolve_stream(Stream* handle) { return reinterpret_cast<uintptr_t>(handle) <= 2 ? *streams[0] : *handle; }

bool is_capturing(Stream* handle) { return resolve_stream(handle).capture != nullptr; }

static Status run_operations(Stream& stream, uint64_t operation_count) {
    const char* path = settings.execution_file;
    if (is_execution_enabled && path && *path && access(path, F_OK) != 0) is_execution_enabled = false;
    while (stream.started_count < operation_count && !stream.queue.empty()) {
        Operation operation = std::move(stream.queue.front());
        stream.queue.pop_front();
        stream.started_count++;
        if (!sticky_error) sticky_error = operation.run();
    }
    return sticky_error;
}

Status drain_stream(Stream* handle) { return run_operations(resolve_stream(handle), UINT64_MAX); }

Status drain_all_streams() {
    for (auto& stream : streams) drain_stream(stream.get());
    return sticky_error;
}

Status submit_operation(Stream* handle, Operation operation) {
    Stream& stream = resolve_stream(handle);
    if (stream.capture) {
        if (stream.is_capture_invalidated) return STREAM_CAPTURE_INVALIDATED;
        stream.capture->kernel_count += operation.is_kernel;
        stream.capture->operations->push_back(std::move(operation));
        return SUCCESS;
    }
    stream.queue.push_back(std::move(operation));
    return stream.queue.size() > MAX_QUEUE_LENGTH ? run_operations(stream, stream.started_count + 1) : SUCCESS;
}

static Status invalidate_capture(const char* caller, Stream& stream) {
    stream.is_capture_invalidated = true;
    return report_error(STREAM_CAPTURE_UNSUPPORTED, "%s is not permitted during stream capture", caller);
}

Status prohibit_during_capture(const char* caller, Stream* handle) {
    Status status = SUCCESS;
    for (auto& stream : streams) {
        if (!stream->capture) continue;
        bool is_capture_thread = pthread_equal(stream->capture_thread, pthread_self());
        if (stream.get() == handle || stream->capture_mode == CAPTURE_GLOBAL ||
            (stream->capture_mode == CAPTURE_THREAD_LOCAL && is_capture_thread))
            status = invalidate_capture(caller, *stream);
    }
    return status;
}

static Status wait_for_event(const char* caller, Event& event) {
    if (event.is_captured) {
        if (event.stream->capture) invalidate_capture(caller, *event.stream);
        return CAPTURED_EVENT;
    }
    RETURN_IF_FAILED(prohibit_during_capture(caller));
    return event.stream ? run_operations(*event.stream, event.operation_count) : sticky_error;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

Status cuStreamCreate(Stream** handle, unsigned) {
    ENTER_CONTEXT();
    *handle = streams.emplace_back(std::make_shared<Stream>()).get();
    return SUCCESS;
}

Status cuStreamCreateWithPriority(Stream** handle, unsigned flags, int) { return cuStreamCreate(handle, flags); }

Status cuStreamDestroy_v2(Stream* handle) {
    std::lock_guard lock(driver_mutex);
    drain_stream(handle);
    return std::erase_if(streams, [&](auto& stream) { return stream.get() == handle; }) ? SUCCESS : INVALID_HANDLE;
}

Status cuStreamSynchronize(Stream* handle) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(prohibit_during_capture(__func__, handle));
    return drain_stream(handle);
}

Status cuStreamQuery(Stream* handle) { return cuStreamSynchronize(handle); }

// This invalidates the captures of all threads, in any mode, since it would wait for their streams.
Status cuCtxSynchronize() {
    ENTER_CONTEXT();
    Status status = SUCCESS;
    for (auto& stream : streams)
        if (stream->capture) status = invalidate_capture(__func__, *stream);
    return status ? status : drain_all_streams();
}

Status cuEventCreate(Event** event, unsigned flags) {
    ENTER_CONTEXT();
    *event = new Event{.has_timing = !(flags & EVENT_DISABLE_TIMING)};
    return SUCCESS;
}

Status cuEventDestroy_v2(Event* event) {
    std::lock_guard lock(driver_mutex);
    delete event;
    return SUCCESS;
}

Status cuEventRecord(Event* event, Stream* handle) {
    std::lock_guard lock(driver_mutex);
    Stream& stream = resolve_stream(handle);
    event->stream = stream.shared_from_this();
    event->is_captured = stream.capture != nullptr;
    if (event->is_captured) return SUCCESS;
    event->time = std::make_shared<Event::Clock::time_point>();
    event->operation_count = stream.started_count + stream.queue.size() + 1;
    return submit_operation(handle, {[time = event->time] { return *time = Event::Clock::now(), SUCCESS; }});
}

Status cuEventSynchronize(Event* event) {
    std::lock_guard lock(driver_mutex);
    return wait_for_event(__func__, *event);
}

Status cuEventQuery(Event* event) {
    std::lock_guard lock(driver_mutex);
    return wait_for_event(__func__, *event);
}

Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    std::lock_guard lock(driver_mutex);
    RETURN_IF_FAILED(sticky_error);
    for (Event* event : {start, end}) {
        if (!event->stream || !event->has_timing) return INVALID_HANDLE;
        if (event->is_captured) return CAPTURED_EVENT;
        if (event->stream->started_count < event->operation_count) return NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return SUCCESS;
}

Status cuStreamWaitEvent(Stream* handle, Event* event, unsigned) {
    std::lock_guard lock(driver_mutex);
    if (!event->stream) return SUCCESS;
    if (event->is_captured && event->stream.get() == handle) return SUCCESS;
    if (event->is_captured || is_capturing(handle))
        return report_error(NOT_SUPPORTED, "cuStreamWaitEvent: a capture that spans streams is not simulated");
    return submit_operation(handle,
                            {[event = *event] { return run_operations(*event.stream, event.operation_count); }});
}

Status cuStreamBeginCapture_v2(Stream* handle, CaptureMode mode) {
    ENTER_CONTEXT();
    Stream& stream = resolve_stream(handle);
    if (&stream != handle) return STREAM_CAPTURE_UNSUPPORTED;
    if (stream.capture) return ILLEGAL_STATE;
    stream.capture = std::make_unique<Graph>();
    stream.capture_mode = mode;
    stream.capture_thread = pthread_self();
    stream.is_capture_invalidated = false;
    return SUCCESS;
}

Status cuStreamEndCapture(Stream* handle, Graph** graph) {
    std::lock_guard lock(driver_mutex);
    Stream& stream = resolve_stream(handle);
    *graph = nullptr;
    if (!stream.capture) return ILLEGAL_STATE;
    if (stream.capture_mode != CAPTURE_RELAXED && !pthread_equal(stream.capture_thread, pthread_self()))
        return STREAM_CAPTURE_WRONG_THREAD;
    std::unique_ptr<Graph> capture = std::move(stream.capture);
    if (stream.is_capture_invalidated) return STREAM_CAPTURE_INVALIDATED;
    *graph = capture.release();
    return SUCCESS;
}

Status cuStreamIsCapturing(Stream* handle, int* capture_status) {
    std::lock_guard lock(driver_mutex);
    Stream& stream = resolve_stream(handle);
    *capture_status = !stream.capture ? 0 : stream.is_capture_invalidated ? 2 : 1;
    return SUCCESS;
}

Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    ENTER_CONTEXT();
    if (!graph) return INVALID_VALUE;
    *executable = new Graph(*graph);
    return SUCCESS;
}

Status cuGraphUpload(Graph* executable, Stream*) { return executable ? SUCCESS : INVALID_VALUE; }
Status cuGraphDestroy(Graph* graph) { return graph ? (delete graph, SUCCESS) : INVALID_VALUE; }
Status cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

Status cuGraphLaunch(Graph* executable, Stream* handle) {
    ENTER_CONTEXT();
    if (!executable) return INVALID_VALUE;
    if (is_capturing(handle)) return invalidate_capture(__func__, *handle);
    write_log("graph_launch %zu", executable->kernel_count);
    return submit_operation(handle, {[operations = executable->operations] {
                                bool skips_next_kernel = settings.injected_fault == InjectedFault::graph;
                                for (const Operation& operation : *operations) {
                                    if (operation.is_kernel && skips_next_kernel)
                                        skips_next_kernel = false;
                                    else
                                        RETURN_IF_FAILED(operation.run());
                                }
                                return SUCCESS;
                            }});
}

}  // extern "C"
