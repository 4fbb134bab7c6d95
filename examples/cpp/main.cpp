// An example port of the tree and attention ops, in C++17. Build and check it with:
//
//   c++ -std=c++17 -O2 -I"$(kdtr include-dir)" examples/cpp/*.cpp -o port
//   kdtr check --exec ./port --require exact

#include <iterator>

#include "ops.h"

int main() {
  // A case about an op or an optional argument that is not listed here is skipped.
  const kdtr_op ops[] = {
      {"tree_build", "min_score pad_token", tree_build},
      {"tree_accept", "stop_tokens max_commit", tree_accept},
      {"greedy_step", "min_score pad_token stop_tokens max_commit", greedy_step},
      {"verify_attn_mla", "", verify_attn_mla},
      {"verify_attn_gqa", "window", verify_attn_gqa},
  };
  return kdtr_serve(ops, std::size(ops));
}
