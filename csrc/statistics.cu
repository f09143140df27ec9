// The shifts and gains of kernels/attention/statistics.py, which has the reasons, in one launch instead of forty.
// A block takes a key head. Each channel has SLICES threads, which take turns at the sampled tokens.
#include "attention_layout.cuh"

constexpr int SLICES = THREADS / HEAD_DIM, TAMING_ROUNDS = 3;
static_assert(MOST_TOKENS <= THREADS, "a thread takes a token's norm");

struct Sampled {
  const u16* x;
  i64 batch_stride, token_stride, head_stride, tokens;

  DEVICE float at(int token, int head, int channel) const {
    const auto* at = x + blockIdx.y * batch_stride + token * token_stride + head * head_stride + channel;
    return ELEMENT::unpack(__ldg(at)).x;
  }
};

struct StatisticsArgs {
  Sampled k, v, q;  // q may have no tokens
  i64 group;        // query heads for each key head
  float* out;
};

struct Moments {
  float mean, variance;
};

DEVICE float sum_over_block(float x) {
  __shared__ float slots[32];
  __syncthreads();
  return block_sum(x, slots);
}

// For a value that a channel's threads agree on.
DEVICE float mean_over_channels(float x) { return sum_over_block(x) / THREADS; }

template <class Term>
DEVICE float mean_over_tokens(int tokens, Term term) {
  __shared__ float partial[SLICES][HEAD_DIM];
  const int slice = threadIdx.x / HEAD_DIM, channel = threadIdx.x % HEAD_DIM;
  float sum = 0;
  _Pragma("unroll 8") for (int token = slice; token < tokens; token += SLICES) sum += term(token, channel);
  __syncthreads();
  partial[slice][channel] = sum;
  __syncthreads();
  sum = 0;
  UNROLL for (int i = 0; i < SLICES; ++i) sum += partial[i][channel];
  return sum / tokens;
}

DEVICE Moments tamed_moments(const Sampled& s) {
  __shared__ float norms[MOST_TOKENS];
  const int tokens = s.tokens, lane = threadIdx.x % 32;
  _Pragma("unroll 4") for (int token = threadIdx.x / 32; token < tokens; token += THREADS / 32) {
    float square = 0;
    UNROLL for (int channel = 0; channel < HEAD_DIM; channel += 32) {
      const float x = s.at(token, blockIdx.x, channel + lane);
      square = fmaf(x, x, square);
    }
    const float norm = sqrtf(warp_sum(square));
    if (lane == 0) norms[token] = norm;
  }
  __syncthreads();
  float limit = __int_as_float(0x7f800000);
  for (int round = 0; round < TAMING_ROUNDS; ++round) {
    __shared__ float slots[32];
    const float norm = int(threadIdx.x) < tokens ? fminf(norms[threadIdx.x], limit) : 0.f;
    const float others = sum_over_block(norm) - block_peak(norm, slots);
    if (others > 0) limit = fminf(limit, 3 * others / (tokens - 1));
  }
  const auto tamed = [&](int token, int channel) {
    return s.at(token, blockIdx.x, channel) * (norms[token] > limit ? limit * fast_reciprocal(norms[token]) : 1.f);
  };
  const float mean = mean_over_tokens(tokens, tamed);
  const auto squared_deviation = [&](int token, int channel) {
    const float deviation = tamed(token, channel) - mean;
    return deviation * deviation;
  };
  return {mean, mean_over_tokens(tokens, squared_deviation)};
}

DEVICE float spread(float variance, int tokens) {
  const float average = mean_over_channels(sqrtf(variance));
  const float drawn_in = sqrtf(variance + average * average * (1.f / 16 + 8.f / tokens));
  return drawn_in > 0 ? drawn_in : 1.f;
}

DEVICE float spread(Moments m, int tokens) { return spread(m.variance + m.mean * m.mean * 0x1p-20f, tokens); }

extern "C" __global__ void __launch_bounds__(THREADS, 1) statistics(const StatisticsArgs a) {
  const int tokens = a.k.tokens, group = a.group, channel = threadIdx.x % HEAD_DIM;
  const Moments k = tamed_moments(a.k), v = tamed_moments(a.v);
  const float k_spread = spread(k, tokens), v_spread = spread(v, tokens);
  const auto q_square = [&](int row, int channel) {
    const float x = a.q.at(row / group, blockIdx.x * group + row % group, channel);
    return x * x;
  };
  const float q_spread = a.q.tokens ? spread(mean_over_tokens(a.q.tokens * group, q_square), a.q.tokens) : 1.f;
  float k_gain = sqrtf(q_spread / k_spread);
  k_gain *= (1 - (channel * channel * channel % 251 & 2)) / mean_over_channels(k_gain * k_spread);

  if (threadIdx.x >= HEAD_DIM) return;
  float* out = a.out + (blockIdx.y * i64(gridDim.x) + blockIdx.x) * STATISTICS * HEAD_DIM + channel;
  out[K_MEAN * HEAD_DIM] = k.mean;
  out[K_GAIN * HEAD_DIM] = k_gain;
  out[Q_GAIN * HEAD_DIM] = 1 / k_gain;
  out[V_MEAN * HEAD_DIM] = v.mean * (v.mean * v.mean * (tokens / 25.f) > v.variance);
  out[V_GAIN * HEAD_DIM] = 1 / v_spread;
  out[HAS_OUTLIER_KEYS * HEAD_DIM] = 0;
}
