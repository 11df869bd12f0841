// The driver's functions for streams and events. cuda.h leaves their types opaque, and they are defined here.
#include "driver/streams.h"

#include <atomic>

#include "driver/card.h"
#include "driver/graphs.h"

struct CUstream_st {
  CUgraph capture = nullptr;
  std::vector<CUgraphNode> last;  // what the next captured node depends on
};

struct CUevent_st {
  i64 time = 0;
  bool captured = false;
};

namespace {

constexpr float MILLISECONDS_A_TICK = 0.002;

std::atomic<i64> now;

CUstream_st& state_of(CUstream stream) {
  static CUstream_st& default_stream = *new CUstream_st;
  bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return is_default ? default_stream : *stream;
}

CUresult wait_for(const char* what) {
  count("host_waits");
  trace(format("wait %s", what));
  return sticky_error();
}

}  // namespace

CUresult enqueue(CUstream stream, CUgraphNodeType type, Work work) {
  DeviceLock lock;
  CUstream_st& state = state_of(stream);
  if (state.capture) {
    state.last = {add_node(state.capture, {.type = type, .dependencies = state.last, .work = std::move(work)})};
    return CUDA_SUCCESS;
  }
  count(type == CU_GRAPH_NODE_TYPE_KERNEL ? "host_launches" : "host_copies");
  return perform(work);
}

bool is_capturing(CUstream stream) { return state_of(stream).capture; }

void spend_time(i64 ticks) { now += ticks; }

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream, CUcontext* context) {
  *context = the_context();
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream) { return sticky_error(); }

CUresult cuStreamSynchronize(CUstream stream) {
  if (is_capturing(stream)) return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a wait for a capturing stream");
  return wait_for("stream");
}

CUresult cuCtxSynchronize() { return wait_for("device"); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  bool captured = event->captured || is_capturing(stream);
  return captured ? refuse(CUDA_ERROR_NOT_SUPPORTED, "the mock lacks events in a capture") : CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  if (is_capturing(stream)) return refuse(CUDA_ERROR_NOT_SUPPORTED, "the mock lacks host functions in a capture");
  function(argument);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode* dependencies,
                                     const CUgraphEdgeData*, size_t dependency_count, CUstreamCaptureMode) {
  count("graph_captures");
  trace("capture");
  state_of(stream) = {.capture = graph, .last = {dependencies, dependencies + dependency_count}};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = state_of(stream).capture;
  state_of(stream) = {};
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  *event = {.time = now, .captured = is_capturing(stream)};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent) { return sticky_error(); }

CUresult cuEventSynchronize(CUevent) { return wait_for("event"); }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = (1 + end->time - start->time) * MILLISECONDS_A_TICK;
  return CUDA_SUCCESS;
}
