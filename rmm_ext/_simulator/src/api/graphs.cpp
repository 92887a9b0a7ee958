// Stream capture and graphs.
#include "model/calls.hpp"
#include "model/computing.hpp"

using namespace simcuda;

namespace {

template <class Status>
void describe_capture(const Stream& stream, Status* status, auto* id, CUgraph* graph,
                      const CUgraphNode** dependencies, size_t* count) {
  *status = Status(capture_status(stream));
  if (!machine->capture_count) return;
  std::lock_guard guard{machine->lock};
  if (!stream.capture) return;
  if (id) *id = stream.capture->id;
  if (graph) *graph = reinterpret_cast<CUgraph>(stream.capture->graph);
  if (!dependencies && !count) return;
  const auto& last = stream.capture->last_described = last_nodes(stream);
  if (dependencies) *dependencies = last.data();
  if (count) *count = last.size();
}

// Every edge is of the default kind.
void list_dependencies(CUgraphNode node, CUgraphNode* dependencies, auto* edges, size_t* count) {
  const auto& all = reinterpret_cast<const CapturedNode*>(node)->dependencies;
  *count = dependencies ? std::min(*count, all.size()) : all.size();
  if (dependencies) std::copy_n(all.begin(), *count, dependencies);
  if (edges) std::fill_n(edges, *count, std::remove_pointer_t<decltype(edges)>{});
}

template <class Mode>
void exchange_mode(Mode* mode) {
  *mode = Mode(std::exchange(this_thread().capture_mode, CUstreamCaptureMode(*mode)));
}

CUgraphExec instantiate(CUgraph graph) {
  return reinterpret_cast<CUgraphExec>(*machine->graphs.insert(new Graph{graph_of(graph)}).first);
}

// One element for each reference that the caller holds.
using UserObject = std::vector<std::shared_ptr<void>>;

UserObject& references(cudaUserObject_t object) { return *reinterpret_cast<UserObject*>(object); }

void release_references(cudaUserObject_t object, unsigned count) {
  require(count <= references(object).size(), "more references are released than are held");
  references(object).resize(references(object).size() - count);
}

cudaUserObject_t new_user_object(void* data, cudaHostFn_t destructor, unsigned count) {
  require(count, "an object starts with at least one reference");
  auto* held = new UserObject;
  const auto destroy = [=] {
    delete held;
    destructor(data);
  };
  held->assign(count, {data, [=](void*) { this_thread().callbacks.push_back(destroy); }});
  return reinterpret_cast<cudaUserObject_t>(held);
}

void retain_for(CUgraph graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  require(!references(object).empty(), "the caller holds no reference to the object");
  graph_of(graph).user_objects.push_back(references(object).front());
  if (flags & cudaGraphUserObjectMove) release_references(object, count);
}

}  // namespace

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call<unlocked | not_sticky>(__func__, [&] { exchange_mode(mode); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return runtime_call<unlocked | not_sticky>(__func__, [&] { exchange_mode(mode); });
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  return driver_call(__func__, [&] { begin_capture(stream_of(stream), mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__,
                      [&] { begin_capture(runtime_stream(stream), CUstreamCaptureMode(mode)); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  return driver_call(__func__,
                     [&] { *graph = reinterpret_cast<CUgraph>(end_capture(stream_of(stream))); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return runtime_call(
      __func__, [&] { *graph = reinterpret_cast<CUgraph>(end_capture(runtime_stream(stream))); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return driver_call<unlocked>(__func__, [&] { *status = capture_status(stream_of(stream)); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call<unlocked>(
      __func__, [&] { *status = cudaStreamCaptureStatus(capture_status(runtime_stream(stream))); });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   size_t* count) {
  return driver_call<unlocked>(__func__, [&] {
    describe_capture(stream_of(stream), status, id, graph, dependencies, count);
  });
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   const CUgraphEdgeData**, size_t* count) {
  return cuStreamGetCaptureInfo_v2(stream, status, id, graph, dependencies, count);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* count) {
  return runtime_call<unlocked>(__func__, [&] {
    describe_capture(runtime_stream(stream), status, id, graph, dependencies, count);
  });
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode* dependencies,
                                       CUgraphEdgeData* edges, size_t* count) {
  return driver_call(__func__, [&] { list_dependencies(node, dependencies, edges, count); });
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t* dependencies,
#if CUDART_VERSION >= 13000
                                         cudaGraphEdgeData* edges,
#endif
                                         size_t* count) {
#if CUDART_VERSION < 13000
  cudaGraphEdgeData* edges = nullptr;
#endif
  return runtime_call(__func__, [&] { list_dependencies(node, dependencies, edges, count); });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime_call(__func__, [&] {
    if (nodes) refuse(CUDA_ERROR_NOT_SUPPORTED);  // nodes have handles only in their capture
    *count = graph_of(graph).nodes.size();
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return driver_call<with_context>(__func__, [&] { *executable = instantiate(graph); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return runtime_call<with_context>(__func__, [&] { *executable = instantiate(graph); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return driver_call<unlocked>(__func__, [&] {
    launch_and_compute([&] { launch_graph(graph_of(executable), stream_of(stream)); });
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call<unlocked>(__func__, [&] {
    launch_and_compute([&] { launch_graph(graph_of(executable), runtime_stream(stream)); });
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return driver_call(__func__, [&] { destroy(&graph_of(graph)); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, [&] { destroy(&graph_of(graph)); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return driver_call(__func__, [&] { destroy(&graph_of(executable)); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call(__func__, [&] { destroy(&graph_of(executable)); });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destructor, unsigned count,
                            unsigned) {
  return driver_call(__func__, [&] { *object = new_user_object(data, destructor, count); });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destructor,
                                 unsigned count, unsigned) {
  return runtime_call(__func__, [&] { *object = new_user_object(data, destructor, count); });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return driver_call(__func__, [&] { release_references(object, count); });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return runtime_call(__func__, [&] { release_references(object, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return driver_call(__func__, [&] { retain_for(graph, object, count, flags); });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  return runtime_call(__func__, [&] { retain_for(graph, object, count, flags); });
}

}  // extern "C"
