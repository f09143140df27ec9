// V on its way into attention, in one pass: centred, evened out by channel, quantised with a scale for each block of
// keys, and transposed into the tiles of attention_layout.cuh.
// A block takes one tile. A thread takes 16 keys of 8 channels, so it both reads and writes 16 bytes at a time.
#include "attention_layout.cuh"

static_assert(THREADS == HEAD_DIM, "a tile is 8 x HEAD_DIM / 8 threads");

struct ValuesArgs {
  const u16* v;
  i64 batch_stride, token_stride, head_stride, tokens, start;
  Blocks kv;
};

// FP8 needs no fitting: unit-sized values at a scale of 1/2 leave ample room both ways. Only what would overflow
// raises the scale, by powers of two, so that older codes in the block stay exact.
DEVICE float fp8_scale(float peak) {
  const float least = max_or_nan(peak * (1.f / 448), 0.5f);
  return least == least ? __uint_as_float((__float_as_uint(least) + 0x7fffff) & 0x7f800000) : least;
}

extern "C" __global__ void __launch_bounds__(THREADS, 384 / THREADS) values(const ValuesArgs a) {
  __shared__ float slots[32];
  const Range range = {int(a.start), int(a.start + a.tokens), int(a.kv.length)};
  const int own_block = range.start / BLOCK + blockIdx.x / u32(a.kv.heads), head = blockIdx.x % u32(a.kv.heads);
  const int first_key = own_block * BLOCK + threadIdx.x % 32 / 4 * 16,
            channel = threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
  const i64 stored_head = blockIdx.y * a.kv.heads + head, block = stored_head * a.kv.capacity + own_block;
  const u16* from = a.v + blockIdx.y * a.batch_stride + head * a.head_stride + channel;

  uint4 inputs[16];
  UNROLL for (int i = 0; i < 16; ++i)
    inputs[i] = load16(from + max(0, min(first_key + i - range.start, int(a.tokens) - 1)) * a.token_stride);
  float means[8], gains[8];
  load8_floats(a.kv.statistics + (stored_head * STATISTICS + V_MEAN) * HEAD_DIM + channel, means);
  load8_floats(a.kv.statistics + (stored_head * STATISTICS + V_GAIN) * HEAD_DIM + channel, gains);
  u8* tile = a.kv.values + block * TILE_BYTES;
  const auto place = [&](int e) { return tile + swizzled<BLOCK>(channel + e, first_key % BLOCK); };

  // Nearly every tile is wholly fresh, and gets code with no conditions in it.
  const auto quantize = [&](bool whole) {
    const float old_scale = !whole && range.keeps_some(own_block) ? a.kv.notes[block].scales.value : 0.f;
    const auto value = [&](int i, int e) {
      if (!whole && !range.fresh(first_key + i))
        return range.kept(first_key + i) ? value_of(place(e)[i], FP8) * old_scale : 0.f;
      const float2 pair =
          ELEMENT::unpack(e < 2 ? inputs[i].x : e < 4 ? inputs[i].y : e < 6 ? inputs[i].z : inputs[i].w);
      return ((e % 2 ? pair.y : pair.x) - means[e]) * gains[e];
    };
    float peak = 0;
    UNROLL for (int e = 0; e < 8; ++e) UNROLL for (int i = 0; i < 16; ++i) peak = max_or_nan(peak, fabsf(value(i, e)));
    peak = block_peak(peak, slots);
    const float scale = FP8 ? fp8_scale(peak) : int8_scale(peak, old_scale), inverse = fast_reciprocal(scale);
    // Working the values out again costs less than the registers to hold them.
    UNROLL for (int i = 0; i < 16; ++i)
      asm volatile("" : "+r"(inputs[i].x), "+r"(inputs[i].y), "+r"(inputs[i].z), "+r"(inputs[i].w));
    UNROLL for (int e = 0; e < 8; ++e) {
      const auto word = [&](int i) {
        const float4 x = {value(i, e) * inverse, value(i + 1, e) * inverse, value(i + 2, e) * inverse,
                          value(i + 3, e) * inverse};
        if constexpr (FP8)
          return pack_fp8(x.x, x.y, x.z, x.w);
        else
          return pack_s8(x.x, x.y, x.z, x.w);
      };
      *reinterpret_cast<uint4*>(place(e)) = {word(0), word(4), word(8), word(12)};
    }
    if (threadIdx.x == 0)
      *reinterpret_cast<float4*>(&a.kv.notes[block].scales.value) = {scale, fast_log2(scale), inverse, 0.f};
  };
  if (range.fresh(own_block * BLOCK) && range.fresh(own_block * BLOCK + BLOCK - 1)) quantize(true);
  else quantize(false);
}
