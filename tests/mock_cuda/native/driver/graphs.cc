// The driver's functions that build, instantiate, update and launch graphs.
#include "driver/graphs.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "driver/copies.h"
#include "driver/kernels.h"
#include "driver/streams.h"

using NodeCopies = std::unordered_map<CUgraphNode, CUgraphNode>;

// A snapshot of a graph. An update names a node of the original.
struct CUgraphExec_st {
  NodeCopies copies;
  CUgraph graph;
};

namespace {

std::unordered_set<Condition*>& conditions = *new std::unordered_set<Condition*>;

CUgraph clone(CUgraph graph, NodeCopies& copies) {
  CUgraph result = new CUgraph_st;
  for (CUgraphNode node : graph->nodes) {
    CUgraphNode copy = add_node(result, *node);
    for (CUgraphNode& dependency : copy->dependencies) dependency = copies.at(dependency);
    if (node->body) copy->body = clone(node->body, copies);
    copies[node] = copy;
  }
  return result;
}

bool has_conditional(CUgraph graph) {
  return std::ranges::any_of(
      graph->nodes, [](CUgraphNode node) { return node->condition || (node->body && has_conditional(node->body)); });
}

// Gives each node of `graph` the work of its counterpart. False if the two differ in topology.
bool take_work(CUgraph graph, CUgraph source) {
  if (graph->nodes.size() != source->nodes.size()) return false;
  for (size_t index = 0; index < source->nodes.size(); index++) {
    CUgraphNode node = graph->nodes[index];
    CUgraphNode counterpart = source->nodes[index];
    if (node->type != counterpart->type) return false;
    if (node->dependencies.size() != counterpart->dependencies.size()) return false;
    if (node->body && !take_work(node->body, counterpart->body)) return false;
    node->work = counterpart->work;
  }
  return true;
}

void run_graph(CUgraph graph);

void run_conditional(CUgraphNode node) {
  while (node->condition->value) {
    trace("graph_branch");
    TraceIndent indent;
    run_graph(node->body);
    if (!node->loops) return;
  }
}

void run_after_dependencies(CUgraphNode node, std::unordered_set<CUgraphNode>& done) {
  if (!done.insert(node).second) return;
  for (CUgraphNode dependency : node->dependencies) run_after_dependencies(dependency, done);
  if (node->work) {
    node->work();
  } else if (node->condition) {
    run_conditional(node);
  } else if (node->body) {
    run_graph(node->body);
  }
}

// In reverse, each node runs as late as its edges allow, which shows an edge that is missing.
void run_graph(CUgraph graph) {
  std::vector<CUgraphNode> order = graph->nodes;
  if (settings().reverse) std::ranges::reverse(order);
  std::unordered_set<CUgraphNode> done;
  for (CUgraphNode node : order) run_after_dependencies(node, done);
}

// The newer structures of parameters begin with the fields of the older ones.
template <class Older, class Newer>
const Older* as_older(const Newer& parameters) {
  return reinterpret_cast<const Older*>(&parameters);
}

Work copy_work(const CUDA_MEMCPY3D* copy) {
  return copy_on_device(copy->dstDevice, copy->srcDevice, copy->WidthInBytes);
}

Work fill_work(const CUDA_MEMSET_NODE_PARAMS* set) { return fill(set->dst, set->value, set->elementSize, set->width); }

CUresult add(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count, CUgraphNode_st node) {
  node.dependencies.assign(after, after + after_count);
  *added = add_node(graph, std::move(node));
  return CUDA_SUCCESS;
}

CUresult add_conditional(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count,
                         CUDA_CONDITIONAL_NODE_PARAMS& parameters) {
  if (parameters.size != 1) return refuse(CUDA_ERROR_NOT_SUPPORTED, "the mock lacks conditionals of several bodies");
  CUgraphNode_st node{
      .type = CU_GRAPH_NODE_TYPE_CONDITIONAL,
      .body = new CUgraph_st,
      .condition = pointer_to<Condition>(parameters.handle),
      .loops = parameters.type == CU_GRAPH_COND_TYPE_WHILE,
  };
  parameters.phGraph_out = new CUgraph(node.body);
  return add(added, graph, after, after_count, node);
}

CUresult update(CUgraphExec executable, CUgraphNode node, Work work) {
  DeviceLock lock;
  auto copy = executable->copies.find(node);
  if (copy == executable->copies.end()) return refuse(CUDA_ERROR_INVALID_VALUE, "an update of another graph's node");
  count("graph_updates");
  copy->second->work = std::move(work);
  return CUDA_SUCCESS;
}

// With no room given, only counts.
CUresult list_nodes(const std::vector<CUgraphNode>& nodes, CUgraphNode* room, size_t* size) {
  if (room) std::copy_n(nodes.begin(), std::min(*size, nodes.size()), room);
  *size = nodes.size();
  return CUDA_SUCCESS;
}

}  // namespace

CUgraphNode add_node(CUgraph graph, CUgraphNode_st node) {
  return graph->nodes.emplace_back(new CUgraphNode_st(std::move(node)));
}

void set_condition(u64 handle, u32 value) {
  Condition* condition = pointer_to<Condition>(handle);
  if (!conditions.contains(condition)) throw Fault{format("%#lx is not the handle of a conditional", handle)};
  condition->value = value;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_SUCCESS; }
CUresult cuDeviceGraphMemTrim(CUdevice) { return CUDA_SUCCESS; }

CUresult cuGraphAddEmptyNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count) {
  return add(added, graph, after, after_count, {.type = CU_GRAPH_NODE_TYPE_EMPTY});
}

CUresult cuGraphAddKernelNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  Work work = kernel_work(*parameters);
  if (!work) return CUDA_ERROR_INVALID_VALUE;
  return add(added, graph, after, after_count, {.type = CU_GRAPH_NODE_TYPE_KERNEL, .work = work});
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count,
                              const CUDA_MEMCPY3D* parameters, CUcontext) {
  return add(added, graph, after, after_count, {.type = CU_GRAPH_NODE_TYPE_MEMCPY, .work = copy_work(parameters)});
}

CUresult cuGraphAddMemsetNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count,
                              const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  return add(added, graph, after, after_count, {.type = CU_GRAPH_NODE_TYPE_MEMSET, .work = fill_work(parameters)});
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, size_t after_count,
                                  CUgraph child) {
  if (has_conditional(child)) return refuse(CUDA_ERROR_NOT_SUPPORTED, "a graph with a conditional cannot be cloned");
  NodeCopies copies;
  return add(added, graph, after, after_count, {.type = CU_GRAPH_NODE_TYPE_GRAPH, .body = clone(child, copies)});
}

CUresult cuGraphAddNode(CUgraphNode* added, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData*,
                        size_t after_count, CUgraphNodeParams* node) {
  switch (node->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
      return cuGraphAddEmptyNode(added, graph, after, after_count);
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return cuGraphAddKernelNode(added, graph, after, after_count, as_older<CUDA_KERNEL_NODE_PARAMS>(node->kernel));
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return cuGraphAddMemcpyNode(added, graph, after, after_count, &node->memcpy.copyParams, nullptr);
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return cuGraphAddMemsetNode(added, graph, after, after_count, as_older<CUDA_MEMSET_NODE_PARAMS>(node->memset),
                                  nullptr);
    case CU_GRAPH_NODE_TYPE_GRAPH:
      if (node->graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE) {
        return add(added, graph, after, after_count, {.type = node->type, .body = node->graph.graph});
      }
      return cuGraphAddChildGraphNode(added, graph, after, after_count, node->graph.graph);
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
      return add_conditional(added, graph, after, after_count, node->conditional);
    default:
      return refuse(CUDA_ERROR_NOT_SUPPORTED, format("the mock lacks graph nodes of type %d", node->type));
  }
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph, CUcontext, unsigned initial,
                                        unsigned flags) {
  DeviceLock lock;
  auto* condition =
      new Condition{.value = initial, .initial = initial, .resets = flags == CU_GRAPH_COND_ASSIGN_DEFAULT};
  conditions.insert(condition);
  *handle = address_of(condition);
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode, CUkernelNodeAttrID, const CUkernelNodeAttrValue*) {
  return CUDA_SUCCESS;
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* graph) {
  *graph = node->body;
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->type;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* room, size_t* size) {
  return list_nodes(graph->nodes, room, size);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* room, size_t* size) {
  std::vector<CUgraphNode> roots = graph->nodes;
  std::erase_if(roots, [](CUgraphNode node) { return !node->dependencies.empty(); });
  return list_nodes(roots, room, size);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instantiated, CUgraph graph, unsigned long long) {
  CUgraphExec executable = new CUgraphExec_st;
  executable->graph = clone(graph, executable->copies);
  count("graph_instantiations");
  trace(format("graph_instantiate %zu", executable->copies.size()));
  *instantiated = executable;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  Work work = kernel_work(*parameters);
  return work ? update(executable, node, work) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMCPY3D* parameters,
                                        CUcontext) {
  return update(executable, node, copy_work(parameters));
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext) {
  return update(executable, node, fill_work(parameters));
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child) {
  DeviceLock lock;
  if (CUresult error = update(executable, node, nullptr)) return error;
  if (take_work(executable->copies.at(node)->body, child)) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_VALUE, "an update changes the topology of a child graph");
}

CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraphNodeParams* changed) {
  switch (changed->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return cuGraphExecKernelNodeSetParams(executable, node, as_older<CUDA_KERNEL_NODE_PARAMS>(changed->kernel));
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return update(executable, node, copy_work(&changed->memcpy.copyParams));
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return update(executable, node, fill_work(as_older<CUDA_MEMSET_NODE_PARAMS>(changed->memset)));
    case CU_GRAPH_NODE_TYPE_GRAPH:
      return cuGraphExecChildGraphNodeSetParams(executable, node, changed->graph.graph);
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  DeviceLock lock;
  if (is_capturing(stream)) return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph launch in a capture");
  count("graph_launches");
  trace("graph_launch");
  for (Condition* condition : conditions) {
    if (condition->resets) condition->value = condition->initial;
  }
  TraceIndent indent;
  return perform([&] { run_graph(executable->graph); });
}
