// How prepared K and V lie in memory. The entry kernels write it, and both attention families read it.
//
// Each key head is a run of blocks of 128 keys. A block is two tiles, already swizzled as the tensor cores want them in
// shared memory, so loading one is a plain copy:
//   keys    [128 keys, HEAD_DIM] int8, with its rows in the order of key_row()
//   values  [HEAD_DIM, 128 keys] int8 or FP8
#pragma once
#include "common.cuh"

constexpr int BLOCK = 128, TILE_BYTES = BLOCK * HEAD_DIM;
static_assert(HEAD_DIM == 64 || HEAD_DIM == 128, "a row of keys is one swizzle wide");

// Rows of the statistics, float32 [batch, key heads, STATISTICS, HEAD_DIM]. The last starts as zeros, and its
// first entry is set once the head has had an outlier key.
enum Statistic { K_MEAN, K_GAIN, Q_GAIN, V_MEAN, V_GAIN, HAS_OUTLIER_KEYS, STATISTICS };

// A number is its code times its scale. Lane t of a quad sees only the keys with key / 4 % 4 == t, so those can have a
// scale of their own at no cost.
//
// A block is uneven when one mean and one scale would lose some token's V, as with an attention sink. Its V is then not
// centred, and each token has a power of two of its own, which P carries as a bias on that key's logit.
struct alignas(16) BlockScales {
  float key[4];
  float value;
  float even;  // 1 or 0
  float unused[2];
  u16 biases[BLOCK];  // float16, and only if uneven

  DEVICE bool uneven() const { return even == 0; }
  DEVICE float value_step(int key) const { return uneven() ? value * fast_exp2(Half::unpack(biases[key]).x) : value; }
};

// Each group of keys that share a scale may have one that is an outlier; see outlier_keys.cuh.
constexpr int NO_KEY = -1;
struct alignas(16) OutlierKey {
  int key;
  float scale, unused[2];
  i8 fine[HEAD_DIM];
};

struct BlockNotes {
  BlockScales scales;
  OutlierKey outlier[4];
};
static_assert(sizeof(BlockNotes) == 4 * (88 + HEAD_DIM), "the launcher's figure");

DEVICE float decoded(u8 code, bool fp8) {
  return fp8 ? __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f : i8(code);
}

// In a product's fragments a lane holds columns 2t and 2t + 1 of every 8, and as an 8-bit operand it must hold 4t to
// 4t + 3 of every 16. With K's rows in this order, the scores come out as the operand for V in its natural order.
DEVICE u32 key_row(u32 key) { return (key & ~15u) | (key & 2) << 2 | (key & 12) >> 1 | (key & 1); }

struct Blocks {
  u8* keys;
  u8* values;
  BlockNotes* notes;
  float* statistics;
  i64 heads, capacity, length;  // capacity in blocks a head; length in keys
};

// Writing a range may touch part of a block. Its other keys stay, and are rounded again only if the scale must move.
struct Range {
  int start, stop, length;
  DEVICE bool fresh(int key) const { return key >= start && key < stop; }
  DEVICE bool kept(int key) const { return !fresh(key) && key < length; }
  DEVICE bool keeps_some(int block) const {
    return block * BLOCK < start || (stop < length && stop < (block + 1) * BLOCK);
  }
};

DEVICE float int8_scale(float peak, float old_scale) {
  const float scale = max_or_nan(peak * (1.f / 127), SMALLEST_SCALE);
  return scale <= old_scale * 1.004f && scale > old_scale * 0.5f ? old_scale : scale;
}
