// Tree-verify attention, one query at a time. docs/ops.md defines it.
//
// It sums in float64 and answers in float32, which is allowed whatever the type of `q`.

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "ops.h"

namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// An argument in any of the three types that attention takes, widened to float32.
std::vector<float> reals(kdtr_call* call, const char* name, const char* axes) {
  const kdtr_array* given = kdtr_argument(call, name);
  if (!given || (given->type != KDTR_F16 && given->type != KDTR_BF16)) {
    const float* values = kdtr::input<float>(call, name, axes);
    return {values, values + given->count};
  }
  const auto* bits = static_cast<const uint16_t*>(kdtr_input(call, name, given->type, axes));
  kdtr::check(call);
  std::vector<float> values(given->count);
  std::transform(bits, bits + given->count, values.begin(),
                 given->type == KDTR_F16 ? kdtr_f16_to_f32 : kdtr_bf16_to_f32);
  return values;
}

// Where one request's keys are, and which of them each node may see.
struct Request {
  const int32_t* page_table;
  const uint32_t* visibility;
  int64_t max_pages, pages, page_size, words;
  int64_t prefix, count, window;

  bool allows(int64_t node, int64_t other) const {
    return visibility[node * words + other / 32] >> other % 32 & 1;
  }

  // A node is stored in its own slot, but its position in the text follows from its depth.
  std::vector<int64_t> positions() const {
    std::vector<int64_t> result;
    for (int64_t node = 0; node < count; ++node) {
      int64_t seen = 0;
      for (int64_t other = 0; other < count; ++other) seen += allows(node, other);
      result.push_back(prefix + std::max<int64_t>(seen - 1, 0));
    }
    return result;
  }

  int64_t cache_row(int64_t slot) const {
    require(slot / page_size < max_pages, "a request is longer than its page table");
    const int64_t page = page_table[slot / page_size];
    require(page >= 0 && page < pages, "a page id is outside the cache");
    return page * page_size + slot % page_size;
  }

  // No other row may be read: it can hold NaN, which even a weight of 0 would spread.
  std::vector<int64_t> rows_seen(int64_t node, const std::vector<int64_t>& position) const {
    std::vector<int64_t> rows;
    const int64_t oldest = std::max<int64_t>(position[node] - window + 1, 0);
    for (int64_t slot = oldest; slot < prefix; ++slot) rows.push_back(cache_row(slot));
    for (int64_t other = 0; other < count; ++other) {
      if (allows(node, other) && position[other] >= oldest) {
        rows.push_back(cache_row(prefix + other));
      }
    }
    return rows;
  }
};

// One KV head of the cache.
struct Head {
  const float *keys, *values;
  int64_t row_stride, key_size, value_size;

  // Writes one query's output, and returns its log-sum-exp.
  float attend(const float* query, double scale, const std::vector<int64_t>& rows,
               float* output) const {
    std::vector<double> scores, sums(value_size);
    for (int64_t row : rows) {
      const float* key = keys + row * row_stride;
      double dot = 0;
      for (int64_t c = 0; c < key_size; ++c) dot += double{query[c]} * key[c];
      scores.push_back(scale * dot);
    }
    const double top = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      const double weight = std::exp(scores[i] - top);
      const float* value = values + rows[i] * row_stride;
      for (int64_t c = 0; c < value_size; ++c) sums[c] += weight * value[c];
      total += weight;
    }
    for (int64_t c = 0; c < value_size; ++c) output[c] = sums[c] / total;
    return top + std::log(total);
  }
};

// The caches are [pages, page_size, H_kv, C], and a value is the first `v_dim` of its row.
void verify(kdtr_call* call, const std::vector<float>& keys, const std::vector<float>& values) {
  const std::vector<float> q = reals(call, "q", "B N H C");
  const int64_t slots = kdtr_axis(call, "N"), words = (slots + 31) / 32;
  kdtr_set_axis(call, "W", words);
  const int32_t* page_table = kdtr::input<int32_t>(call, "page_table", "B max_pages");
  const int32_t* prefix_len = kdtr::input<int32_t>(call, "prefix_len", "B");
  const uint32_t* visibility = kdtr::input<uint32_t>(call, "visibility", "B N W");
  const int32_t* num_nodes = kdtr::input<int32_t>(call, "num_nodes", "B");
  const float scale = kdtr::scalar<float>(call, "scale");
  const int32_t window = kdtr::scalar<int32_t>(call, "window", INT32_MAX);
  float* output = kdtr::output<float>(call, "output", "B N H v_dim");
  float* lse = kdtr::output<float>(call, "lse", "B N H", kMinusInfinity);

  const int64_t heads = kdtr_axis(call, "H"), kv_heads = kdtr_axis(call, "H_kv");
  const int64_t size = kdtr_axis(call, "C"), v_dim = kdtr_axis(call, "v_dim");
  const int64_t pages = kdtr_axis(call, "pages"), page_size = kdtr_axis(call, "page_size");
  const int64_t max_pages = kdtr_axis(call, "max_pages");
  require(kv_heads > 0 && heads % kv_heads == 0, "H must be a multiple of H_kv");
  require(v_dim <= size, "v_dim is over C");
  require(page_size > 0, "a page has no rows");

  for (int64_t b = 0; b < kdtr_axis(call, "B"); ++b) {
    if (num_nodes[b] == 0) continue;
    require(num_nodes[b] <= slots && prefix_len[b] >= 0, "num_nodes or prefix_len is out of range");
    const Request request{page_table + b * max_pages,
                          visibility + b * slots * words,
                          max_pages,
                          pages,
                          page_size,
                          words,
                          prefix_len[b],
                          num_nodes[b],
                          window};
    const std::vector<int64_t> positions = request.positions();
    for (int64_t node = 0; node < request.count; ++node) {
      const std::vector<int64_t> rows = request.rows_seen(node, positions);
      if (rows.empty()) continue;
      for (int64_t h = 0; h < heads; ++h) {
        const int64_t at = (b * slots + node) * heads + h, first = h / (heads / kv_heads) * size;
        const Head head{keys.data() + first, values.data() + first, kv_heads * size, size, v_dim};
        lse[at] = head.attend(q.data() + at * size, scale, rows, output + at * v_dim);
      }
    }
  }
}

}  // namespace

void verify_attn_gqa(kdtr_call* call) {
  const std::vector<float> keys = reals(call, "k_cache", "pages page_size H_kv C");
  const std::vector<float> values = reals(call, "v_cache", "pages page_size H_kv C");
  kdtr_set_axis(call, "v_dim", kdtr_axis(call, "C"));
  verify(call, keys, values);
}

// Absorbed MLA is GQA with one KV head, whose values are the start of its keys.
void verify_attn_mla(kdtr_call* call) {
  const std::vector<float> cache = reals(call, "kv_cache", "pages page_size C");
  kdtr_set_axis(call, "H_kv", 1);
  kdtr_set_axis(call, "v_dim", kdtr::scalar<int32_t>(call, "v_dim"));
  verify(call, cache, cache);
}
