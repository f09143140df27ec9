// What both attention families do with a warp's 16 queries between the matrix products, and after the last one.
// A lane holds two rows, r = 0 and 1; word 4 * tile + 2 * r + e is column 8 * tile + 2 * (lane % 4) + e.
// Logits are in base 2, and Q's scales include the softmax scale.
#pragma once
#include "sparse_layout.cuh"

struct AttentionArgs {
  Blocks kv;
  const i8* q;            // [batch, queries, heads, HEAD_DIM]
  const float* q_scales;  // [batch, queries, heads]
  u16* out;               // like q
  float* log_totals;      // like q_scales: the base-2 logarithm of softmax's denominator
  i64 queries, heads;
  i64 start, block_queries;  // the first block's first query, and how many each takes
  const int *order, *routes;  // these three only if SPARSE, but see add_key_biases
  const u16* biases;
};
static_assert(!(SPARSE && KEY_BIASES), "they share their fields");
static_assert(!(FP8 && KEY_BIASES), "the FP8 loop has no registers for them");

constexpr float NO_REFERENCE = -3e38f;
constexpr int OUT_WORDS = HEAD_DIM / 2;

// An int32 sum that starts at these bits, and stays within 2^22 of them, reads as the float BIAS + sum.
constexpr float BIAS = 12582912.f;
constexpr u32 BIAS_BITS = 0x4b400000;

// The grid is (tiles of queries, heads, batch).
DEVICE int first_query(const AttentionArgs& a) { return int(a.start) + blockIdx.x * int(a.block_queries); }
DEVICE u32 key_head(const AttentionArgs& a) {
  return blockIdx.z * u32(a.kv.heads) + blockIdx.y / (u32(a.heads) / u32(a.kv.heads));
}

// Queries past the end repeat the last one, and are never stored.
DEVICE i64 query_index(const AttentionArgs& a, int query) {
  query = min(query, int(a.queries) - 1);
  if (SPARSE) query = __ldg(a.order + blockIdx.y * a.queries + query);
  return (blockIdx.z * a.queries + query) * a.heads + blockIdx.y;
}

// The blocks that this tile of queries visits: any summaries, and then keys, of which only the last block may be short.
struct Route {
  const AttentionArgs& a;

  DEVICE i64 tile() const { return blockIdx.y * gridDim.x + blockIdx.x; }
  DEVICE const int* entries() const { return a.routes + tile() * route_size(a.kv.length); }
  DEVICE int summary_blocks() const { return SPARSE ? summary_blocks_of(a.kv.length) : 0; }
  DEVICE int keys() const { return SPARSE ? __ldg(entries()) : int(a.kv.length); }
  DEVICE int block(int stop) const { return SPARSE ? __ldg(entries() + 1 + stop) : stop; }
  DEVICE const u16* biases(int stop) const { return a.biases + (tile() * summary_blocks() + stop) * BLOCK; }
};

// For code that runs rarely: what derives from this is not kept in the main loop's registers.
DEVICE u32 thread_afresh() {
  u32 thread;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(thread));
  return thread;
}

// The weight of each query's keys in uneven blocks, as a logarithm. Their P carries V's size, so its sum will not do.
struct UnevenWeights {
  float logs[QUERIES];

  DEVICE float& of_row(int r) { return logs[thread_afresh() / 32 * 16 + thread_afresh() % 32 / 4 + 8 * r]; }
  // Before a barrier.
  DEVICE void clear() {
    if (threadIdx.x < QUERIES) logs[threadIdx.x] = NO_REFERENCE;
  }
  DEVICE void add(int r, float log) {
    if (thread_afresh() % 4) return;
    const float old = of_row(r), top = max_or_nan(old, log);
    of_row(r) = top + fast_log2(fast_exp2(old - top) + fast_exp2(log - top));
  }
};

// A block's scores, whose sums started at BIAS_BITS.
struct Scores {
  u32 (&words)[64];
  float scales[2];

  DEVICE Scores(u32 (&words)[64], const float (&q_scales)[2], float key_scale, int keys_left) : words(words) {
    // The floor changes no logit that matters, and keeps masked ones far below the rest when Q or K is zero.
    UNROLL for (int r = 0; r < 2; ++r) scales[r] = max_or_nan(q_scales[r] * key_scale, 1.f / (1 << 26));
    if (keys_left >= BLOCK) return;
    const int left = keys_left - threadIdx.x % 4 * 4;
    UNROLL for (int i = 0; i < 64; ++i)
      if (i / 8 * 16 + i / 4 % 2 * 2 + i % 2 >= left) words[i] = __float_as_uint(-1e20f);
    if (left <= 0) scales[0] = scales[1] = 1.f;
  }

  // The largest logit among this lane's 32.
  DEVICE float peak(int r) const {
    int even = words[2 * r], odd = words[2 * r + 1];
    UNROLL for (int i = 4 + 2 * r; i < 64; i += 4) even = max(even, int(words[i])), odd = max(odd, int(words[i + 1]));
    return (__int_as_float(max(even, odd)) - BIAS) * scales[r];
  }

  DEVICE float logit(int i) const { return (__uint_as_float(words[i]) - BIAS) * scales[i / 2 % 2]; }

  DEVICE void add_weights_to(UnevenWeights& weights) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float top = quad_max(peak(r));
      float sum = 0;
      UNROLL for (int i = 2 * r; i < 64; i += 4) sum += fast_exp2(logit(i) - top) + fast_exp2(logit(i + 1) - top);
      weights.add(r, top + fast_log2(quad_sum(sum)));
    }
  }

  // Adds each key's float16 bias, of at most 1024 in size, to its logit. The words get a scale that leaves room for it.
  DEVICE void add_biases(const u16* biases) {
    float new_scales[2], inverses[2];
    UNROLL for (int r = 0; r < 2; ++r)
      new_scales[r] = max_or_nan(fabsf(quad_max(peak(r))) * 0x1p-21f, 0x1p-12f),
      inverses[r] = fast_reciprocal(new_scales[r]);
    const u32* pairs = reinterpret_cast<const u32*>(biases) + thread_afresh() % 4 * 2;
    UNROLL for (int tile = 0; tile < 16; ++tile) {
      const float2 pair = Half::unpack(pairs[tile / 2 * 8 + tile % 2]);
      UNROLL for (int i = 4 * tile; i < 4 * tile + 4; ++i)
        words[i] = __float_as_uint(fmaf(logit(i) + (i % 2 ? pair.y : pair.x), inverses[i / 2 % 2], BIAS));
    }
    scales[0] = new_scales[0], scales[1] = new_scales[1];
  }

  // 2 ^ (logit + offset) as the A fragments for V: four words for each 32 keys, of which word i belongs to row i % 2.
  // `ready` gets each four, and their number, as soon as they exist.
  template <class Pack, class Ready>
  DEVICE void exponentiate(const float (&offsets)[2], u32 (&p)[16], Pack four, Ready ready) const {
    UNROLL for (int i = 0; i < 16; ++i) {
      const float scale = scales[i % 2], offset = fmaf(-BIAS, scale, offsets[i % 2]);
      const auto power = [&](u32 word) { return fast_exp2(fmaf(__uint_as_float(word), scale, offset)); };
      const u32* s = words + i / 2 * 8 + i % 2 * 2;
      p[i] = four(power(s[0]), power(s[1]), power(s[4]), power(s[5]));
      if (i % 4 == 3) ready(i / 4, reinterpret_cast<u32(&)[4]>(p[i - 3]));
    }
  }
};

// A mask's. `biases` is float16 [batch, blocks, BLOCK], and `routes` [batch, blocks] says which blocks have any.
DEVICE void add_key_biases(Scores& scores, const AttentionArgs& a, int block) {
  if constexpr (KEY_BIASES) {
    u32 item;  // read afresh, as the main loop has no register for it
    asm volatile("mov.u32 %0, %ctaid.z;" : "=r"(item));
    const u32 index = item * blocks_of(a.kv.length) + block;
    if (__any_sync(ALL_LANES, __ldg(a.routes + index))) scores.add_biases(a.biases + index * BLOCK);
  }
}

DEVICE u32 pack_probabilities(float a, float b, float c, float d) {
#if __CUDA_ARCH__ == 800
  // Here a conversion would queue behind the exponentials, so round by adding, and gather the low bytes.
  const auto byte = [](float x) { return __float_as_uint(fminf(x, 255.f) + BIAS); };
  return __byte_perm(__byte_perm(byte(a), byte(b), 0x40), __byte_perm(byte(c), byte(d), 0x40), 0x5410);
#else
  return pack_u8(a, b, c, d);
#endif
}

// out = sums / all the weight, with V's centring and gain undone. Each lane of a quad has the whole denominator of the
// even blocks, which counts in units of 2 ^ reference.
DEVICE void store_output(const AttentionArgs& a, int warp_row, const float* sums, const float (&denominators)[2],
                         const float (&references)[2], UnevenWeights& uneven) {
  const float* statistics = a.kv.statistics + key_head(a) * i64(STATISTICS * HEAD_DIM) + threadIdx.x % 4 * 2;
  const int row = warp_row + threadIdx.x % 32 / 4;
  const i64 indices[2] = {query_index(a, row), query_index(a, row + 8)};
  float shares[2];
  __syncwarp();
  UNROLL for (int r = 0; r < 2; ++r) {
    const float total = max_or_nan(denominators[r] + fast_exp2(uneven.of_row(r) - references[r]), SMALLEST_SCALE);
    shares[r] = fast_reciprocal(total);
    if (threadIdx.x % 4 == r && row + 8 * r < int(a.queries))
      a.log_totals[indices[r]] = references[r] + fast_log2(total);
  }
  UNROLL for (int vector = 0; vector < HEAD_DIM / 32; ++vector) {
    u32 words[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const int tile = 4 * vector + i;
      const float2 mean = __ldg(reinterpret_cast<const float2*>(statistics + V_MEAN * HEAD_DIM + 8 * tile));
      const float2 gain = __ldg(reinterpret_cast<const float2*>(statistics + V_GAIN * HEAD_DIM + 8 * tile));
      UNROLL for (int r = 0; r < 2; ++r) {
        const auto restored = [&](float sum, float mean, float gain) {
          return saturated<ELEMENT>(fmaf(sum * shares[r], fast_reciprocal(gain), denominators[r] * shares[r] * mean));
        };
        const float* pair = sums + 4 * tile + 2 * r;
        words[r][i] = ELEMENT::pack(restored(pair[0], mean.x, gain.x), restored(pair[1], mean.y, gain.y));
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const uint4 eight = quad_transpose(words[r]);
      u16* out = a.out + indices[r] * HEAD_DIM + 32 * vector + threadIdx.x % 4 * 8;
      if (row + 8 * r < int(a.queries)) *reinterpret_cast<uint4*>(out) = eight;
    }
  }
}

// Softmax for unsigned 8-bit P times INT8 V. Every block's own largest logit becomes 255, so a quiet block keeps its
// detail; its int32 product then joins float32 sums with a weight. Either way that costs two instructions a word.
// With BIASED products, one removes the bias as it weighs, and the other rescales the sums as it adds. Without, one
// converts and the other adds, and the sums are rescaled only in the rare case that a logit far passes their reference.
template <bool BIASED>
struct IntegerSoftmax {
  static constexpr float LOG2_255 = 7.994353f, FAR = BIASED ? 0.f : 24.f;
  float sums[OUT_WORDS] = {}, denominators[2] = {}, references[2] = {NO_REFERENCE, NO_REFERENCE};
  float peaks[2], weights[2], factors[2];

  template <class Ready>
  DEVICE void probabilities(Scores scores, u32 (&p)[16], Ready ready) {
    UNROLL for (int r = 0; r < 2; ++r) peaks[r] = quad_max(scores.peak(r));
    const float offsets[2] = {LOG2_255 - peaks[0], LOG2_255 - peaks[1]};
    scores.exponentiate(offsets, p, [](auto... x) { return pack_probabilities(x...); }, ready);
  }

  // Comes between a block's `probabilities` and its `accumulate`.
  DEVICE void weigh(const u32 (&p)[16], float value_scale, bool even) {
    if (BIASED || __any_sync(ALL_LANES, too_high(0) || too_high(1))) move_references();
    UNROLL for (int r = 0; r < 2; ++r) {
      // Dividing by the sum of the rounded P cancels much of the rounding.
      u32 total = BIAS_BITS;
      UNROLL for (int i = r; i < 16; i += 2) asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(total) : "r"(p[i]));
      const float weight = fast_exp2(peaks[r] - references[r]);
      if (even) denominators[r] = fmaf(__uint_as_float(total) - BIAS, weight, denominators[r]);
      // Two bits short, the weight's product with BIAS is exact.
      weights[r] = __uint_as_float(__float_as_uint(weight * value_scale) & (BIASED ? ~3u : ~0u));
    }
  }

  DEVICE void accumulate(const u32 (&product)[OUT_WORDS]) {
    UNROLL for (int i = 0; i < OUT_WORDS; ++i) {
      const int r = i / 2 % 2;
      float& sum = sums[i];
      if constexpr (BIASED)
        sum = fmaf(sum, factors[r], fmaf(__uint_as_float(product[i]), weights[r], -BIAS * weights[r]));
      else sum = fmaf(float(int(product[i])), weights[r], sum);
    }
  }

  DEVICE void store(const AttentionArgs& a, int warp_row, UnevenWeights& uneven) const {
    store_output(a, warp_row, sums, {quad_sum(denominators[0]), quad_sum(denominators[1])},
                 {references[0] - LOG2_255, references[1] - LOG2_255}, uneven);
  }

  DEVICE bool too_high(int r) const { return peaks[r] > references[r] + FAR; }

  // A row moves only for its own sake, so its result does not depend on which rows share its warp.
  DEVICE void move_references() {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float reference = too_high(r) ? peaks[r] : references[r];
      factors[r] = fast_exp2(references[r] - reference);
      references[r] = reference, denominators[r] *= factors[r];
      if constexpr (!BIASED)
        UNROLL for (int i = 2 * r; i < OUT_WORDS; i += 4) sums[i] *= factors[r], sums[i + 1] *= factors[r];
    }
  }
};
