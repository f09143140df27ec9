// What both attention families do with a warp's 16 queries between the matrix products, and after the last one.
// A lane holds two rows, r = 0 and 1; word 4 * tile + 2 * r + e is column 8 * tile + 2 * (lane % 4) + e.
// Logits are in base 2, and Q's scales include the softmax scale.
#pragma once
#include "attention_layout.cuh"

struct AttentionArgs {
  Blocks kv;
  const i8* q;            // [batch, queries, heads, HEAD_DIM]
  const float* q_scales;  // [batch, queries, heads]
  u16* out;               // like q
  i64 queries, heads;
};

constexpr float NO_REFERENCE = -3e38f;
constexpr int OUT_WORDS = HEAD_DIM / 2;

// An int32 sum that starts at these bits, and stays within 2^22 of them, reads as the float BIAS + sum.
constexpr float BIAS = 12582912.f;
constexpr u32 BIAS_BITS = 0x4b400000;

// The grid is (tiles of queries, heads, batch).
DEVICE u32 key_head(const AttentionArgs& a) { return blockIdx.z * u32(a.kv.heads) + blockIdx.y / (u32(a.heads) / u32(a.kv.heads)); }

// Queries past the end repeat the last one, and are never stored.
DEVICE i64 query_index(const AttentionArgs& a, int query) {
  return (blockIdx.z * a.queries + min(query, int(a.queries) - 1)) * a.heads + blockIdx.y;
}

// A block's scores. With BIASED, their sums started at BIAS_BITS.
template <bool BIASED>
struct Scores {
  u32 (&words)[64];
  float scales[2];

  DEVICE Scores(u32 (&words)[64], const float (&q_scales)[2], float key_scale, int keys_left) : words(words) {
    // The floor changes no logit that matters, and keeps masked ones far below the rest when Q or K is zero.
    UNROLL for (int r = 0; r < 2; ++r) scales[r] = max_or_nan(q_scales[r] * key_scale, 1.f / (1 << 26));
    if (keys_left >= BLOCK) return;
    const int left = keys_left - threadIdx.x % 4 * 4;
    UNROLL for (int i = 0; i < 64; ++i)
      if (i / 8 * 16 + i / 4 % 2 * 2 + i % 2 >= left) words[i] = BIASED ? __float_as_uint(-1e20f) : 0x80000000u;
    if (left <= 0) scales[0] = scales[1] = 1.f;
  }

  // The largest logit among this lane's 32.
  DEVICE float peak(int r) const {
    int even = words[2 * r], odd = words[2 * r + 1];
    UNROLL for (int i = 4 + 2 * r; i < 64; i += 4) even = max(even, int(words[i])), odd = max(odd, int(words[i + 1]));
    return (BIASED ? __int_as_float(max(even, odd)) - BIAS : float(max(even, odd))) * scales[r];
  }

  // Each word becomes the float 2 ^ (logit + offset).
  DEVICE void exponentiate(const float (&offsets)[2]) {
    UNROLL for (int i = 0; i < 64; ++i) {
      const int r = i / 2 % 2;
      const float exponent = BIASED ? fmaf(__uint_as_float(words[i]), scales[r], fmaf(-BIAS, scales[r], offsets[r]))
                                    : fmaf(float(int(words[i])), scales[r], offsets[r]);
      words[i] = __float_as_uint(fast_exp2(exponent));
    }
  }

  // The A fragments for V, four words for each 32 keys; word i belongs to row i % 2.
  template <class Pack>
  DEVICE void pack(u32 (&p)[16], Pack four) const {
    UNROLL for (int i = 0; i < 16; ++i) {
      const u32* s = words + i / 2 * 8 + i % 2 * 2;
      p[i] = four(__uint_as_float(s[0]), __uint_as_float(s[1]), __uint_as_float(s[4]), __uint_as_float(s[5]));
    }
  }
};

DEVICE u32 pack_probabilities(float a, float b, float c, float d) {
#if __CUDA_ARCH__ == 800
  // Here a conversion would queue behind the exponentials, so round by adding, and gather the low bytes.
  const auto byte = [](float x) { return __float_as_uint(fminf(x, 255.f) + BIAS); };
  return __byte_perm(__byte_perm(byte(a), byte(b), 0x40), __byte_perm(byte(c), byte(d), 0x40), 0x5410);
#else
  return pack_u8(a, b, c, d);
#endif
}

// out = sums / denominator, with V's centring and gain undone. Each lane of a quad has the whole denominator.
DEVICE void store_output(const AttentionArgs& a, int warp_row, const float* sums, const float (&denominators)[2]) {
  const float* statistics = a.kv.statistics + key_head(a) * i64(STATISTICS * HEAD_DIM) + threadIdx.x % 4 * 2;
  const int row = warp_row + threadIdx.x % 32 / 4;
  const auto finite = [](float x) { return max_or_nan(min_or_nan(x, ELEMENT::LARGEST), -ELEMENT::LARGEST); };
  UNROLL for (int vector = 0; vector < HEAD_DIM / 32; ++vector) {
    u32 words[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int tile = 4 * vector + i;
      const float2 mean = __ldg(reinterpret_cast<const float2*>(statistics + V_MEAN * HEAD_DIM + 8 * tile));
      const float2 gain = __ldg(reinterpret_cast<const float2*>(statistics + V_GAIN * HEAD_DIM + 8 * tile));
      UNROLL for (int r = 0; r < 2; ++r) {
        const float share = fast_reciprocal(max_or_nan(denominators[r], SMALLEST_SCALE));
        words[r][i] = ELEMENT::pack(finite(fmaf(sums[4 * tile + 2 * r] * share, fast_reciprocal(gain.x), mean.x)),
                                    finite(fmaf(sums[4 * tile + 2 * r + 1] * share, fast_reciprocal(gain.y), mean.y)));
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const uint4 eight = quad_transpose(words[r]);
      u16* out = a.out + query_index(a, row + 8 * r) * HEAD_DIM + 32 * vector + threadIdx.x % 4 * 8;
      if (row + 8 * r < int(a.queries)) *reinterpret_cast<uint4*>(out) = eight;
    }
  }
}

// Softmax for unsigned 8-bit P times INT8 V. Every block's own largest logit becomes 255, so a quiet block keeps its
// detail; its int32 product then joins float32 sums with a weight. Those have range to spare, so they are rescaled only
// when a logit passes their reference by far, which after the first block is rare.
struct IntegerSoftmax {
  static constexpr float LOG2_255 = 7.994353f, FAR = 24.f;
  float sums[OUT_WORDS] = {}, denominators[2] = {}, references[2] = {NO_REFERENCE, NO_REFERENCE}, weights[2];

  template <bool BIASED>
  DEVICE void probabilities(Scores<BIASED> scores, float value_scale, u32 (&p)[16]) {
    const float peaks[2] = {quad_max(scores.peak(0)), quad_max(scores.peak(1))};
    if (__any_sync(ALL_LANES, peaks[0] > references[0] + FAR || peaks[1] > references[1] + FAR)) rescale(peaks);
    scores.exponentiate({LOG2_255 - peaks[0], LOG2_255 - peaks[1]});
    scores.pack(p, [](float a, float b, float c, float d) { return pack_probabilities(a, b, c, d); });
    UNROLL for (int r = 0; r < 2; ++r) {
      // Dividing by the sum of the rounded P cancels much of the rounding.
      u32 total = BIAS_BITS;
      UNROLL for (int i = r; i < 16; i += 2) asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(total) : "r"(p[i]));
      const float weight = fast_exp2(peaks[r] - references[r]);
      denominators[r] = fmaf(__uint_as_float(total) - BIAS, weight, denominators[r]);
      weights[r] = weight * value_scale;
    }
  }

  // Adds words `first` to `first + COUNT` of the last block's product.
  template <bool BIASED, int COUNT>
  DEVICE void accumulate(const u32* product, int first) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const float term = BIASED ? __uint_as_float(product[i]) - BIAS : float(int(product[i]));
      sums[first + i] = fmaf(term, weights[i / 2 % 2], sums[first + i]);
    }
  }

  DEVICE void store(const AttentionArgs& a, int warp_row) const {
    store_output(a, warp_row, sums, {quad_sum(denominators[0]), quad_sum(denominators[1])});
  }

  // A row moves only for its own sake, so its result does not depend on which rows share its warp.
  DEVICE void rescale(const float (&peaks)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float reference = peaks[r] > references[r] + FAR ? peaks[r] : references[r];
      const float factor = fast_exp2(references[r] - reference);
      references[r] = reference, denominators[r] *= factor;
      UNROLL for (int i = 2 * r; i < OUT_WORDS; i += 4) sums[i] *= factor, sums[i + 1] *= factor;
    }
  }
};
