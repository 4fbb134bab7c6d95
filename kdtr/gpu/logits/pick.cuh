// What the two halves of a pick agree on.
#pragma once

#include "logits/rows.cuh"

struct Choice {
  bool real, sampled;
  float sharpness;  // log2(e) / temperature

  __device__ Choice(const Logits& logits, int row, const int* num_nodes,
                    const float* temperatures) {
    constexpr float kLargest = 3.4e38f;
    const int request = row / logits.rows;
    const float temperature = temperatures ? temperatures[request] : 0.0f;
    real = !num_nodes || row % logits.rows < num_nodes[request];
    sampled = temperature > 0.0f;
    sharpness = sampled ? fminf(kLog2E / temperature, kLargest) : 0.0f;
  }
};
