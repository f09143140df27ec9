// Q or K on its way into attention, in one pass over the projection's output: RMS norm, RoPE, and then, by TARGET,
//   PLAIN    nothing more: 16-bit [batch, tokens, heads, HEAD_DIM]
//   QUERIES  balanced, rotated, int8 in that layout, with a scale for each token and head
//   KEYS     centred, balanced, rotated, int8 in the blocks of attention_layout.cuh
//   SAGE     centred if a mean is given, int8 in that layout, with a scale for each head of THREADS / 4 tokens
//   CORRECT     as for QUERIES but unquantised, to correct attention's output for outlier keys; most heads have none
// A quad takes a token, and a block takes the tokens that share a scale, through several heads.
#include "outlier_keys.cuh"

enum Target { PLAIN, QUERIES, KEYS, SAGE, CORRECT };
constexpr int TOKENS = THREADS / 4;
constexpr bool SWAPS_HALVES = SPLIT_HALF && 2 * PAIRS == HEAD_DIM;
// The others have no registers for the next head, or for the norm's weight beside a whole head's table.
constexpr bool LOADS_AHEAD = THREADS < 512 && TARGET != CORRECT && !SWAPS_HALVES;
constexpr bool KEEPS_WEIGHT = THREADS < 512 || PAIRS < 64;
static_assert(TARGET != KEYS || TOKENS == BLOCK / 4, "a block of keys has four scales");

struct NormRopeArgs {
  const u16* x;
  i64 batch_stride, token_stride, head_stride, tokens, heads, heads_a_block;
  const u16* weight;
  const float* mean_square;  // [batch, tokens]
  double eps;
  const u8* rope;
  i64 rope_batch_stride, rope_token_stride, rope_head_stride;  // in bytes; with the last, a block takes one head
  void* out;
  float* scales;      // for CORRECT: attention's log_totals
  i64 fp8_values;     // for CORRECT
  double multiplier;  // from a product of rotated Q and K to a logit
  const u16* mean;    // for SAGE: [batch, heads, HEAD_DIM]; for CORRECT with KEY_BIASES: attention's biases
  i64 start;          // for KEYS: where the first token goes
  Blocks kv;
  const int* order;  // for KEYS with no norm or RoPE: null, or [heads, tokens], the token to take for each place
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

DEVICE void store_codes(const NormRopeArgs& a, i64 index, const Head& v, float inverse) {
  UNROLL for (int c = 0; c < CHUNKS; ++c)
    *reinterpret_cast<uint2*>(static_cast<i8*>(a.out) + index * HEAD_DIM + first_channel(c)) = codes_of(v[c], inverse);
}

DEVICE i64 stored_head_of(const NormRopeArgs& a, int head) {
  return blockIdx.z * a.kv.heads + head / (TARGET == KEYS ? 1 : u32(a.heads) / u32(a.kv.heads));
}

DEVICE float* statistic_of(const NormRopeArgs& a, int head, Statistic row) {
  return a.kv.statistics + (stored_head_of(a, head) * STATISTICS + row) * HEAD_DIM;
}

DEVICE void correct_query(const NormRopeArgs& a, Head& v, int head, i64 index, bool present) {
  const float multiplier = a.multiplier;
  apply_statistic(v, statistic_of(a, head, Q_GAIN), [&](float x, float gain) { return x * gain * multiplier; });
  rotate(v);
  u16* out = static_cast<u16*>(a.out) + index * HEAD_DIM;
  const u16* biases = KEY_BIASES ? a.mean + blockIdx.z * ((a.kv.length + BLOCK - 1) / BLOCK * BLOCK) : nullptr;
  correct(a.kv, stored_head_of(a, head), v, a.scales[index], biases, a.fp8_values, out, present);
}

DEVICE void write_query(const NormRopeArgs& a, Head& v, int head, i64 index, bool present) {
  apply_statistic(v, statistic_of(a, head, Q_GAIN), [](float x, float gain) { return x * gain; });
  rotate(v);
  const float scale = int8_scale(quad_max(peak_of(v)), 0.f), multiplier = a.multiplier;
  if (!present) return;
  store_codes(a, index, v, copysignf(fast_reciprocal(scale), multiplier));
  // Keys are near unit size, so at this cap logits are in the thousands and softmax has long picked one key. Beyond it,
  // their rounding would grow until it could underflow a whole row.
  if (threadIdx.x % 4 == 0) a.scales[index] = min_or_nan(scale * fabsf(multiplier), 1.f);
}

// A key that is not fresh takes back what its codes stand for.
DEVICE void restore_key(Head& v, u8* tile, int key, bool kept, float scale, OutlierKey& outlier) {
  const bool was_outlier = kept && outlier.key == key;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const uint2 codes = kept ? *key_codes(tile, key, c) : uint2{}, fine = was_outlier ? *fine_codes(outlier, c) : uint2{};
    const float step = was_outlier ? outlier.scale : kept ? scale : 0.f;
    UNROLL for (int e = 0; e < 8; ++e) v[c][e] = fmaf(code_at(fine, e), 1 / FINE_STEPS, code_at(codes, e)) * step;
  }
}

DEVICE void write_key(const NormRopeArgs& a, Head& v, int head, int key, float* slots) {
  const Range range = {int(a.start), int(a.start + a.tokens), int(a.kv.length)};
  const int own_block = range.start / BLOCK + blockIdx.x / 4;
  const i64 block = stored_head_of(a, head) * a.kv.capacity + own_block;
  apply_statistic(v, statistic_of(a, head, K_MEAN), [](float x, float mean) { return x - mean; });
  apply_statistic(v, statistic_of(a, head, K_GAIN), [](float x, float gain) { return x * gain; });
  rotate(v);

  u8* tile = a.kv.keys + block * TILE_BYTES;
  BlockNotes& notes = a.kv.notes[block];
  OutlierKey& outlier = notes.outlier[blockIdx.x % 4];
  const float old_scale = range.keeps_some(own_block) ? notes.scales.key[blockIdx.x % 4] : 0.f;
  if (!range.fresh(key)) restore_key(v, tile, key, range.kept(key), old_scale, outlier);

  const float lane_peak = peak_of(v), peak = block_peak(lane_peak, slots);
  float shared_peak = peak;
  bool is_outlier = false;
  if (threadIdx.x == 0) outlier.key = NO_KEY;
  if (peak > OUTLIER_PEAK) {
    const bool stands_out = quad_max(lane_peak) * OUTLIER_RATIO > peak;
    if (__syncthreads_count(stands_out) == 4)
      is_outlier = stands_out, shared_peak = block_peak(stands_out ? 0.f : lane_peak, slots);
  }
  const float shared_scale = int8_scale(shared_peak, old_scale), scale = is_outlier ? peak * (1.f / 127) : shared_scale;
  if (threadIdx.x == 0) notes.scales.key[blockIdx.x % 4] = shared_scale;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    *key_codes(tile, key, c) = codes_of(v[c], fast_reciprocal(scale));
    if (is_outlier) *fine_codes(outlier, c) = fine_codes_of(v[c], fast_reciprocal(scale));
  }
  if (is_outlier) outlier.key = key, outlier.scale = scale, *statistic_of(a, head, HAS_OUTLIER_KEYS) = 1.f;
}

// The floor, and the order of the arithmetic, are SageAttention's.
DEVICE void write_for_sage(const NormRopeArgs& a, Head& v, int head, i64 index, bool present, float* slots) {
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

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 128 || TARGET == CORRECT ? 1 : 3) norm_rope(const NormRopeArgs a) {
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

  if constexpr (TARGET == CORRECT) {
    const int head = min(first_head + int(threadIdx.x % 32), stop_head - 1);
    if (!__any_sync(ALL_LANES, *statistic_of(a, head, HAS_OUTLIER_KEYS))) return;
  }

  uint4 inputs[CHUNKS];
  const auto load = [&](int head) {
    const u16* from = x + head * a.head_stride;
    if (TARGET == KEYS && HEAD_NORM == NO_HEAD_NORM && PAIRS == 0 && a.order)
      from += (__ldg(a.order + head * a.tokens + token) - token) * a.token_stride;
    UNROLL for (int c = 0; c < CHUNKS; ++c) inputs[c] = load16(from + first_channel(c));
  };
  if (LOADS_AHEAD) load(first_head);
  const u8* table = a.rope + blockIdx.z * a.rope_batch_stride + token * a.rope_token_stride + first_head * a.rope_head_stride;
  const Rope rope(table);
  const float mean_square = HEAD_NORM == ALL_HEADS ? __ldg(a.mean_square + row) : 0.f;
  _Pragma("unroll 1") for (int head = first_head; head < stop_head; ++head) {
    if (TARGET == CORRECT && !*statistic_of(a, head, HAS_OUTLIER_KEYS)) continue;
    if (!LOADS_AHEAD) load(head);
    Head v;
    UNROLL for (int c = 0; c < CHUNKS; ++c) unpack8<ELEMENT>(inputs[c], v[c]);
    if (LOADS_AHEAD && head + 1 < stop_head) load(head + 1);
    // The offset is zero, but the compiler cannot tell, and so loads the weight afresh.
    if constexpr (HEAD_NORM == EACH_HEAD)
      normalise(v, head_mean_square(v), a.eps, KEEPS_WEIGHT ? a.weight : a.weight + (head >> 24) * HEAD_DIM);
    if constexpr (HEAD_NORM == ALL_HEADS) normalise(v, mean_square, a.eps, a.weight + head * HEAD_DIM);
    (TARGET == CORRECT || SWAPS_HALVES ? Rope(table) : rope).turn(v);  // those have no registers to keep it in

    const i64 index = row * a.heads + head;
    if constexpr (TARGET == QUERIES) write_query(a, v, head, index, token == wanted);
    if constexpr (TARGET == CORRECT) correct_query(a, v, head, index, token == wanted);
    if constexpr (TARGET == KEYS) write_key(a, v, head, key, slots[head % 2]);
    if constexpr (TARGET == SAGE) write_for_sage(a, v, head, index, token == wanted, slots[head % 2]);
    if (TARGET == PLAIN && token == wanted) {
      UNROLL for (int c = 0; c < CHUNKS; ++c)
        *reinterpret_cast<uint4*>(static_cast<u16*>(a.out) + index * HEAD_DIM + first_channel(c)) =
            pack8<ELEMENT>(v[c]);
    }
  }
}
