// The mean query and the directions of kernels/sparse/reference.py, in one launch instead of forty.
// A block takes a key head, and a thread one token of its sample.
#include "sparse_layout.cuh"

constexpr int SLICES = THREADS / HEAD_DIM, COLUMNS = FEATURES / SLICES;

struct Sampled {
  const u16* x;
  i64 token_stride, head_stride, tokens;  // at most THREADS
  i64 group;                              // heads for each key head, which take turns

  DEVICE const u16* row(int token) const { return x + token * token_stride + (blockIdx.x * group + token % int(group)) * head_stride; }
  DEVICE float at(int token, int channel) const { return ELEMENT::unpack(__ldg(row(token) + channel)).x; }
};

struct DirectionsArgs {
  Sampled k, q;
  double scale;       // from a product to a logit in base 2
  float* mean_query;  // [key heads, HEAD_DIM]
  u16* for_keys;      // [key heads, HEAD_DIM, FEATURES]
  u16* for_queries;   // [heads, HEAD_DIM, FEATURES]
};

struct Shared {
  alignas(16) float directions[HEAD_DIM][FEATURES], logits[THREADS][FEATURES + 4];
  float gram[FEATURES][FEATURES + 1];
  float q_mean[HEAD_DIM], k_mean[HEAD_DIM], partial[SLICES][HEAD_DIM];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher's figure");

DEVICE void find_mean(Shared& shared, const Sampled& s, float* mean) {
  const int channel = threadIdx.x % HEAD_DIM;
  float sum = 0;
  _Pragma("unroll 16") for (int token = threadIdx.x / HEAD_DIM; token < s.tokens; token += SLICES) sum += s.at(token, channel);
  shared.partial[threadIdx.x / HEAD_DIM][channel] = sum;
  __syncthreads();
  if (threadIdx.x < HEAD_DIM) {
    for (int slice = 1; slice < SLICES; ++slice) sum += shared.partial[slice][channel];
    mean[channel] = sum / s.tokens;
  }
  __syncthreads();
}

// The Gram matrix of the logits becomes its Cholesky factor, but that each column is still to be divided by the root
// of its diagonal entry.
DEVICE void factorise(Shared& shared, int tokens) {
  const int column = threadIdx.x % FEATURES, first_row = threadIdx.x / FEATURES;
  constexpr int ROW_STEP = THREADS / FEATURES;
  float sums[FEATURES / ROW_STEP] = {};
  _Pragma("unroll 4") for (int token = 0; token < tokens; ++token)
    UNROLL for (int i = 0; i < FEATURES / ROW_STEP; ++i)
      sums[i] = fmaf(shared.logits[token][first_row + i * ROW_STEP], shared.logits[token][column], sums[i]);
  UNROLL for (int i = 0; i < FEATURES / ROW_STEP; ++i) shared.gram[first_row + i * ROW_STEP][column] = sums[i];
  __syncthreads();
  if (threadIdx.x < FEATURES) shared.gram[column][column] += warp_sum(shared.gram[column][column]) * 1e-5f + SMALLEST_SCALE;
  _Pragma("unroll 1") for (int pivot = 0; pivot < FEATURES - 1; ++pivot) {
    __syncthreads();
    const float factor = shared.gram[column][pivot] / shared.gram[pivot][pivot];
    for (int row = first_row; row < FEATURES; row += ROW_STEP)
      if (row >= column && column > pivot) shared.gram[row][column] -= shared.gram[row][pivot] * factor;
  }
  __syncthreads();
}

// One step of subspace iteration: the directions become mixtures of this sample's tokens.
DEVICE void iterate(Shared& shared, const Sampled& s, const float* mean, float scale) {
  const int tokens = s.tokens;
  float logits[FEATURES] = {};
  _Pragma("unroll 1") for (int first = 0; first < HEAD_DIM; first += 8) {
    float x[8];
    unpack8<ELEMENT>(load16(s.row(min(int(threadIdx.x), tokens - 1)) + first), x);
    UNROLL for (int e = 0; e < 8; ++e)
      UNROLL for (int f = 0; f < FEATURES; ++f)
        logits[f] = fmaf((x[e] - mean[first + e]) * scale, shared.directions[first + e][f], logits[f]);
  }
  UNROLL for (int f = 0; f < FEATURES; ++f) shared.logits[threadIdx.x][f] = logits[f];
  __syncthreads();
  factorise(shared, tokens);
  UNROLL for (int f = 0; f < FEATURES; ++f) {
    const float pivot = shared.gram[f][f], share = logits[f] * fast_reciprocal(pivot);
    UNROLL for (int later = f + 1; later < FEATURES; ++later) logits[later] -= share * shared.gram[later][f];
    shared.logits[threadIdx.x][f] = logits[f] * fast_rsqrt(pivot) * fast_rsqrt(tokens);
  }
  __syncthreads();

  const int channel = threadIdx.x % HEAD_DIM, first = threadIdx.x / HEAD_DIM * COLUMNS;
  float sums[COLUMNS] = {};
  _Pragma("unroll 8") for (int token = 0; token < tokens; ++token) {
    const float x = (s.at(token, channel) - mean[channel]) * scale;
    UNROLL for (int f = 0; f < COLUMNS; ++f) sums[f] = fmaf(x, shared.logits[token][first + f], sums[f]);
  }
  UNROLL for (int f = 0; f < COLUMNS; ++f) shared.directions[channel][first + f] = sums[f];
  __syncthreads();
}

DEVICE void store(const Shared& shared, u16* to, float scale) {
  const float* from = shared.directions[0];
  for (int at = threadIdx.x; at < HEAD_DIM * FEATURES; at += THREADS) to[at] = ELEMENT::pack(from[at] * scale, 0.f);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) directions(const DirectionsArgs a) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const float scale = a.scale;
  find_mean(shared, a.q, shared.q_mean), find_mean(shared, a.k, shared.k_mean);
  if (threadIdx.x < HEAD_DIM) a.mean_query[blockIdx.x * HEAD_DIM + threadIdx.x] = shared.q_mean[threadIdx.x] * scale;
  for (int at = threadIdx.x; at < HEAD_DIM * FEATURES; at += THREADS) {
    const int channel = at / FEATURES, f = at % FEATURES;
    shared.directions[channel][f] = a.k.at(f * int(a.k.tokens) / FEATURES, channel) - shared.k_mean[channel];
  }
  __syncthreads();
  iterate(shared, a.q, shared.q_mean, scale);
  store(shared, a.for_keys + blockIdx.x * HEAD_DIM * FEATURES, 1.f);
  iterate(shared, a.k, shared.k_mean, 1.f);
  for (int head = 0; head < a.q.group; ++head)
    store(shared, a.for_queries + (blockIdx.x * a.q.group + head) * HEAD_DIM * FEATURES, scale);
}
