// One level of the tree that groups similar tokens: each node is halved across the principal direction of its features.
// A block takes a node of a head. The halves are whole numbers of units, a block of keys or a tile of queries, and
// keep their tokens' order. Nothing depends on timing, so the same features give the same order.
#include "sparse_layout.cuh"

constexpr int SAMPLES_A_QUAD = 8, ITERATIONS = 5, BUCKETS = 256;
static_assert(FEATURES == 32, "a quad holds a token, and a warp holds a direction");

struct SplitArgs {
  const u16* features;  // [heads, tokens, FEATURES]
  const int* from;      // an order
  int* to;
  u8* buckets;  // [heads, tokens] of scratch
  i64 tokens, first, unit, level;  // the places before `first` are left alone
};

struct Node {
  int start, middle, stop;

  DEVICE Node(const SplitArgs& a) {
    const int first = a.first, unit = a.unit, tokens = a.tokens;
    int low = 0, high = (tokens - first + unit - 1) / unit;
    for (int bit = int(a.level) - 1; bit >= 0; --bit) (blockIdx.x >> bit & 1 ? low : high) = (low + high) / 2;
    start = first + low * unit, middle = first + (low + high) / 2 * unit, stop = min(first + high * unit, tokens);
  }
};

DEVICE float dot(const float (&x)[8], const float (&y)[8]) {
  float sum = 0;
  UNROLL for (int e = 0; e < 8; ++e) sum = fmaf(x[e], y[e], sum);
  return quad_sum(sum);
}

// Each quad's vector becomes the mean of them all.
DEVICE void average_over_quads(float (&x)[8]) {
  __shared__ float partial[THREADS / 32][FEATURES];
  // At each step a lane hands half of its channels on, so lane l ends with channel 8 * (l % 4) + l / 4.
  UNROLL for (int half = 4; half > 0; half /= 2) {
    const bool upper = threadIdx.x & 4 * half;
    UNROLL for (int e = 0; e < half; ++e)
      x[e] = (upper ? x[e + half] : x[e]) + __shfl_xor_sync(ALL_LANES, upper ? x[e] : x[e + half], 4 * half);
  }
  __syncthreads();
  partial[threadIdx.x / 32][threadIdx.x % 32] = x[0];
  __syncthreads();
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += partial[warp][threadIdx.x % 32];
  sum *= fast_reciprocal(blockDim.x / 4);
  UNROLL for (int e = 0; e < 8; ++e) x[e] = __shfl_sync(ALL_LANES, sum, 4 * e + threadIdx.x % 4);
}

// By power iteration on a sample. The direction comes out scaled so that the sample's deviation along it is about 1.
template <class Load>
DEVICE void fit(const Node& node, Load load, float (&direction)[8], float& centre) {
  float sample[SAMPLES_A_QUAD][8], mean[8] = {};
  const float step = float(node.stop - node.start) / (SAMPLES_A_QUAD * blockDim.x / 4);
  UNROLL for (int i = 0; i < SAMPLES_A_QUAD; ++i) {
    load(min(node.start + int((i * blockDim.x / 4 + threadIdx.x / 4) * step), node.stop - 1), sample[i]);
    UNROLL for (int e = 0; e < 8; ++e) mean[e] = fmaf(sample[i][e], 1.f / SAMPLES_A_QUAD, mean[e]);
  }
  average_over_quads(mean);
  UNROLL for (int e = 0; e < 8; ++e) {
    UNROLL for (auto& x : sample) x[e] -= mean[e];
    direction[e] = sample[0][e] * (threadIdx.x < 4);
  }
  average_over_quads(direction);
  _Pragma("unroll 1") for (int iteration = 0; iteration < ITERATIONS; ++iteration) {
    const float inverse = fast_rsqrt(dot(direction, direction) + SMALLEST_SCALE) / SAMPLES_A_QUAD;
    float next[8] = {};
    UNROLL for (auto& x : sample) {
      const float along = dot(x, direction) * inverse;
      UNROLL for (int e = 0; e < 8; ++e) next[e] = fmaf(along, x[e], next[e]);
    }
    average_over_quads(next);
    UNROLL for (int e = 0; e < 8; ++e) direction[e] = next[e];
  }
  // Its length is now the variance along it.
  const float scale = fast_exp2(-0.75f * fast_log2(dot(direction, direction) + SMALLEST_SCALE));
  UNROLL for (int e = 0; e < 8; ++e) direction[e] *= scale;
  centre = dot(mean, direction);
}

// The bucket in which the first half ends, and how many of that bucket's tokens it has room for.
DEVICE int2 find_cut(const int (&counts)[BUCKETS], int first_half) {
  const auto below = [&](int bucket) {
    int count = 0;
    UNROLL for (int at = threadIdx.x % 32; at < BUCKETS; at += 32) count += at < bucket ? counts[at] : 0;
    return __reduce_add_sync(ALL_LANES, count);
  };
  int cut = 0;
  for (int bit = BUCKETS / 2; bit > 0; bit /= 2) cut += below(cut + bit) <= first_half ? bit : 0;
  return {cut, first_half - below(cut)};
}

// A warp takes a run of places, and learns what the warps before it hold.
DEVICE void partition(const Node& node, const u8* buckets, const int* from, int* to, int cut, int room) {
  __shared__ int2 held[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int run = (node.stop - node.start + blockDim.x - 1) / blockDim.x * 32;
  const int start = node.start + warp * run, stop = min(start + run, node.stop);
  int less = 0, equal = 0;
  _Pragma("unroll 8") for (int at = start + lane; at < stop; at += 32) less += buckets[at] < cut, equal += buckets[at] == cut;
  held[warp] = {__reduce_add_sync(ALL_LANES, less), __reduce_add_sync(ALL_LANES, equal)};
  __syncthreads();
  less = __reduce_add_sync(ALL_LANES, lane < warp ? held[lane].x : 0);
  equal = __reduce_add_sync(ALL_LANES, lane < warp ? held[lane].y : 0);
  _Pragma("unroll 4") for (int first = start; first < stop; first += 32) {
    const int at = first + lane, bucket = at < stop ? buckets[at] : BUCKETS, token = at < stop ? __ldg(from + at) : 0;
    const u32 are_less = __ballot_sync(ALL_LANES, bucket < cut), are_equal = __ballot_sync(ALL_LANES, bucket == cut);
    const u32 earlier = (1u << lane) - 1;
    const int equal_before = equal + __popc(are_equal & earlier);
    const int first_half_before = less + __popc(are_less & earlier) + min(equal_before, room);
    const bool in_first_half = bucket < cut || (bucket == cut && equal_before < room);
    if (at < stop) to[in_first_half ? node.start + first_half_before : node.middle + at - node.start - first_half_before] = token;
    less += __popc(are_less), equal += __popc(are_equal);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) split(const SplitArgs a) {
  __shared__ int counts[BUCKETS];
  const Node node(a);
  const i64 head = blockIdx.y * a.tokens;
  const int* from = a.from + head;
  if (node.middle == node.start) {
    for (int at = node.start + threadIdx.x; at < node.stop; at += blockDim.x) a.to[head + at] = from[at];
    return;
  }
  for (int at = threadIdx.x; at < BUCKETS; at += blockDim.x) counts[at] = 0;
  const auto fetch = [&](int at) { return load16(a.features + (head + __ldg(from + at)) * FEATURES + threadIdx.x % 4 * 8); };
  float direction[8], centre;
  fit(node, [&](int at, float* x) { unpack8<ELEMENT>(fetch(at), x); }, direction, centre);

  // A median lies within one deviation of the mean, so the buckets span little more.
  for (int first = node.start; first < node.stop; first += 2 * blockDim.x) {
    uint4 rows[8];
    const auto place = [&](int i) { return first + i * int(blockDim.x / 4) + int(threadIdx.x / 4); };
    UNROLL for (int i = 0; i < 8; ++i) rows[i] = fetch(min(place(i), node.stop - 1));
    UNROLL for (int i = 0; i < 8; ++i) {
      float x[8];
      unpack8<ELEMENT>(rows[i], x);
      const int bucket = fminf(fmaxf(fmaf(dot(x, direction) - centre, BUCKETS / 3.f, BUCKETS / 2), 0), BUCKETS - 1);
      if (threadIdx.x % 4 == 0 && place(i) < node.stop) a.buckets[head + place(i)] = bucket, atomicAdd(counts + bucket, 1);
    }
  }
  __syncthreads();
  const int2 cut = find_cut(counts, node.middle - node.start);
  partition(node, a.buckets + head, from, a.to + head, cut.x, cut.y);
}
