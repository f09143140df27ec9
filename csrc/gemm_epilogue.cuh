// What both INT8 GEMMs share: their arguments, their order of tiles, and their epilogue.
//   y   = (a @ b.T) * row_scales * column_scales + bias + low_a @ low_b.T,   rounded to 16 bits
//   out = residual + gate[gate_index] * y
// or with SWIGLU, where b has twice as many rows as out has columns,
//   out = silu(y[:, :columns]) * y[:, columns:]
// With DENSE, a and b are 16-bit and have no scales.
// The sums become float32 in place, so the 16-bit low-rank product accumulates onto them in the tensor cores.
#pragma once
#include "common.cuh"

struct Operands {
  const u8* a;
  i64 a_stride;
  const u8* b;
  i64 b_stride;
  i64 depth;  // like the strides, in bytes; a multiple of 128
};

struct GemmArgs {
  Operands codes, low_rank;
  i64 rows, columns;  // columns is a multiple of 8
  const float* row_scales;
  const float* column_scales;
  const u16* bias;
  const u16* residual;  // may be `out`
  i64 residual_stride;
  const u16* gate;
  i64 gate_stride;
  const int* gate_index;
  u16* out;
  i64 out_stride;
};

// Tiles run down bands of BAND rows of tiles, so that those in flight share their operands in L2.
template <int BAND>
DEVICE uint2 tile_position(u32 tile, u32 tile_rows, u32 tile_columns) {
  const u32 first = tile / (BAND * tile_columns) * BAND, within = tile - first * tile_columns;
  const u32 height = min(BAND, tile_rows - first);
  return {first + within % height, within / height};
}

constexpr int HALVES = SWIGLU ? 2 : 1;
static_assert(!SWIGLU || !RESIDUAL, "no layer needs both");

// The row of b for column `at` of a tile whose outputs start at `first`. With SWIGLU, each warp's SPAN columns are
// gates and then their values, so that one lane has both.
template <int SPAN>
DEVICE int weight_row(const GemmArgs& g, int first, u32 at) {
  if (!SWIGLU) return min(first + int(at), int(g.columns) - 1);
  constexpr u32 OUTPUTS = SPAN / 2;
  const int output = first + at / SPAN * OUTPUTS + at % OUTPUTS;
  return min(output, int(g.columns) - 1) + at % SPAN / OUTPUTS * int(g.columns);
}

// A column's scale and bias, which the kernels stage in shared memory. Nothing waits for the loads until `terms`.
struct Column {
  float scale = 1.f;
  u16 bias = 0;

  DEVICE Column(const GemmArgs& g, int row_of_b) {
    if (!DENSE) scale = __ldg(g.column_scales + row_of_b);
    if (g.bias) bias = __ldg(g.bias + row_of_b);
  }

  DEVICE float2 terms() const { return {scale, ELEMENT::unpack(bias).x}; }
};

// The residual and the gate for a lane's two rows of one vector.
struct Addends {
  uint4 residual[2], gate[2];
};

// One lane's share of a warp's 16 rows by 8 * TILES columns. Past the edges it reads the nearest row or columns.
// It is stored by vectors: 32 columns, of which a lane writes eight.
template <int TILES>
struct Epilogue {
  static constexpr int VECTORS = TILES / 4 / HALVES;
  const GemmArgs* g;
  int first_row, first_column, gate_rows[2] = {};
  float row_scales[2];

  DEVICE Epilogue(const GemmArgs& args, int warp_row, int warp_column)
      : g(&args), first_row(warp_row + threadIdx.x % 32 / 4), first_column(warp_column + threadIdx.x % 4 * 8) {
    UNROLL for (int r = 0; r < 2; ++r) {
      row_scales[r] = DENSE ? 1.f : __ldg(g->row_scales + row(r));
      if (GATE && g->gate_index) gate_rows[r] = __ldg(g->gate_index + row(r));
    }
  }

  DEVICE int row(int r) const { return min(first_row + 8 * r, int(g->rows) - 1); }
  DEVICE int column(int offset) const { return min(first_column + offset, int(g->columns) - 8); }

  // Each lane of a quad takes one 128-byte line of a row.
  DEVICE void prefetch_residual() const {
    if (RESIDUAL && threadIdx.x % 4 * 8 < TILES)
      UNROLL for (int r = 0; r < 2; ++r)
        prefetch_to_l2(g->residual + row(r) * g->residual_stride + column(threadIdx.x % 4 * 56));
  }

  DEVICE void dequantize(u32 (&sums)[4 * TILES], const float2* columns) const {
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const float4 pair = reinterpret_cast<const float4*>(columns)[4 * tile + threadIdx.x % 4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 sum = sums[4 * tile + i];
        const float scaled = DENSE ? __uint_as_float(sum) : float(int(sum)) * row_scales[i / 2];
        sums[4 * tile + i] = __float_as_uint(i % 2 ? fmaf(scaled, pair.z, pair.w) : fmaf(scaled, pair.x, pair.y));
      }
    }
  }

  static DEVICE void round(const u32 (&sums)[4 * TILES], u32 (&pairs)[2 * TILES]) {
    UNROLL for (int i = 0; i < 2 * TILES; ++i)
      pairs[i] = ELEMENT::pack(__uint_as_float(sums[2 * i]), __uint_as_float(sums[2 * i + 1]));
  }

  // The output may be the residual, so the compiler moves none of these loads ahead of a store.
  DEVICE Addends load(int vector) const {
    const u32 ones = ELEMENT::pack(1.f, 1.f);
    const int at = column(32 * vector);
    Addends addends = {};
    UNROLL for (int r = 0; r < 2; ++r) {
      const u16* residual = g->residual + row(r) * g->residual_stride + at;
      if (RESIDUAL) addends.residual[r] = *reinterpret_cast<const uint4*>(residual);
      addends.gate[r] = GATE ? load16(g->gate + gate_rows[r] * g->gate_stride + at) : uint4{ones, ones, ones, ones};
    }
    return addends;
  }

  // `pairs` start with the vector's eight.
  DEVICE void store(int vector, const u32* pairs, const Addends& addends) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 words[4] = {pairs[r], pairs[2 + r], pairs[4 + r], pairs[6 + r]};
      if constexpr (SWIGLU)
        UNROLL for (int i = 0; i < 4; ++i) words[i] = pair_swiglu(words[i], pairs[TILES + 2 * i + r]);
      uint4 y = quad_transpose(words);
      if constexpr (RESIDUAL) {
        const uint4 x = addends.residual[r], gate = addends.gate[r];
        y = {pair_fma(y.x, gate.x, x.x), pair_fma(y.y, gate.y, x.y), pair_fma(y.z, gate.z, x.z),
             pair_fma(y.w, gate.w, x.w)};
      }
      const int row = first_row + 8 * r, column = first_column + 32 * vector;
      if (row < int(g->rows) && column < int(g->columns))
        *reinterpret_cast<uint4*>(g->out + row * g->out_stride + column) = y;
    }
  }

  DEVICE void store(const u32 (&pairs)[2 * TILES]) const {
    Addends addends[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) addends[v] = load(v);
    UNROLL for (int v = 0; v < VECTORS; ++v) store(v, pairs + 8 * v, addends[v]);
  }

  static DEVICE u32 pair_swiglu(u32 gates, u32 values) {
    const float2 gate = ELEMENT::unpack(gates), value = ELEMENT::unpack(values);
    return ELEMENT::pack(silu(gate.x) * value.x, silu(gate.y) * value.y);
  }

  static DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
    if constexpr (ELEMENT::IS_HALF) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};
