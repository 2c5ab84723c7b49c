// Streams, events and graphs. One host thread plays the device, in the least helpful order that
// is allowed: work waits until something needs it, and then the newest that can run goes first.

#include <condition_variable>
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "driver.h"

using emulator::Handle;
using emulator::Work;

// The moment at which a stream has finished `count` tasks.
struct Point {
    CUstream stream;
    uint64_t count;
};

struct Task {
    uint64_t number;
    Work work;
    Point after;
};

struct CUgraph_st : Handle {
    std::vector<Work> nodes;
    CUstream origin;  // Null once the capture has ended.
    bool spoiled;
};

// Where a stream or event is in a capture: the nodes that come before it.
struct Captured {
    CUgraph graph;
    std::set<size_t> nodes;
    bool is_open() const { return graph && graph->origin; }
};

struct CUstream_st : Handle {
    std::deque<Task> tasks;  // Those not yet done.
    uint64_t done, wanted;
    Captured captured;
    Point end() { return {this, done + tasks.size()}; }
};

struct CUevent_st : Handle {
    Point point;
    Captured captured;
};

struct CUgraphExec_st : Handle {
    std::vector<Work> nodes;
};

namespace emulator {
namespace {

// After this long without new work, the host is taken to be polling memory for a kernel.
const std::chrono::milliseconds patience(int(setting("PATIENCE_MS", 100)));

auto& streams = *new std::vector<CUstream>;
auto& changed = *new std::condition_variable_any;
uint64_t task_count;
thread_local CUgraph capture;

bool is_reached(Point point) { return !point.stream || point.stream->done >= point.count; }

void want(Point point) {
    for (CUstream stream = point.stream; stream && stream->wanted < point.count;)
        want(stream->tasks[stream->wanted++ - stream->done].after);
}

void start(Point point) {
    want(point);
    changed.notify_all();
}

void wait_for(Point point) {
    forbid_during_capture();
    start(point);
    changed.wait(driver_lock, [&] { return is_reached(point); });
}

CUstream newest_runnable() {
    CUstream newest = nullptr;
    for (CUstream stream : streams)
        if (stream->done < stream->wanted && is_reached(stream->tasks[0].after) &&
            (!newest || stream->tasks[0].number > newest->tasks[0].number))
            newest = stream;
    return newest;
}

[[noreturn]] void play_device() {
    catch_faults();
    for (driver_lock.lock();;) {
        if (CUstream stream = newest_runnable()) {
            const Work work = std::move(stream->tasks[0].work);
            reach_memory_of(stream->owner);
            driver_lock.unlock();
            work();
            driver_lock.lock();
            stream->tasks.pop_front();
            stream->done++;
            changed.notify_all();
            continue;
        }
        const uint64_t seen = task_count;
        if (changed.wait_for(driver_lock, patience) == std::cv_status::timeout &&
            task_count == seen)
            for (CUstream stream : streams) want(stream->end());
    }
}

void enqueue(CUstream_st& stream, Work work, Point after = {}) {
    stream.tasks.push_back({task_count++, std::move(work), after});
}

void refuse_capture(CUgraph graph, CUresult code, const char* reason) {
    graph->spoiled = true;
    throw Refusal{code, reason};
}

Point recorded_point(CUevent event) {
    require(!live(event).captured.graph, CAPTURE_UNSUPPORTED,
            "the event was last recorded in a capture");
    forbid_during_capture();
    return event->point;
}

}  // namespace

void forbid_during_capture() {
    if (capture)
        refuse_capture(capture, CAPTURE_UNSUPPORTED, "not allowed while capturing a graph");
}

void submit(CUstream stream, Work work) {
    Captured& captured = owned(stream).captured;
    if (!captured.is_open()) return enqueue(*stream, std::move(work));
    require(!captured.graph->spoiled, CAPTURE_INVALIDATED);
    captured.nodes.insert(captured.graph->nodes.size());
    captured.graph->nodes.push_back(std::move(work));
}

void synchronize(CUstream stream) { wait_for(live(stream).end()); }

void synchronize_context() {
    const CUcontext current = context();
    forbid_during_capture();
    std::vector<Point> ends;
    for (CUstream stream : streams)
        if (stream->owner == current) ends.push_back(stream->end());
    for (Point end : ends) want(end);
    for (Point end : ends) wait_for(end);
}

ENTRY(cuStreamCreate, (CUstream * stream, unsigned), (stream, 0)) {
    *stream = new CUstream_st();
    if (streams.empty()) std::thread(play_device).detach();
    streams.push_back(*stream);
}

ENTRY(cuStreamDestroy_v2, (CUstream stream), (stream)) { live(stream).destroyed = true; }

ENTRY(cuStreamSynchronize, (CUstream stream), (stream)) { synchronize(stream); }

ENTRY(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned), (stream, event, 0)) {
    Captured &waiting = live(stream).captured, &awaited = live(event).captured;
    if (awaited.is_open()) {
        if (waiting.graph != awaited.graph) waiting = {awaited.graph, {}};
        waiting.nodes.insert(awaited.nodes.begin(), awaited.nodes.end());
    } else if (!waiting.is_open()) {
        require(!awaited.graph, INVALID_VALUE, "the event was last recorded in a capture");
        enqueue(*stream, [] {}, event->point);
    } else if (event->point.stream) {
        refuse_capture(waiting.graph, CAPTURE_ISOLATION, "a graph cannot wait for work outside it");
    }
}

ENTRY(cuEventCreate, (CUevent * event, unsigned), (event, 0)) {
    *event = new CUevent_st();
}

ENTRY(cuEventDestroy_v2, (CUevent event), (event)) { live(event).destroyed = true; }

ENTRY(cuEventRecord, (CUevent event, CUstream stream), (event, stream)) {
    require(live(event).owner == live(stream).owner, INVALID_HANDLE,
            "the event is of another context");
    event->captured = stream->captured.is_open() ? stream->captured : Captured{};
    if (event->captured.graph) return;
    enqueue(*stream, [] {});
    event->point = stream->end();
}

ENTRY(cuEventQuery, (CUevent event), (event)) {
    const Point point = recorded_point(event);
    start(point);
    require(is_reached(point), CUDA_ERROR_NOT_READY);
}

ENTRY(cuEventSynchronize, (CUevent event), (event)) { wait_for(recorded_point(event)); }

ENTRY(cuStreamBeginCapture_v2, (CUstream stream, int), (stream, 0)) {
    require(!owned(stream).captured.is_open() && !capture, ILLEGAL_STATE, "a capture is under way");
    capture = new CUgraph_st();
    capture->origin = stream;
    stream->captured = {capture, {}};
}

ENTRY(cuStreamEndCapture, (CUstream stream, CUgraph* graph), (stream, graph)) {
    require(capture && capture->origin == stream, ILLEGAL_STATE,
            "this thread began no capture on the stream");
    const CUgraph ended = capture;
    *graph = capture = nullptr;
    ended->origin = nullptr;
    require(!ended->spoiled, CAPTURE_INVALIDATED);
    require(stream->captured.nodes.size() == ended->nodes.size(), CAPTURE_UNJOINED,
            "a branch was not joined");
    *graph = ended;
}

ENTRY(cuGraphInstantiateWithFlags, (CUgraphExec * executable, CUgraph graph, unsigned long long),
      (executable, graph, 0)) {
    forbid_during_capture();
    *executable = new CUgraphExec_st{{}, owned(graph).nodes};
}

// A graph starts at once, since the host answers its mailbox without calling the driver.
ENTRY(cuGraphLaunch, (CUgraphExec executable, CUstream stream), (executable, stream)) {
    forbid_during_capture();
    static long left = setting("GRAPHS", -1);
    const CUresult error = setting("GRAPH_ERROR", CUDA_ERROR_LAUNCH_TIMEOUT);
    require(left != 0, error);
    left--;
    submit(stream, [&nodes = owned(executable).nodes] {
        for (const Work& node : nodes) node();
    });
    start(stream->end());
}

ENTRY(cuGraphExecDestroy, (CUgraphExec executable), (executable)) {
    live(executable).destroyed = true;
}

ENTRY(cuGraphDestroy, (CUgraph graph), (graph)) {
    live(graph).destroyed = true;
    graph->nodes = {};
}

}  // namespace emulator
