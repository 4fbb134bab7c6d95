// An example port of tree_build and tree_accept in CUDA C++, written to be read rather than to be
// fast. CMakeLists.txt says how to build and check it.

#include "device_call.h"
#include "tree_accept.cuh"
#include "tree_build.cuh"

static void tree_build(kdtr_call* call) {
  DeviceCall device(call);
  Drafts in;
  in.log_probs = device.input<float>("top_log_probs", "B D K");
  in.token_ids = device.input<int32_t>("top_token_ids", "B D K");
  in.root_token = device.input<int32_t>("root_token", "B");
  in.max_nodes = device.optional<int32_t>("max_nodes", "B");
  in.depth = kdtr_axis(call, "D");
  in.width = kdtr_axis(call, "K");
  in.budget = kdtr::scalar<int32_t>(call, "budget");
  in.has_min_score = kdtr_argument(call, "min_score") != nullptr;
  in.min_score = kdtr::scalar<float>(call, "min_score", 0.0f);
  in.pad_token = kdtr::scalar<int32_t>(call, "pad_token", -1);
  if (in.budget < 0 || in.budget > kMaxBudget) {
    return kdtr_fail(call, "budget must be from 0 to %d, not %d", kMaxBudget, in.budget);
  }

  kdtr_set_axis(call, "N", in.budget + 1);
  kdtr_set_axis(call, "W", in.budget / 32 + 1);
  Trees out;
  out.num_nodes = device.output<int32_t>("num_nodes", "B");
  out.tokens = device.output<int32_t>("tokens", "B N");
  out.parents = device.output<int32_t>("parents", "B N");
  out.depths = device.output<int32_t>("depths", "B N");
  out.next_token = device.output<int32_t>("next_token", "B N");
  out.next_sibling = device.output<int32_t>("next_sibling", "B N");
  out.scores = device.output<double>("scores", "B N");
  out.visibility = device.output<uint32_t>("visibility", "B N W");

  const int blocks = kdtr_axis(call, "B");
  if (blocks > 0) build_kernel<<<blocks, kLanes>>>(in, out);
  device.finish();
}

static void tree_accept(kdtr_call* call) {
  DeviceCall device(call);
  Verified in;
  in.tokens = device.input<int32_t>("tokens", "B N");
  in.next_token = device.input<int32_t>("next_token", "B N");
  in.next_sibling = device.input<int32_t>("next_sibling", "B N");
  in.target_predict = device.input<int32_t>("target_predict", "B N");
  in.num_nodes = device.input<int32_t>("num_nodes", "B");
  in.stop_tokens = device.optional<int32_t>("stop_tokens", "S");
  in.max_commit = device.optional<int32_t>("max_commit", "B");
  in.batch = kdtr_axis(call, "B");
  in.slots = kdtr_axis(call, "N");
  in.stop_count = in.stop_tokens ? kdtr_axis(call, "S") : 0;

  Walks out;
  out.accepted_path = device.output<int32_t>("accepted_path", "B N");
  out.proposed = device.output<int32_t>("proposed", "B N");
  out.accept_len = device.output<int32_t>("accept_len", "B");
  out.commit_len = device.output<int32_t>("commit_len", "B");

  const int blocks = (in.batch + kWalksPerBlock - 1) / kWalksPerBlock;
  if (blocks > 0) accept_kernel<<<blocks, kWalksPerBlock>>>(in, out);
  device.finish();
}

int main() {
  const cudaError_t status = cudaSetDevice(0);
  if (status != cudaSuccess) {
    return kdtr_refuse((std::string("no usable GPU: ") + cudaGetErrorString(status)).c_str());
  }
  const kdtr_op ops[] = {
      {"tree_build", "min_score pad_token max_nodes", tree_build},
      {"tree_accept", "stop_tokens max_commit", tree_accept},
  };
  return kdtr_serve(ops, sizeof ops / sizeof *ops);
}
