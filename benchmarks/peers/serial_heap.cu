// The baseline builder: thread 0 runs a binary heap in shared memory, and then the whole block
// writes the outputs. It expects finite tables with enough candidates to fill the budget.

constexpr int kMaxNodes = 1025;

struct Entry {
  double score;
  short parent, depth, rank;
};

// Compares rank tuples by climbing to the common parent. Neither entry is the other's ancestor.
__device__ bool before(Entry a, Entry b, const Entry* nodes) {
  if (a.score != b.score) return a.score > b.score;
  while (a.parent != b.parent) {
    if (a.depth >= b.depth) {
      a = nodes[a.parent];
    } else {
      b = nodes[b.parent];
    }
  }
  return a.rank < b.rank;
}

struct Heap {
  Entry* entries;
  const Entry* nodes;
  int size;

  __device__ void push(Entry entry) {
    int at = size++;
    for (; at > 0 && before(entry, entries[(at - 1) / 2], nodes); at = (at - 1) / 2) {
      entries[at] = entries[(at - 1) / 2];
    }
    entries[at] = entry;
  }

  __device__ Entry pop() {
    const Entry best = entries[0], last = entries[--size];
    int at = 0;
    for (int child = 1; child < size; at = child, child = 2 * at + 1) {
      child += child + 1 < size && before(entries[child + 1], entries[child], nodes);
      if (!before(entries[child], last, nodes)) break;
      entries[at] = entries[child];
    }
    entries[at] = last;
    return best;
  }
};

extern "C" __global__ void serial_heap(const float* __restrict__ log_probs, const int* token_ids,
                                       const int* root_token, int depth, int width, int budget,
                                       int* tokens, int* parents, int* depths, unsigned* mask) {
  __shared__ Entry nodes[kMaxNodes], entries[kMaxNodes];
  log_probs += blockIdx.x * depth * width;
  token_ids += blockIdx.x * depth * width;

  if (threadIdx.x == 0) {
    Heap heap{entries, nodes, 0};
    nodes[0] = {0.0, -1, 0, 0};
    heap.push({log_probs[0], 0, 1, 0});
    for (int index = 1; index <= budget; ++index) {
      const Entry node = nodes[index] = heap.pop();
      const float* row = log_probs + (node.depth - 1) * width;
      if (node.rank + 1 < min(width, budget)) {
        const double score = (node.score - row[node.rank]) + row[node.rank + 1];
        heap.push({score, node.parent, node.depth, short(node.rank + 1)});
      }
      if (node.depth < depth) {
        heap.push({node.score + row[width], short(index), short(node.depth + 1), 0});
      }
    }
  }
  __syncthreads();

  const int words = budget / 32 + 1;
  for (int i = threadIdx.x; i <= budget; i += blockDim.x) {
    const Entry node = nodes[i];
    const int at = blockIdx.x * (budget + 1) + i;
    tokens[at] = i ? token_ids[(node.depth - 1) * width + node.rank] : root_token[blockIdx.x];
    parents[at] = node.parent;
    depths[at] = node.depth;
    for (int word = words - 1, up = i; word >= 0; --word) {
      unsigned bits = 0;
      for (; up >= word * 32; up = nodes[up].parent) bits |= 1u << (up & 31);
      mask[at * words + word] = bits;
    }
  }
}
