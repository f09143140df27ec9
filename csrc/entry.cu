// Q or K on its way into attention, in one pass over the projection's output: RMS norm, RoPE, and then, by TARGET,
//   PLAIN    nothing more: 16-bit [batch, tokens, heads, HEAD_DIM]
//   QUERIES  balanced, rotated, int8 in that layout, with a scale for each token and head
//   KEYS     centred, balanced, rotated, int8 in the blocks of attention_layout.cuh
//   SAGE     centred if a mean is given, int8 in that layout, with a scale for each head of THREADS / 4 tokens
// A quad takes a token, and a block takes the tokens that share a scale, through several heads.
#include "attention_layout.cuh"
#include "norm_rope.cuh"

enum Target { PLAIN, QUERIES, KEYS, SAGE };
constexpr int TOKENS = THREADS / 4;
constexpr bool LOADS_AHEAD = THREADS < 512;  // the largest block has no registers for the next head
static_assert(TARGET != KEYS || TOKENS == BLOCK / 4, "a block of keys has four scales");

struct EntryArgs {
  const u16* x;
  i64 batch_stride, token_stride, head_stride, tokens, heads, heads_a_block;
  const u16* weight;
  const float* mean_square;  // [batch, tokens]
  double eps;
  const u8* rope;
  i64 rope_batch_stride, rope_token_stride;  // in bytes
  void* out;
  float* scales;
  double multiplier;  // for the queries' scales
  const u16* mean;    // for SAGE: [batch, heads, HEAD_DIM]
  i64 start;          // for KEYS: where the first token goes
  Blocks kv;
};

// Sylvester's Hadamard matrix, not normalised.
DEVICE void rotate(Head& v) {
  float* flat = v[0];
  UNROLL for (int bit = 1; bit < 8 * CHUNKS; bit *= 2) {
    UNROLL for (int i = 0; i < 8 * CHUNKS; ++i) {
      if (i & bit) continue;
      const float a = flat[i], b = flat[i | bit];
      flat[i] = a + b, flat[i | bit] = a - b;
    }
  }
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1.f : 1.f;
    UNROLL for (int i = 0; i < 8 * CHUNKS; ++i) flat[i] = fmaf(sign, flat[i], __shfl_xor_sync(ALL_LANES, flat[i], bit));
  }
}

template <class Change>
DEVICE void apply_statistic(Head& v, const float* statistic, Change change) {
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    float terms[8];
    load8_floats(statistic + first_channel(c), terms);
    UNROLL for (int e = 0; e < 8; ++e) v[c][e] = change(v[c][e], terms[e]);
  }
}

DEVICE float peak_of(const Head& v) {
  float peak = 0;
  UNROLL for (int c = 0; c < CHUNKS; ++c) UNROLL for (int e = 0; e < 8; ++e) peak = max_or_nan(peak, fabsf(v[c][e]));
  return peak;
}

DEVICE uint2 codes_of(const float (&v)[8], float inverse) {
  return {pack_s8(v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse),
          pack_s8(v[4] * inverse, v[5] * inverse, v[6] * inverse, v[7] * inverse)};
}

DEVICE void store_codes(const EntryArgs& a, i64 index, const Head& v, float inverse) {
  UNROLL for (int c = 0; c < CHUNKS; ++c)
    *reinterpret_cast<uint2*>(static_cast<i8*>(a.out) + index * HEAD_DIM + first_channel(c)) = codes_of(v[c], inverse);
}

DEVICE void write_query(const EntryArgs& a, Head& v, int key_head, i64 index, bool present) {
  const float* statistics = a.kv.statistics + (blockIdx.z * a.kv.heads + key_head) * STATISTICS * HEAD_DIM;
  apply_statistic(v, statistics + Q_GAIN * HEAD_DIM, [](float x, float gain) { return x * gain; });
  rotate(v);
  const float scale = int8_scale(quad_max(peak_of(v)), 0.f), multiplier = a.multiplier;
  if (!present) return;
  store_codes(a, index, v, copysignf(fast_reciprocal(scale), multiplier));
  // Keys are near unit size, so at this cap logits are in the thousands and softmax has long picked one key. Beyond it,
  // their rounding would grow until it could underflow a whole row.
  if (threadIdx.x % 4 == 0) a.scales[index] = min_or_nan(scale * fabsf(multiplier), 1.f);
}

DEVICE void write_key(const EntryArgs& a, Head& v, int head, int key, float* slots) {
  const Range range = {int(a.start), int(a.start + a.tokens), int(a.kv.length)};
  const i64 stored_head = blockIdx.z * a.kv.heads + head, block = stored_head * a.kv.capacity + key / BLOCK;
  const float* statistics = a.kv.statistics + stored_head * STATISTICS * HEAD_DIM;
  apply_statistic(v, statistics + K_MEAN * HEAD_DIM, [](float x, float mean) { return x - mean; });
  apply_statistic(v, statistics + K_GAIN * HEAD_DIM, [](float x, float gain) { return x * gain; });
  rotate(v);

  u8* tile = a.kv.keys + block * TILE_BYTES;
  const auto place = [&](int c) {
    return reinterpret_cast<uint2*>(tile + swizzled<HEAD_DIM>(key_row(key % BLOCK), first_channel(c)));
  };
  float* stored_scale = a.kv.scales[block].key + blockIdx.x % 4;
  const float old_scale = range.keeps_some(key / BLOCK) ? *stored_scale : 0.f;
  if (!range.fresh(key)) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const uint2 codes = range.kept(key) ? *place(c) : uint2{};
      UNROLL for (int e = 0; e < 8; ++e)
        v[c][e] = range.kept(key) ? i8((e < 4 ? codes.x : codes.y) >> e % 4 * 8) * old_scale : 0.f;
    }
  }
  const float scale = int8_scale(block_peak(peak_of(v), slots), old_scale);
  UNROLL for (int c = 0; c < CHUNKS; ++c) *place(c) = codes_of(v[c], fast_reciprocal(scale));
  if (threadIdx.x == 0) *stored_scale = scale;
}

// The floor, and the order of the arithmetic, are SageAttention's.
DEVICE void write_for_sage(const EntryArgs& a, Head& v, int head, i64 index, bool present, float* slots) {
  const i64 stored_head = blockIdx.z * a.heads + head;
  if (a.mean) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      float means[8];
      unpack8<ELEMENT>(load16(a.mean + stored_head * HEAD_DIM + first_channel(c)), means);
      UNROLL for (int e = 0; e < 8; ++e) v[c][e] -= means[e];
    }
  }
  const float peak = max_or_nan(block_peak(present ? peak_of(v) : 0.f, slots), 1e-7f);
  if (present) store_codes(a, index, v, 127.f * fast_reciprocal(peak));
  if (threadIdx.x == 0) a.scales[stored_head * gridDim.x + blockIdx.x] = peak * (1.f / 127);
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 128 ? 1 : 3) entry(const EntryArgs a) {
  __shared__ float slots[2][32];
  const int quad = threadIdx.x / 4;
  const int key = (int(a.start) / BLOCK + blockIdx.x / 4) * BLOCK + quad / 4 * 16 + blockIdx.x % 4 * 4 + quad % 4;
  const int wanted = TARGET == KEYS ? key - int(a.start) : blockIdx.x * TOKENS + quad;
  // A quad with no token works on the nearest one, so that shuffles and barriers need no exceptions.
  const int token = max(0, min(wanted, int(a.tokens) - 1));
  const i64 row = blockIdx.z * a.tokens + token;
  const u16* x = a.x + blockIdx.z * a.batch_stride + token * a.token_stride;
  const int first_head = blockIdx.y * int(a.heads_a_block),
            stop_head = min(first_head + int(a.heads_a_block), int(a.heads));

  uint4 inputs[CHUNKS];
  const auto load = [&](int head) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) inputs[c] = load16(x + head * a.head_stride + first_channel(c));
  };
  if (LOADS_AHEAD) load(first_head);
  const Rope rope(a.rope + blockIdx.z * a.rope_batch_stride + token * a.rope_token_stride);
  const float mean_square = HEAD_NORM == ALL_HEADS ? __ldg(a.mean_square + row) : 0.f;
  _Pragma("unroll 1") for (int head = first_head; head < stop_head; ++head) {
    if (!LOADS_AHEAD) load(head);
    Head v;
    UNROLL for (int c = 0; c < CHUNKS; ++c) unpack8<ELEMENT>(inputs[c], v[c]);
    if (LOADS_AHEAD && head + 1 < stop_head) load(head + 1);
    if constexpr (HEAD_NORM == EACH_HEAD) normalise(v, head_mean_square(v), a.eps, a.weight);
    if constexpr (HEAD_NORM == ALL_HEADS) normalise(v, mean_square, a.eps, a.weight + head * HEAD_DIM);
    rope.turn(v);

    const i64 index = row * a.heads + head;
    if constexpr (TARGET == QUERIES) write_query(a, v, head / (u32(a.heads) / u32(a.kv.heads)), index, token == wanted);
    if constexpr (TARGET == KEYS) write_key(a, v, head, key, slots[head % 2]);
    if constexpr (TARGET == SAGE) write_for_sage(a, v, head, index, token == wanted, slots[head % 2]);
    if (TARGET == PLAIN && token == wanted) {
      UNROLL for (int c = 0; c < CHUNKS; ++c)
        *reinterpret_cast<uint4*>(static_cast<u16*>(a.out) + index * HEAD_DIM + first_channel(c)) =
            pack8<ELEMENT>(v[c]);
    }
  }
}
