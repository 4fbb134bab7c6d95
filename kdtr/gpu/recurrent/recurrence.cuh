// The delta rule's plain float32 recurrence along one path, for any sizes.
//
// Rows of the state (value channels) are independent, so a CTA takes a block of one head's rows and
// holds it in registers. Eight lanes share a row, so a dot product costs three shuffles. The path's
// nodes are prepared in shared memory eight at a time, by 16 lanes each.
// Defined by the launcher: KEY_GROUPS, the key size in units of 32, rounded up; ROWS, the rows of
// one thread; SHARED_BYTES; and those of delta.cuh.
#pragma once

#include "recurrent/delta.cuh"

constexpr int kThreads = 128, kRowLanes = 8, kNodeLanes = 16, kChunk = kThreads / kNodeLanes;
constexpr int kRowStep = kThreads / kRowLanes, kBlockRows = ROWS * kRowStep;
constexpr int kColumns = 32 * KEY_GROUPS;

// Keys and queries are at unit length, and zero past the key size.
struct alignas(16) StagedNode {
  float key[kColumns], query[kColumns], decay[kColumns];
  float value[kBlockRows];
  float beta;
};
static_assert(kChunk * sizeof(StagedNode) == SHARED_BYTES);

// The bits of four elements of the state.
struct alignas(4 * sizeof(State)) StoredFour {
  u32 words[sizeof(State)];
};

__device__ inline void store_four(float* to, const Vector<float>& four) {
  *reinterpret_cast<Vector<float>*>(to) = four;
}
__device__ inline void store_four(bfloat16* to, const Vector<float>& four) {
  *reinterpret_cast<u64*>(to) = pack(bfloat16{}, four.at[0], four.at[1]) |
                                u64(pack(bfloat16{}, four.at[2], four.at[3])) << 32;
}

class StateBlock {
 public:
  // `block` counts row blocks, then heads, then requests.
  __device__ StateBlock(const DeltaLayer& layer, const DeltaShape& shape, u32 block)
      : layer_(layer), shape_(shape) {
    const u32 blocks = ceil_div(shape.value_dim, kBlockRows);
    first_row_ = block % blocks * kBlockRows;
    head_ = block / blocks % shape.heads;
    request = block / blocks / shape.heads;
  }

  // Nothing is widened until all is loaded, or each load would wait for the one before.
  __device__ void load(int slot) {
    for_each_vector(slot, [&](Vector<float>& held, const State* stored, int size) {
      StoredFour bits{};
      if (shape_.state_is_aligned) {
        if (size > 0) bits = *reinterpret_cast<const StoredFour*>(stored);
      } else {
        State four[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (i < size) four[i] = stored[i];
        memcpy(&bits, four, sizeof bits);
      }
      memcpy(&held, &bits, sizeof bits);
    });
    for_each_vector(slot, [](Vector<float>& held, const State*, int) {
      State four[4];
      memcpy(four, &held, sizeof four);
#pragma unroll
      for (int i = 0; i < 4; ++i) held.at[i] = to_float(four[i]);
    });
  }

  __device__ void store(int slot) {
    for_each_vector(slot, [&](const Vector<float>& held, State* stored, int size) {
      if (shape_.state_is_aligned) {
        if (size > 0) store_four(stored, held);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (i < size) stored[i] = from_float<State>(held.at[i]);
      }
    });
  }

  // Absorbs `node_at(0)` to `node_at(length - 1)`, and calls `then(step, staged)` after each. `q`
  // may be null. The whole CTA must take part.
  template <typename NodeAt, typename Then>
  __device__ void absorb_path(int length, const T* q, NodeAt node_at, Then then) {
    StagedNode* const staged = reinterpret_cast<StagedNode*>(dynamic_shared());
    const int mine = threadIdx.x / kNodeLanes;
    for (int first = 0; first < length; first += kChunk) {
      if (first > 0) __syncthreads();
      stage(staged[mine], node_at(min(first + mine, length - 1)), q);
      __syncthreads();
      for (int i = 0; i < min(kChunk, length - first); ++i) {
        absorb(staged[i]);
        then(first + i, staged[i]);
      }
    }
  }

  // Each of the thread's rows times `vector`.
  __device__ void multiply(const float* vector, float (&products)[ROWS]) const {
#pragma unroll
    for (float& product : products) product = 0;
#pragma unroll
    for (int group = 0; group < KEY_GROUPS; ++group) {
      const Vector<float> part = load_vector(vector + column(group));
#pragma unroll
      for (int i = 0; i < 4 * ROWS; ++i)
        products[i / 4] += state_[i / 4][group].at[i % 4] * part.at[i % 4];
    }
#pragma unroll
    for (float& product : products) product = warp_sum<kRowLanes>(product);
  }

  __device__ void write_output(T* output, int node, const float (&values)[ROWS],
                               float scale) const {
    output += gate_index(node) * shape_.value_dim + first_row_;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      if (column(0) == 0 && first_row_ + row(r) < shape_.value_dim)
        output[row(r)] = from_float<T>(scale * values[r]);
  }

  i64 request;

 private:
  __device__ static int row(int r) { return r * kRowStep + threadIdx.x / kRowLanes; }
  __device__ static int column(int group) { return 32 * group + threadIdx.x % kRowLanes * 4; }

  __device__ i64 gate_index(int node) const {
    return (request * shape_.nodes + node) * shape_.heads + head_;
  }

  // `size` is the number of elements from the vector's first to the end of its row.
  template <typename Action>
  __device__ void for_each_vector(int slot, Action action) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      State* const stored = layer_.state + offset(shape_.state, slot, head_, first_row_ + row(r));
      const int columns = first_row_ + row(r) < shape_.value_dim ? shape_.key_dim : 0;
#pragma unroll
      for (int group = 0; group < KEY_GROUPS; ++group)
        action(state_[r][group], stored + column(group), columns - column(group));
    }
  }

  // One lane's share of a row that 16 lanes hold. It is zero past `size`.
  template <int kSize, typename Element>
  struct Share {
    Element at[kSize / kNodeLanes] = {};

    __device__ static int index(int i) { return i * kNodeLanes + threadIdx.x % kNodeLanes; }

    __device__ void load(const Element* from, int size) {
#pragma unroll
      for (int i = 0; i < kSize / kNodeLanes; ++i)
        if (index(i) < size) at[i] = from[index(i)];
    }

    template <typename Function>
    __device__ void store(float* to, Function function) const {
#pragma unroll
      for (int i = 0; i < kSize / kNodeLanes; ++i) to[index(i)] = function(to_float(at[i]));
    }

    __device__ void store_normalized(float* to) const {
      float squares = 0;
#pragma unroll
      for (const Element& each : at) squares += to_float(each) * to_float(each);
      const float norm = sqrtf(warp_sum<kNodeLanes>(squares) + kNormEpsilon);
      store(to, [&](float value) { return value / norm; });
    }
  };

  __device__ void stage(StagedNode& to, int node, const T* q) const {
    const int key_head = head_ / shape_.group, key_dim = shape_.key_dim;
    Share<kColumns, T> key, query;
    Share<kColumns, float> channel_g;
    Share<kBlockRows, T> value;
    key.load(layer_.k + offset(shape_.k, request, node, key_head), key_dim);
    if (q) query.load(q + offset(shape_.q, request, node, key_head), key_dim);
    if (layer_.channel_g) channel_g.load(layer_.channel_g + gate_index(node) * key_dim, key_dim);
    value.load(layer_.v + offset(shape_.v, request, node, head_) + first_row_,
               shape_.value_dim - first_row_);
    const float g = layer_.g[gate_index(node)], beta = layer_.beta[gate_index(node)];

    key.store_normalized(to.key);
    if (q) query.store_normalized(to.query);
    value.store(to.value, [](float each) { return each; });
    if (threadIdx.x % kNodeLanes == 0) to.beta = beta;
    // Every decay stays in the state for good, so the bias of expf would add up over the steps.
    const float decay = exp(double(g));
    if (layer_.channel_g) {
      channel_g.store(to.decay, [&](float each) { return decay * expf(each); });
    } else {
      channel_g.store(to.decay, [&](float) { return decay; });
    }
  }

  __device__ void absorb(const StagedNode& node) {
#pragma unroll
    for (int group = 0; group < KEY_GROUPS; ++group) {
      const Vector<float> decay = load_vector(node.decay + column(group));
#pragma unroll
      for (int i = 0; i < 4 * ROWS; ++i) state_[i / 4][group].at[i % 4] *= decay.at[i % 4];
    }
    float updates[ROWS];
    multiply(node.key, updates);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) updates[r] = node.beta * (node.value[row(r)] - updates[r]);
#pragma unroll
    for (int group = 0; group < KEY_GROUPS; ++group) {
      const Vector<float> key = load_vector(node.key + column(group));
#pragma unroll
      for (int i = 0; i < 4 * ROWS; ++i)
        state_[i / 4][group].at[i % 4] += updates[i / 4] * key.at[i % 4];
    }
  }

  const DeltaLayer& layer_;
  const DeltaShape& shape_;
  int head_, first_row_;
  Vector<float> state_[ROWS][KEY_GROUPS];
};
