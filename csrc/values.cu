// V on its way into attention, in one pass: centred, evened out by channel, quantised with a scale for each block of
// keys, or for each token of an uneven block, and transposed into the tiles of attention_layout.cuh.
// A block takes one tile. A thread takes 16 keys of 8 channels, so it both reads and writes 16 bytes at a time.
#include "attention_layout.cuh"

static_assert(THREADS == HEAD_DIM, "a tile is 8 x HEAD_DIM / 8 threads");

struct ValuesArgs {
  const u16* v;
  i64 batch_stride, token_stride, head_stride, tokens, start;
  const int* order;  // null, or [heads, tokens]: the token to take for each place
  Blocks kv;
};

constexpr int WARPS = THREADS / 32, RESIDENT_THREADS = __CUDA_ARCH__ >= 1000 ? 256 : 384;  // more would spill
constexpr float LARGEST_EXPONENT = 60;

// A token's largest channel, as it came and centred. The usual token's is about 3.
struct Peaks {
  float own, centred;
};

// FP8 needs no scale, but its error follows the centred size, and its precision holds only from 2^-6 to 448.
// INT8's error follows the block's peak: at a sixth of it, a token is as close as in FP8.
DEVICE bool loses_detail(Peaks token, float block_peak) {
  if (FP8) return token.centred > 2 * token.own || token.centred > 448 || token.own < 1.f / 8;
  return block_peak > 6 * token.own;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS) values(const ValuesArgs a) {
  __shared__ float slots[32], inverses[BLOCK];
  __shared__ Peaks peaks[WARPS][BLOCK];
  const Range range = {int(a.start), int(a.start + a.tokens), int(a.kv.length)};
  const int own_block = range.start / BLOCK + blockIdx.x / u32(a.kv.heads), head = blockIdx.x % u32(a.kv.heads);
  const int first_key = own_block * BLOCK + threadIdx.x % 32 / 4 * 16,
            channel = threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
  const i64 stored_head = blockIdx.y * a.kv.heads + head, block = stored_head * a.kv.capacity + own_block;
  const u16* from = a.v + blockIdx.y * a.batch_stride + head * a.head_stride + channel;

  uint4 inputs[16];
  int tokens[16];
  UNROLL for (int i = 0; i < 16; ++i) tokens[i] = max(0, min(first_key + i - range.start, int(a.tokens) - 1));
  if (a.order) UNROLL for (int& token : tokens) token = __ldg(a.order + head * a.tokens + token);
  UNROLL for (int i = 0; i < 16; ++i) inputs[i] = load16(from + tokens[i] * a.token_stride);
  float means[8], gains[8];
  load8_floats(a.kv.statistics + (stored_head * STATISTICS + V_MEAN) * HEAD_DIM + channel, means);
  load8_floats(a.kv.statistics + (stored_head * STATISTICS + V_GAIN) * HEAD_DIM + channel, gains);
  u8* tile = a.kv.values + block * TILE_BYTES;
  const auto place = [&](int e) { return tile + swizzled<BLOCK>(channel + e, first_key % BLOCK); };
  BlockScales& scales = a.kv.notes[block].scales;

  // A key that is kept takes back what its codes stand for. One past the end repeats the last, and is masked later.
  float old_scale = 0;
  if (range.keeps_some(own_block)) {
    old_scale = scales.uneven() ? 0.f : scales.value;
    UNROLL for (int i = 0; i < 16; ++i) {
      if (!range.kept(first_key + i)) continue;
      const float step = scales.value_step((first_key + i) % BLOCK);
      float v[8];
      UNROLL for (int e = 0; e < 8; ++e)
        v[e] = saturated<ELEMENT>(fmaf(decoded(place(e)[i], FP8) * step, fast_reciprocal(gains[e]), means[e] * scales.even));
      inputs[i] = pack8<ELEMENT>(v);
    }
  }
  const auto input = [&](int i, int e) {
    const float2 pair = ELEMENT::unpack(e < 2 ? inputs[i].x : e < 4 ? inputs[i].y : e < 6 ? inputs[i].z : inputs[i].w);
    return e % 2 ? pair.y : pair.x;
  };

  float peak = 0;
  UNROLL for (int i = 0; i < 16; ++i) {
    Peaks token = {};
    UNROLL for (int e = 0; e < 8; ++e)
      token = {fmaxf(token.own, fabsf(input(i, e) * gains[e])),
               max_or_nan(token.centred, fabsf((input(i, e) - means[e]) * gains[e]))};
    peak = max_or_nan(peak, token.centred);
    token = {quad_max(token.own), FP8 ? quad_max(token.centred) : 0.f};
    if (threadIdx.x % 4 == 0) peaks[threadIdx.x / 32][i * 8 + threadIdx.x % 32 / 4] = token;
  }
  peak = block_peak(peak, slots);

  bool lost = false;
  for (int at = threadIdx.x; at < BLOCK; at += THREADS) {
    Peaks token = {};
    for (auto& warp : peaks) token = {fmaxf(token.own, warp[at].own), fmaxf(token.centred, warp[at].centred)};
    lost |= peak > 0 && loses_detail(token, peak);
    // The margin lets a token that is rounded again keep its exponent.
    const float exponent = fminf(fmaxf(ceilf(fast_log2(token.own) - 0.005f), -LARGEST_EXPONENT), LARGEST_EXPONENT);
    inverses[at] = fast_exp2(-exponent), scales.biases[at % 8 * 16 + at / 8] = Half::pack(exponent, 0.f);
  }
  const bool uneven = __syncthreads_or(lost);
  const float fitted = FP8 ? 1.f : uneven ? 1.f / 127 : int8_scale(peak, old_scale), not_a_number = __int_as_float(-1);
  const float scale = peak < fast_exp2(LARGEST_EXPONENT) ? fitted : not_a_number;
  if (threadIdx.x == 0) scales.value = scale, scales.even = !uneven;

  // Unpacking the values again costs less than the registers to hold them.
  float factors[16];
  UNROLL for (int i = 0; i < 16; ++i) {
    asm volatile("" : "+r"(inputs[i].x), "+r"(inputs[i].y), "+r"(inputs[i].z), "+r"(inputs[i].w));
    factors[i] = fast_reciprocal(scale) * (uneven ? inverses[i * 8 + threadIdx.x % 32 / 4] : 1.f);
  }
  UNROLL for (int e = 0; e < 8; ++e) {
    const float mean = uneven ? 0.f : means[e];
    const auto word = [&](int first) {
      const auto x = [&](int i) { return (input(first + i, e) - mean) * gains[e] * factors[first + i]; };
      if constexpr (FP8) return pack_fp8(x(0), x(1), x(2), x(3));
      else return pack_s8(x(0), x(1), x(2), x(3));
    };
    *reinterpret_cast<uint4*>(place(e)) = {word(0), word(4), word(8), word(12)};
  }
}
