// What the kernels of sparse attention pass to each other; kernels/sparse/reference.py has the method in plain PyTorch.
// They work on one sequence. An order is int32 [heads, tokens]: the token that stands at each place.
//
// A head's grouped keys lie in its first blocks. The blocks after those hold a summary of each: one key and one value.
// A tile of queries has a route, int32 [1 + all the blocks]: how many keys it attends to exactly, and then the blocks
// that it visits, summaries first. It also has a float16 bias for each summary, which masks those of visited blocks.
#pragma once
#include "attention_layout.cuh"

constexpr int FEATURES = 32;
constexpr float MASKED = -1024.f;

DEVICE int blocks_of(int keys) { return (keys + BLOCK - 1) / BLOCK; }
DEVICE int summary_blocks_of(int keys) { return blocks_of(blocks_of(keys)); }
DEVICE int route_size(int keys) { return 1 + summary_blocks_of(keys) + blocks_of(keys); }

// float32 [key heads, blocks]. Logarithms are in base 2.
struct alignas(16) SummaryTerms {
  float bias;      // added to the summary's logit, it stands for the whole block
  float headroom;  // how far above that the block may lie for some query, which counts in ranking alone
  float spread;    // of its logits, times that of its values: the error of a summary, for each unit of weight
  float unused;
};
