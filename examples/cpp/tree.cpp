// The best-first search and the walk. docs/ops.md defines them.

#include <algorithm>
#include <limits>
#include <queue>
#include <vector>

#include "ops.h"

namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

struct Candidate {
  double score;
  std::vector<int> ranks;  // one for each row down to its own
  int parent;
  int prev_sibling;  // a node, or -1 for a first child

  // "Worse than": of equal scores, the smallest rank tuple is the best.
  bool operator<(const Candidate& other) const {
    return score != other.score ? score < other.score : ranks > other.ranks;
  }
};

// One request's nodes 1, 2, 3 and so on. `min_score` may be null.
std::vector<Candidate> search(const float* table, int64_t depth, int64_t width, int budget,
                              const float* min_score) {
  std::vector<Candidate> nodes;
  std::priority_queue<Candidate> frontier;
  if (depth > 0 && width > 0) frontier.push({table[0], {0}, 0, -1});
  for (int node = 1; node <= budget && !frontier.empty(); ++node) {
    const Candidate best = frontier.top();
    frontier.pop();
    if (min_score && best.score <= *min_score) break;
    nodes.push_back(best);

    const int64_t row = best.ranks.size() - 1, rank = best.ranks.back();
    const float* log_probs = table + row * width;
    if (rank + 1 < width) {
      // Subtracting -inf from -inf would give NaN.
      const double rest = best.score == kMinusInfinity ? best.score : best.score - log_probs[rank];
      Candidate sibling{rest + log_probs[rank + 1], best.ranks, best.parent, node};
      ++sibling.ranks.back();
      frontier.push(sibling);
    }
    if (row + 1 < depth) {
      Candidate child{best.score + table[(row + 1) * width], best.ranks, node, -1};
      child.ranks.push_back(0);
      frontier.push(child);
    }
  }
  return nodes;
}

// What the walk needs of a batch of trees: [B, N] arrays, and `num_nodes` [B].
struct Trees {
  const int32_t *tokens, *next_token, *next_sibling, *num_nodes;
};

Trees build(kdtr_call* call) {
  const float* log_probs = kdtr::input<float>(call, "top_log_probs", "B D K");
  const int32_t* token_ids = kdtr::input<int32_t>(call, "top_token_ids", "B D K");
  const int32_t* root_token = kdtr::input<int32_t>(call, "root_token", "B");
  const int32_t budget = kdtr::scalar<int32_t>(call, "budget");
  const float* min_score = kdtr::optional<float>(call, "min_score", "");
  const int32_t pad_token = kdtr::scalar<int32_t>(call, "pad_token", -1);
  require(budget >= 0 && budget <= 4096, "budget must be from 0 to 4096");

  const int64_t depth = kdtr_axis(call, "D"), width = kdtr_axis(call, "K");
  const int64_t slots = budget + 1, words = (slots + 31) / 32;
  kdtr_set_axis(call, "N", slots);
  kdtr_set_axis(call, "W", words);
  int32_t* num_nodes = kdtr::output<int32_t>(call, "num_nodes", "B");
  int32_t* tokens = kdtr::output<int32_t>(call, "tokens", "B N", pad_token);
  int32_t* parents = kdtr::output<int32_t>(call, "parents", "B N", -1);
  int32_t* depths = kdtr::output<int32_t>(call, "depths", "B N");
  double* scores = kdtr::output<double>(call, "scores", "B N", kMinusInfinity);
  int32_t* next_token = kdtr::output<int32_t>(call, "next_token", "B N", -1);
  int32_t* next_sibling = kdtr::output<int32_t>(call, "next_sibling", "B N", -1);
  uint32_t* visibility = kdtr::output<uint32_t>(call, "visibility", "B N W");

  for (int64_t b = 0; b < kdtr_axis(call, "B"); ++b) {
    const int64_t root = b * slots, table = b * depth * width;
    tokens[root] = root_token[b];
    scores[root] = 0.0;
    num_nodes[b] = 1;
    for (const Candidate& found : search(log_probs + table, depth, width, budget, min_score)) {
      const int node = num_nodes[b]++, row = found.ranks.size() - 1;
      tokens[root + node] = token_ids[table + row * width + found.ranks.back()];
      parents[root + node] = found.parent;
      depths[root + node] = row + 1;
      scores[root + node] = found.score;
      (found.prev_sibling < 0 ? next_token[root + found.parent]
                              : next_sibling[root + found.prev_sibling]) = node;
    }
    for (int slot = 0; slot < slots; ++slot) {
      uint32_t* mask = visibility + (root + slot) * words;
      for (int seen = slot; seen >= 0; seen = parents[root + seen]) {
        mask[seen / 32] |= 1u << seen % 32;
      }
    }
  }
  return {tokens, next_token, next_sibling, num_nodes};
}

// The highest-numbered child of `node` whose token is `wanted`, or -1.
int matching_child(const Trees& trees, int64_t root, int count, int node, int32_t wanted) {
  int match = -1, steps = 0;
  for (int child = trees.next_token[root + node]; child != -1;
       child = trees.next_sibling[root + child]) {
    require(child > 0 && child < count && ++steps < count, "a link is out of range or cyclic");
    if (trees.tokens[root + child] == wanted) match = std::max(match, child);
  }
  return match;
}

void walk(kdtr_call* call, const Trees& trees) {
  const int32_t* target_predict = kdtr::input<int32_t>(call, "target_predict", "B N");
  const int32_t* stops = kdtr::optional<int32_t>(call, "stop_tokens", "S");
  const int32_t* stops_end = stops ? stops + kdtr_axis(call, "S") : stops;
  const int32_t* max_commit = kdtr::optional<int32_t>(call, "max_commit", "B");

  int32_t* accepted_path = kdtr::output<int32_t>(call, "accepted_path", "B N", -1);
  int32_t* accept_len = kdtr::output<int32_t>(call, "accept_len", "B");
  int32_t* proposed = kdtr::output<int32_t>(call, "proposed", "B N", -1);
  int32_t* commit_len = kdtr::output<int32_t>(call, "commit_len", "B");

  const int64_t slots = kdtr_axis(call, "N");
  for (int64_t b = 0; b < kdtr_axis(call, "B"); ++b) {
    const int64_t root = b * slots;
    const int count = trees.num_nodes[b], room = max_commit ? max_commit[b] : count;
    require(count <= slots, "num_nodes is over N");
    bool stopped = false;
    for (int node = count > 0 && room > 0 ? 0 : -1; node != -1;) {
      require(accept_len[b] < count, "the links form a cycle");
      accepted_path[root + accept_len[b]++] = node;
      // The prediction is committed either way: as a matched draft, or as the bonus token.
      const int32_t token = target_predict[root + node];
      if (!stopped && commit_len[b] < room) {
        proposed[root + commit_len[b]++] = token;
        stopped = std::find(stops, stops_end, token) != stops_end;
      }
      node = matching_child(trees, root, count, node, token);
    }
  }
}

}  // namespace

void tree_build(kdtr_call* call) { build(call); }

void tree_accept(kdtr_call* call) {
  walk(call, {kdtr::input<int32_t>(call, "tokens", "B N"),
              kdtr::input<int32_t>(call, "next_token", "B N"),
              kdtr::input<int32_t>(call, "next_sibling", "B N"),
              kdtr::input<int32_t>(call, "num_nodes", "B")});
}

void greedy_step(kdtr_call* call) { walk(call, build(call)); }
