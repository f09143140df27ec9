// What both kernels for a causal 3 x 3 x 3 convolution share: their arguments, their products and their epilogue.
//
// A block takes a tile of TILE_ROWS x 16 pixels and TILE_OUTPUTS channels. A step is 32 bytes of input channels. It
// loads the tile with its halo once for all nine taps, which a GEMM would load nine times. Around a frame are zeros,
// unless it comes with a border of one pixel.
//
// In INT8 a tile is of one frame, and the sum of three 3 x 3 products. In 16 bits it is of two frames, which Winograd's
// F(2, 3) gets from four products in place of six. For the frames d0 to d3 and the taps g0 to g2, these are
//   p0 = (d2 - d1) (g0 - g1 + g2) / 2    p1 = (d2 + d1) (g0 + g1 + g2) / 2    p2 = (d0 - d2) g0    p3 = (d3 - d1) g2
// and the results are p0 + p1 + p2 and p1 - p0 + p3. Their operands are always FP16, as these sums need its precision.
#pragma once
#include "common.cuh"

constexpr int FRAMES = INT8 ? 1 : 2, PRODUCTS = FRAMES + 2;
constexpr int HALO_WIDTH = 18, PIXELS = (TILE_ROWS + 2) * HALO_WIDTH, WEIGHT_BYTES = 9 * TILE_OUTPUTS * 32;
// In shared memory each 16 bytes of depth have a plane, so any eight neighbouring pixels cover all banks.
constexpr int PLANE_BYTES = (PIXELS * 16 + 63) / 128 * 128 + 64;

struct ConvolutionArgs {
  const u8 *x, *history;  // [frames, steps, height, width, 32]. The frames before the history's are zeros
  i64 frames, history_frames, height, width, border, steps;  // the size is the output's
  const u8* weights;  // [tiles, products, steps, WEIGHT_BYTES], with each lane's outputs as neighbours
  const float* scales;  // for INT8
  const u16 *bias, *residual;
  i64 residual_frame_stride;
  u16* out;  // channels-last
  i64 outputs;  // a multiple of 8
};

template <int COUNT>
struct alignas(2 * COUNT) Elements {
  u32 pairs[COUNT / 2];
};

struct Tile {
  const ConvolutionArgs& a;
  int first_output, left, top, last_frame, first_product;

  static DEVICE u32 parts(i64 size, u32 each) { return (u32(size) - 1) / each + 1; }

  static DEVICE u32 count(const ConvolutionArgs& a) {
    return parts(a.outputs, TILE_OUTPUTS) * parts(a.width, 16) * parts(a.height, TILE_ROWS) * parts(a.frames, FRAMES);
  }

  DEVICE Tile(const ConvolutionArgs& a, u32 index) : a(a) {
    const auto next = [&](i64 size, u32 each) {
      const u32 among = parts(size, each), own = index % among;
      index /= among;
      return int(own * each);
    };
    first_output = next(a.outputs, TILE_OUTPUTS), left = next(a.width, 16), top = next(a.height, TILE_ROWS);
    last_frame = int(a.frames) - 1 - FRAMES * index;
    const int earlier = last_frame + int(a.history_frames);
    first_product = INT8 ? max(0, 2 - earlier) : earlier ? 0 : 3;
  }

  DEVICE int input_height() const { return int(a.height) + 2 * int(a.border); }
  DEVICE int input_width() const { return int(a.width) + 2 * int(a.border); }
  DEVICE i64 step_bytes() const { return i64(input_height() * input_width()) * 32; }

  // A product's first or second frame, or null for zeros.
  DEVICE const u8* operand(int product, int which) const {
    const int before = INT8 ? 2 - product : (which ? 0x2122 : 0x0311) >> 4 * product & 3;
    const int frame = last_frame - before, in_history = frame + int(a.history_frames);
    if (in_history < 0) return nullptr;
    return (frame < 0 ? a.history : a.x) + (frame < 0 ? in_history : frame) * a.steps * step_bytes();
  }

  static DEVICE u32 combined(int product, u32 first, u32 second) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(first) : "r"(second), "r"(product == 1 ? 0x3c003c00u : 0xbc00bc00u));
    return first;
  }

  DEVICE const u8* weights(int product) const {
    return a.weights + (first_output / TILE_OUTPUTS * PRODUCTS + product) * a.steps * WEIGHT_BYTES;
  }

  // Where one of the halo's 16-byte pieces lies in a step's input, or -1.
  DEVICE int source(int piece) const {
    const int row = top + piece / 2 / HALO_WIDTH - 1 + int(a.border);
    const int column = left + piece / 2 % HALO_WIDTH - 1 + int(a.border);
    const bool inside = piece < 2 * PIXELS && u32(row) < input_height() && u32(column) < input_width();
    return inside ? (row * input_width() + column) * 32 + piece % 2 * 16 : -1;
  }

  static DEVICE int in_planes(int piece) { return piece % 2 * PLANE_BYTES + piece / 2 * 16; }

  // The frame that is whole after this product; if none is, a negative number.
  DEVICE int finished_frame(int product) const { return product < 2 ? -1 : last_frame + product + 1 - PRODUCTS; }

  // After each product. `parked(i)` has room for eight sums, where the second frame's wait in 16 bits.
  template <int COUNT, int SUMS, class Parked, class Offset>
  DEVICE void conclude(int product, u32 (&sums)[SUMS], Parked parked, int3 origin, Offset offset) const {
    if (finished_frame(product) >= 0) store<COUNT>(finished_frame(product), sums, origin, offset);
    if (INT8 || product == 3) return;
    if (product == 0) UNROLL for (int i = 0; i < SUMS / 8; ++i) parked(i) = uint4{};
    UNROLL for (int i = 0; i < SUMS / 8; ++i) {
      float v[8];
      unpack8<ELEMENT>(parked(i), v);
      if (product == 2) {
        UNROLL for (int e = 0; e < 8; ++e) sums[8 * i + e] = __float_as_uint(v[e]);
      } else {
        UNROLL for (int e = 0; e < 8; ++e) v[e] = fmaf(-2.f, v[e], __uint_as_float(sums[8 * i + e]));
        parked(i) = pack8<ELEMENT>(v);
      }
    }
  }

  // A vector is a lane's COUNT outputs of one pixel. Its row, column and output are `origin` + `offset(vector)`.
  template <int COUNT, int SUMS, class Offset>
  DEVICE void store(int frame, const u32 (&sums)[SUMS], int3 origin, Offset offset) const {
    using Vector = Elements<COUNT>;
    constexpr int VECTORS = SUMS / COUNT, BATCH = COUNT == 8 ? VECTORS / 2 : 4;  // as registers allow
    // Pinned, or every address would be worked out before the products, and spilled.
    u32 own[3] = {u32(top + origin.x), u32(left + origin.y), u32(first_output + origin.z)};
    pin(own);
    const auto inside = [&](int3 at) {
      return own[0] + at.x < u32(a.height) && own[1] + at.y < u32(a.width) && own[2] + at.z < u32(a.outputs);
    };
    const auto place = [&](int3 at) { return (at.x * int(a.width) + at.y) * int(a.outputs) + at.z; };
    const i64 start = (own[0] * a.width + own[1]) * a.outputs + own[2];
    const u16* residual = a.residual + frame * a.residual_frame_stride + start;
    u16* out = a.out + frame * a.height * a.width * a.outputs + start;
    UNROLL for (int first = 0; first < VECTORS; first += BATCH) {
      Vector added[BATCH] = {}, biases = {};
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (a.residual && inside(offset(first + i)))
          added[i] = *reinterpret_cast<const Vector*>(residual + place(offset(first + i)));
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const int vector = first + i, output = min(own[2] + offset(vector).z, u32(a.outputs) - COUNT);
        Vector result;
        if (vector % 2 == 0 && a.bias) biases = *reinterpret_cast<const Vector*>(a.bias + output);
        UNROLL for (int pair = 0; pair < COUNT / 2; ++pair) {
          const u32* two = sums + vector / 2 * 2 * COUNT + 4 * pair + vector % 2 * 2;
          float2 y = {__uint_as_float(two[0]), __uint_as_float(two[1])};
          if constexpr (INT8) {
            const float2 scales = __ldg(reinterpret_cast<const float2*>(a.scales + output) + pair);
            y = {float(int(two[0])) * scales.x, float(int(two[1])) * scales.y};
          }
          const float2 bias = ELEMENT::unpack(biases.pairs[pair]), x = ELEMENT::unpack(added[i].pairs[pair]);
          result.pairs[pair] = ELEMENT::pack(y.x + bias.x + x.x, y.y + bias.y + x.y);
        }
        pin(result.pairs);  // so that only the store is conditional
        if (inside(offset(vector))) *reinterpret_cast<Vector*>(out + place(offset(vector))) = result;
      }
    }
  }
};
