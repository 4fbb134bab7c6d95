// The parameters of an attention call, and its mask. MLA is the case of one KV head whose values
// are the first channels of its keys.
//
// Query heads are packed into rows: for one request and KV head, row r is node r / group under the
// (r % group)-th query head that shares that KV head. Scores are scaled by log2(e), so that the
// softmax can use exp2.
// Defined by the launcher: ELEMENT, the type of the output; QUERY_ELEMENT, which is that or float8;
// CACHE_ELEMENT; SOFTCAP, 0 or 1.
#pragma once

#include "runtime/page_table.cuh"
#include "runtime/warp.cuh"

using Element = ELEMENT;
using QueryElement = QUERY_ELEMENT;
using CacheElement = CACHE_ELEMENT;
[[maybe_unused]] constexpr bool kFloat8 = sizeof(CacheElement) == 1;

// Divides a number that is not negative, with a multiplication and a shift.
struct Divider {
  u32 multiplier;
  int shift;

  __device__ int operator()(int number) const { return u64(u32(number)) * multiplier >> shift; }
};

// The queries, [request, node, head, channel], or a cache, [page, slot, head, channel].
template <typename T>
struct Rows {
  const T* data;
  i64 outer_stride, inner_stride, head_stride;

  __device__ const T* row(int outer, int inner, int head) const {
    return data + outer * outer_stride + inner * inner_stride + head * head_stride;
  }
};

// Filled by the launcher, so the layout must match its declaration in Python. Strides are in
// elements.
struct AttentionParams {
  Rows<QueryElement> q, q_rope;  // the first q_size channels, and the rest
  Rows<CacheElement> keys, values;
  PageTable page_table;
  INTS(prefix_len);
  const u32* visibility;
  INTS(num_nodes);
  const float* sinks;  // null for none
  Element* output;
  float* lse;
  int batch, slots, kv_heads, group, q_size, key_size, value_size;
  int pages, page_size, max_pages;
  Divider page_index, node;  // of a position, and of a row
  int window;                // 0 for none
  // A score in base 2 is q k * scale, or with a soft cap tanh(q k * cap_scale) * scale.
  float scale, cap_scale;
  float value_scale;

  __device__ int rows() const { return slots * group; }

  __device__ int head(int kv_head, int row) const { return (kv_head - node(row)) * group + row; }

  __device__ const QueryElement* query(const Rows<QueryElement>& part, int request, int kv_head,
                                       int row) const {
    return part.row(request, node(row), head(kv_head, row));
  }

  // The row's index in `lse`, and its row in `output`.
  __device__ i64 output_row(int request, int kv_head, int row) const {
    return (request * slots + node(row)) * (kv_heads * group) + head(kv_head, row);
  }

  __device__ int slot(int position) const { return position - page_index(position) * page_size; }
};

// A mask of the lowest `count` bits. `count` may be negative or above 32.
__device__ inline u32 bits_below(int count) {
  return count >= 32 ? ~0u : (1u << max(count, 0)) - 1;
}

// One request's lengths. They are clamped here, and page ids are checked where they are used, so
// that no value in device memory can cause an out-of-bounds access.
struct Request {
  int index, nodes, prefix, table_row;

  __device__ static Request read(const AttentionParams& p, int index) {
    const int capacity = p.max_pages * p.page_size;
    const int nodes = clamp(p.num_nodes[index], 0, min(p.slots, capacity));
    const int prefix = clamp(p.prefix_len[index], 0, capacity - nodes);
    return {index, nodes, nodes > 0 ? prefix : 0, p.page_table.row(index)};
  }

  // Keys outside [first_key, end_key) must not be read.
  __device__ int first_key(const AttentionParams& p) const {
    return p.window ? max(prefix - p.window + 1, 0) : 0;
  }
  __device__ int end_key() const { return prefix + nodes; }

  // The page that holds a key, or -1 if the key must not be read.
  __device__ PageTable::Entry page(const AttentionParams& p, int key) const {
    if (key < first_key(p) || key >= end_key()) return {-1};
    return p.page_table.page(table_row, p.page_index(key));
  }

  // Whether every node sees all of the keys in [begin, end).
  __device__ bool unmasked(const AttentionParams& p, int begin, int end) const {
    return end <= prefix && (!p.window || begin >= end_key() - p.window);
  }

  // Bit i says whether `node` sees key `begin + i`.
  __device__ u32 visible(const AttentionParams& p, int node, int begin) const {
    if (node >= nodes) return 0;
    const int offset = begin - prefix, word = offset >> 5;
    u32 in_prefix = bits_below(-offset);
    u32 in_tree =
        (u64(mask_word(p, node, word + 1)) << 32 | mask_word(p, node, word)) >> (offset & 31);
    if (p.window) {
      const int least_depth = depth(p, node) - p.window + 1;
      in_prefix &= ~bits_below(least_depth - offset);
      for (u32 rest = least_depth > 0 ? in_tree : 0; rest; rest &= rest - 1) {
        const int bit = __ffs(rest) - 1;
        if (depth(p, offset + bit) < least_depth) in_tree ^= 1u << bit;
      }
    }
    return in_prefix | in_tree;
  }

 private:
  __device__ u32 mask_word(const AttentionParams& p, int node, int word) const {
    if (word < 0 || word * 32 >= nodes) return 0;
    const i64 row = i64(index) * p.slots + node;
    return p.visibility[row * ceil_div(p.slots, 32) + word] & bits_below(nodes - word * 32);
  }

  __device__ int depth(const AttentionParams& p, int node) const {
    int seen = 0;
#pragma unroll 1
    for (int word = 0; word * 32 < nodes; ++word) seen += __popc(mask_word(p, node, word));
    return max(seen - 1, 0);
  }
};

// What to subtract from a row's scores before exp2, given their row max `m`. In a fully masked row
// that is -inf, and subtracting it would give NaN.
__device__ inline float softmax_shift(float m) { return m == -infinity() ? 0.0f : m; }

__device__ inline float reciprocal_or_zero(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }

// Adds a sink's logit to a row's softmax. Returns the rescale factor for the output so far.
__device__ inline float add_sink(float sink, float& row_max, float& row_sum) {
  const float new_max = max(row_max, sink * kLog2E), shift = softmax_shift(new_max);
  const float rescale = fast_exp2(row_max - shift);
  row_max = new_max;
  row_sum = row_sum * rescale + fast_exp2(sink * kLog2E - shift);
  return rescale;
}
