// Shared by the two kernels of `target_pick`: whether a row is padding, greedy or sampled.
#pragma once

#include "logits/rows.cuh"

struct PickMode {
  bool real, sampled;
  float scale;  // log2(e) / temperature

  __device__ PickMode(const Logits& logits, int row, const Ints num_nodes,
                      const float* temperatures) {
    constexpr float kMaxScale = 3.4e38f;
    const int request = row / logits.rows;
    const float temperature = temperatures ? temperatures[request] : 0.0f;
    real = !num_nodes || row % logits.rows < num_nodes[request];
    sampled = temperature > 0.0f;
    scale = sampled ? fminf(kLog2E / temperature, kMaxScale) : 0.0f;
  }
};
