// The ConvRot row quantiser: codes = round(rotate(f(x)) / scale), with scale = max|rotate(f(x))| / 127 for each row.
// f is nothing, GELU, SwiGLU, a norm with modulation, or a gate on each head; rotate is a Hadamard matrix on each 256
// channels.
//
// A block takes a row, and keeps it in registers until its scale is known, so memory is read once. Half a warp takes
// a group, 16 channels a lane: two radix-4 stages, a 16 x 16 transpose, and two more.
// Plain and with GELU, every sum and rounding is PyTorch's or comfy-kitchen's, so the codes match their unfused steps
// bit for bit. The others stay in float32 and round once, which is closer to the exact result.
#pragma once
#include "common.cuh"

enum Activation { NO_ACTIVATION, GELU_TANH, SWIGLU };
enum Modulation { NO_MODULATION, LAYER_NORM, RMS_NORM, HEAD_GATES };

struct QuantizeArgs {
  const u16* x;
  i64 row_stride;
  i8* codes;
  float* scales;
  i64 width;
  const u16* scale_table;  // for HEAD_GATES: their logits, [rows, heads]
  const u16* shift_table;
  i64 table_stride;
  const int* table_index;
  double eps;
  i64 head_size;  // a multiple of 16
};

constexpr float ERROR_GAIN = 96;  // with its roundings to 16 bits, a code can be more than one step off
// Both paddings keep the transposes free of bank conflicts.
constexpr int SCRATCH_ROW = 20, SCRATCH_FLOATS = 16 * SCRATCH_ROW + 16;
constexpr int QUANTIZE_SHARED_BYTES_A_THREAD = SCRATCH_FLOATS * 4 / 16;

DEVICE void two_radix4_stages(float (&v)[16]) {
  UNROLL for (int stride = 1; stride <= 4; stride *= 4) {
    UNROLL for (int i = 0; i < 4; ++i) {
      float* p = v + i * (4 / stride);
      const float sum = p[0] + p[stride], difference = p[0] - p[stride], c = p[2 * stride], d = p[3 * stride];
      p[0] = sum + c - d, p[stride] = sum - c + d;
      p[2 * stride] = difference + c + d, p[3 * stride] = c - difference + d;
    }
  }
}

// Half a warp's group, times 16. A lane brings channels 16 * lane + i, and leaves with channels 16 * i + lane.
DEVICE void rotate_group(float (&v)[16], float* scratch, int lane) {
  two_radix4_stages(v);
  UNROLL for (int i = 0; i < 16; i += 4)
    *reinterpret_cast<float4*>(scratch + lane * SCRATCH_ROW + i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
  __syncwarp();
  UNROLL for (int i = 0; i < 16; ++i) v[i] = scratch[i * SCRATCH_ROW + lane];
  __syncwarp();
  two_radix4_stages(v);
}

DEVICE float gelu_tanh(float x) {
  const float cube = x * x * x;
  return 0.5f * x * (1.f + tanhf(0.7978845608028654f * fmaf(0.044715f, cube, x)));
}

template <class E, int ACTIVATION>
DEVICE void activate8(uint4 input, uint4 up, float* v) {
  unpack8<E>(input, v);
  if constexpr (ACTIVATION == GELU_TANH) {
    UNROLL for (int i = 0; i < 8; ++i) v[i] = gelu_tanh(v[i]);
    round8<E>(v);
  } else if constexpr (ACTIVATION == SWIGLU) {
    float factors[8];
    unpack8<E>(up, factors);
    UNROLL for (int i = 0; i < 8; ++i) v[i] = silu(v[i]) * factors[i];
  }
}

// Divides a pair of values, still 16 times too large, by their row's scale. With AS_KITCHEN, the value, the scale and
// the quotient are each rounded to 16 bits.
template <class E, bool AS_KITCHEN>
struct Divider {
  float before, after;

  DEVICE Divider(float scale, float peak) : before(1.f), after(fast_reciprocal(scale) * (1.f / 16)) {
    if constexpr (AS_KITCHEN) {
      // Where FP16 cannot hold the scale or the values, both move by the same power of two.
      const bool out_of_range = E::IS_HALF && (scale < 1.f / (1 << 17) || peak > E::LARGEST);
      const float shift = out_of_range ? __uint_as_float(0x7f000000u - (__float_as_uint(scale) & 0x7f800000u)) : 1.f;
      const float gain = shift * (1.f / 16), inverse = fast_reciprocal(rounded(scale * shift, 0.f).x);
      // BF16 has float32's range, so the gain can wait until after the rounding.
      before = E::IS_HALF ? gain : 1.f, after = E::IS_HALF ? inverse : inverse * gain;
    }
  }

  DEVICE float2 operator()(float a, float b) const {
    const float2 values = rounded(a * before, b * before);
    return rounded(values.x * after, values.y * after);
  }

  static DEVICE float2 rounded(float a, float b) { return AS_KITCHEN ? E::unpack(E::pack(a, b)) : float2{a, b}; }
};

// `columns[r]` is negative where a lane has no channels in round r; its values are zero there and stay so.
template <class E, int NORM, int ROUNDS>
DEVICE void modulate(const QuantizeArgs& a, const int (&columns)[ROUNDS], float (&v)[ROUNDS][16]) {
  __shared__ float sums[32], squares[32];
  const i64 table = a.table_index ? a.table_index[blockIdx.x] * a.table_stride : 0;
  const float share = fast_reciprocal(int(a.width));
  if constexpr (NORM == LAYER_NORM) {
    float sum = 0;
    UNROLL for (int r = 0; r < ROUNDS; ++r) UNROLL for (int i = 0; i < 16; ++i) sum += v[r][i];
    const float mean = block_sum(sum, sums) * share;
    UNROLL for (int r = 0; r < ROUNDS; ++r) UNROLL for (int i = 0; i < 16; ++i) v[r][i] -= columns[r] < 0 ? 0.f : mean;
  }
  float square = 0;
  UNROLL for (int r = 0; r < ROUNDS; ++r) UNROLL for (int i = 0; i < 16; ++i) square = fmaf(v[r][i], v[r][i], square);
  const float gain = fast_rsqrt(block_sum(square, squares) * share + float(a.eps));
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    if (columns[r] < 0) continue;
    UNROLL for (int at = 0; at < 16; at += 8) {
      float scale[8], shift[8];
      unpack8<E>(load16(a.scale_table + table + columns[r] + at), scale);
      unpack8<E>(load16(a.shift_table + table + columns[r] + at), shift);
      UNROLL for (int i = 0; i < 8; ++i) v[r][at + i] = fmaf(v[r][at + i] * gain, scale[i], shift[i]);
    }
  }
}

template <class E, int ROUNDS>
DEVICE void gate_heads(const QuantizeArgs& a, const int (&columns)[ROUNDS], float (&v)[ROUNDS][16]) {
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    const u16 logit = __ldg(a.scale_table + blockIdx.x * a.table_stride + u32(max(columns[r], 0)) / u32(a.head_size));
    const float gate = 2.f * sigmoid(E::unpack(logit).x);
    UNROLL for (int i = 0; i < 16; ++i) v[r][i] *= gate;
  }
}

// Rounds what rotate_group left, and writes the block's row of `a.codes`.
template <class Args, int ROUNDS, class Divide>
DEVICE void store_codes(const Args& a, const int (&columns)[ROUNDS], const float (&v)[ROUNDS][16], const Divide& divide,
                        float* scratch, int lane) {
  static_assert(ROUNDS * 256 <= SCRATCH_FLOATS * 4, "the codes pass through the scratch too");
  u8* bytes = reinterpret_cast<u8*>(scratch);
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    UNROLL for (int i = 0; i < 16; i += 2) {
      const float2 quotient = divide(v[r][i], v[r][i + 1]);
      const u32 codes = pack_s8(quotient.x, quotient.y, 0.f, 0.f);
      bytes[r * 256 + i * 16 + lane] = codes, bytes[r * 256 + i * 16 + 16 + lane] = codes >> 8;
    }
  }
  __syncwarp();
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    if (columns[r] < 0) continue;
    *reinterpret_cast<uint4*>(a.codes + blockIdx.x * a.width + columns[r]) =
        reinterpret_cast<uint4*>(bytes)[r * 16 + lane];
  }
}

// Launched with a block a row, of enough whole warps that ROUNDS * 16 channels a thread cover the width.
// With a second row of blocks, the codes follow those of their own rounding errors, which the guard multiplies too.
template <class E, int ACTIVATION, int MODULATION, int ROUNDS>
DEVICE void quantize_row(const QuantizeArgs& a) {
  extern __shared__ __align__(16) float all_scratch[];
  __shared__ float peaks[32];
  float* scratch = all_scratch + threadIdx.x / 16 * SCRATCH_FLOATS;
  const int lane = threadIdx.x % 16;
  const u16* x = a.x + blockIdx.x * a.row_stride;

  int columns[ROUNDS];
  uint4 inputs[ROUNDS][2] = {}, ups[ROUNDS][2] = {};
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    const int column = (r * blockDim.x + threadIdx.x) * 16;
    columns[r] = column < int(a.width) ? column : -1;
    if (columns[r] < 0) continue;
    UNROLL for (int i = 0; i < 2; ++i) {
      inputs[r][i] = load16(x + column + 8 * i);
      if constexpr (ACTIVATION == SWIGLU) ups[r][i] = load16(x + a.width + column + 8 * i);
    }
  }
  float v[ROUNDS][16];
  UNROLL for (int r = 0; r < ROUNDS; ++r)
    UNROLL for (int i = 0; i < 2; ++i) activate8<E, ACTIVATION>(inputs[r][i], ups[r][i], v[r] + 8 * i);
  if constexpr (MODULATION == HEAD_GATES) gate_heads<E>(a, columns, v);
  else if constexpr (MODULATION != NO_MODULATION) modulate<E, MODULATION>(a, columns, v);

  // The stages' four halvings are exact, so they wait until the end.
  float peak = 0;
  UNROLL for (int r = 0; r < ROUNDS; ++r) {
    rotate_group(v[r], scratch, lane);
    UNROLL for (int i = 0; i < 16; ++i) peak = max_or_nan(peak, fabsf(v[r][i]));
  }
  peak = block_peak(peak, peaks) * (1.f / 16);
  const float scale = max_or_nan(peak * (1.f / 127), SMALLEST_SCALE);
  const bool for_errors = blockIdx.y + 1 < gridDim.y;
  if (threadIdx.x == 0) a.scales[blockIdx.y * gridDim.x + blockIdx.x] = for_errors ? scale / ERROR_GAIN : scale;

  const Divider<E, ACTIVATION != SWIGLU && MODULATION == NO_MODULATION> divide(scale, peak);
  const struct {
    i8* codes;
    i64 width;
  } out = {a.codes + blockIdx.y * gridDim.x * a.width, a.width};
  const auto errors = [&](float first, float second) {
    const float2 codes = divide(first, second);
    const auto error = [&](float code, float value) {
      return (fminf(rintf(code), 127.f) - value * (1.f / 16) * fast_reciprocal(scale)) * ERROR_GAIN;
    };
    return float2{error(codes.x, first), error(codes.y, second)};
  };
  if (for_errors) store_codes(out, columns, v, errors, scratch, lane);
  else store_codes(out, columns, v, divide, scratch, lane);
}
