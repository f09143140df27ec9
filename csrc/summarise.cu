// A summary of each block of grouped keys: its K and V averaged with the weights that the mean query gives them.
// A block of threads takes a block of keys of one head. A row is spread over LANES lanes.
#include "sparse_layout.cuh"

constexpr int LANES = 16, GROUPS = THREADS / LANES, ROWS = BLOCK / GROUPS;
constexpr float JENSEN = 0.2f, LARGEST_JENSEN = 2.f, LARGEST_HEADROOM = 12.f;  // kernels/sparse/reference.py has the reasons

struct Tokens {
  const u16* x;
  i64 token_stride, head_stride;
};

struct SummariseArgs {
  Tokens k, v, features;
  const int* order;
  const float* mean_query;  // [heads, HEAD_DIM], scaled to give logits in base 2
  u16 *summary_k, *summary_v;  // [blocks, heads, HEAD_DIM]
  SummaryTerms* terms;
  i64 tokens;
};

DEVICE float row_sum(float x) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// `combine` over the block's rows, for a value that the lanes of a row agree on.
template <class Combine>
DEVICE float over_rows(const float (&x)[ROWS], Combine combine) {
  __shared__ float partial[GROUPS];
  float own = x[0];
  UNROLL for (int i = 1; i < ROWS; ++i) own = combine(own, x[i]);
  __syncthreads();
  if (threadIdx.x % LANES == 0) partial[threadIdx.x / LANES] = own;
  __syncthreads();
  own = partial[0];
  UNROLL for (int i = 1; i < GROUPS; ++i) own = combine(own, partial[i]);
  return own;
}

DEVICE float total(const float (&x)[ROWS]) { return over_rows(x, [](float a, float b) { return a + b; }); }

// Turns logits into weights that sum to 1, and gives the logarithm of what they summed to.
DEVICE float softmax(float (&x)[ROWS]) {
  const float top = over_rows(x, [](float a, float b) { return fmaxf(a, b); });
  UNROLL for (float& each : x) each = fast_exp2(each - top);
  const float sum = total(x);
  UNROLL for (float& each : x) each *= fast_reciprocal(sum);
  return top + fast_log2(sum);
}

template <int WIDTH>
struct Rows {
  static constexpr int EACH = WIDTH / LANES;
  struct alignas(2 * EACH) Part {
    u32 words[EACH / 2];
  };
  Part parts[ROWS];
  float mean[EACH];

  DEVICE Rows(const Tokens& from, const int (&tokens)[ROWS]) {
    const u16* head = from.x + blockIdx.y * from.head_stride + threadIdx.x % LANES * EACH;
    UNROLL for (int i = 0; i < ROWS; ++i) parts[i] = *reinterpret_cast<const Part*>(head + tokens[i] * from.token_stride);
  }

  DEVICE float at(int i, int e) const {
    const float2 pair = ELEMENT::unpack(parts[i].words[e / 2]);
    return e % 2 ? pair.y : pair.x;
  }

  DEVICE void average(const float (&weights)[ROWS]) {
    __shared__ float partial[GROUPS][WIDTH], means[WIDTH];
    __syncthreads();
    UNROLL for (int e = 0; e < EACH; ++e) {
      float sum = 0;
      UNROLL for (int i = 0; i < ROWS; ++i) sum = fmaf(weights[i], at(i, e), sum);
      partial[threadIdx.x / LANES][e * LANES + threadIdx.x % LANES] = sum;
    }
    __syncthreads();
    if (threadIdx.x < WIDTH) {
      float sum = 0;
      UNROLL for (auto& group : partial) sum += group[threadIdx.x];
      means[threadIdx.x] = sum;
    }
    __syncthreads();
    UNROLL for (int e = 0; e < EACH; ++e) mean[e] = means[e * LANES + threadIdx.x % LANES];
  }

  // This lane's share of a row's squared distance from the mean.
  DEVICE float deviation(int i) const {
    float sum = 0;
    UNROLL for (int e = 0; e < EACH; ++e) sum = fmaf(at(i, e) - mean[e], at(i, e) - mean[e], sum);
    return sum;
  }

  DEVICE void store_mean(u16* summaries) const {
    if (threadIdx.x >= LANES) return;
    u32* to = reinterpret_cast<u32*>(summaries + (blockIdx.x * i64(gridDim.y) + blockIdx.y) * WIDTH + threadIdx.x * EACH);
    UNROLL for (int e = 0; e < EACH; e += 2)
      to[e / 2] = ELEMENT::pack(saturated<ELEMENT>(mean[e]), saturated<ELEMENT>(mean[e + 1]));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) summarise(const SummariseArgs a) {
  const int first = blockIdx.x * BLOCK, count = min(BLOCK, int(a.tokens) - first);
  const auto present = [&](int i) { return i * GROUPS + int(threadIdx.x / LANES) < count; };
  int tokens[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i)
    tokens[i] = __ldg(a.order + blockIdx.y * a.tokens + first + (present(i) ? i * GROUPS + threadIdx.x / LANES : 0));
  Rows<HEAD_DIM> k(a.k, tokens), v(a.v, tokens);
  Rows<FEATURES> features(a.features, tokens);

  float weights[ROWS], terms[ROWS], query[k.EACH];
  UNROLL for (int e = 0; e < k.EACH; ++e)
    query[e] = __ldg(a.mean_query + blockIdx.y * HEAD_DIM + threadIdx.x % LANES * k.EACH + e);
  UNROLL for (int i = 0; i < ROWS; ++i) {
    float logit = 0;
    UNROLL for (int e = 0; e < k.EACH; ++e) logit = fmaf(query[e], k.at(i, e), logit);
    logit = row_sum(logit), weights[i] = present(i) ? logit : -3e38f;
  }
  softmax(weights);
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = -weights[i] * fast_log2(weights[i] + SMALLEST_SCALE);
  const float entropy = total(terms);
  k.average(weights), k.store_mean(a.summary_k);
  v.average(weights), v.store_mean(a.summary_v);
  UNROLL for (int i = 0; i < ROWS; ++i) terms[i] = weights[i] * row_sum(v.deviation(i));
  const float value_variance = total(terms);

  features.average(weights);
  float distances[ROWS];
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const float square = row_sum(features.deviation(i));
    terms[i] = weights[i] * square, distances[i] = present(i) ? sqrtf(square) : -3e38f;
  }
  const float deviation = sqrtf(total(terms)),
              headroom = min_or_nan(softmax(distances) - fast_log2(count), LARGEST_HEADROOM);
  if (threadIdx.x == 0)
    a.terms[blockIdx.y * gridDim.x + blockIdx.x] = {entropy + fminf(JENSEN * deviation, LARGEST_JENSEN), headroom,
                                                    deviation * sqrtf(value_variance)};
}
