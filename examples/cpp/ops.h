#pragma once

#include <kdtr.h>

#include <stdexcept>

void tree_build(kdtr_call* call);
void tree_accept(kdtr_call* call);
void greedy_step(kdtr_call* call);
void verify_attn_mla(kdtr_call* call);
void verify_attn_gqa(kdtr_call* call);

// kdtr_serve turns an exception into an error reply.
inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}
