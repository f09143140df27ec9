// What both INT8 GEMMs share: their arguments, their order of tiles, and their epilogue.
//   y   = (a @ b.T) * row_scales * column_scales + bias + low_a @ low_b.T,   rounded to 16 bits
//   out = residual + gate[gate_index] * y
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

// A column's scale and bias, which the kernels stage in shared memory.
DEVICE float2 column_terms(const GemmArgs& g, int column) {
  column = min(column, int(g.columns) - 1);
  return {__ldg(g.column_scales + column), g.bias ? ELEMENT::unpack(__ldg(g.bias + column)).x : 0.f};
}

// One lane's share of a warp's 16 rows by 8 * TILES columns.
template <int TILES>
struct Epilogue {
  int first_row, first_column, gate_rows[2];
  float row_scales[2];

  DEVICE Epilogue(const GemmArgs& g, int warp_row, int warp_column)
      : first_row(warp_row + threadIdx.x % 32 / 4), first_column(warp_column + threadIdx.x % 4 * 8) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int row = min(first_row + 8 * r, int(g.rows) - 1);
      row_scales[r] = __ldg(g.row_scales + row);
      gate_rows[r] = g.gate_index ? __ldg(g.gate_index + row) : 0;
    }
  }

  DEVICE void prefetch_residual(const GemmArgs& g) const {
    if (!g.residual) return;
    UNROLL for (int r = 0; r < 2; ++r) {
      const u16* residual = g.residual + (first_row + 8 * r) * g.residual_stride + first_column;
      UNROLL for (int at = 0; at < 8 * TILES; at += 32)
        if (inside(g, r, at)) prefetch_to_l2(residual + at);
    }
  }

  DEVICE void dequantize(u32 (&sums)[4 * TILES], const float2* columns) const {
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const float4 pair = reinterpret_cast<const float4*>(columns)[4 * tile + threadIdx.x % 4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float scaled = float(int(sums[4 * tile + i])) * row_scales[i / 2];
        sums[4 * tile + i] = __float_as_uint(i % 2 ? fmaf(scaled, pair.z, pair.w) : fmaf(scaled, pair.x, pair.y));
      }
    }
  }

  DEVICE void store(const GemmArgs& g, const u32 (&sums)[4 * TILES]) const {
    constexpr int VECTORS = TILES / 4;
    uint4 y[2][VECTORS];
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const u32* pair = sums + 16 * v + 4 * i + 2 * r;
          words[i] = ELEMENT::pack(__uint_as_float(pair[0]), __uint_as_float(pair[1]));
        }
        y[r][v] = quad_transpose(words);
      }
    }
    if (g.residual) add_residual(g, y);
    UNROLL for (int r = 0; r < 2; ++r) {
      u16* out = g.out + (first_row + 8 * r) * g.out_stride + first_column;
      UNROLL for (int v = 0; v < VECTORS; ++v)
        if (inside(g, r, 32 * v)) *reinterpret_cast<uint4*>(out + 32 * v) = y[r][v];
    }
  }

  DEVICE bool inside(const GemmArgs& g, int r, int offset) const {
    return first_row + 8 * r < int(g.rows) && first_column + offset < int(g.columns);
  }

  template <int VECTORS>
  DEVICE void add_residual(const GemmArgs& g, uint4 (&y)[2][VECTORS]) const {
    const u32 ones = ELEMENT::pack(1.f, 1.f);
    UNROLL for (int r = 0; r < 2; ++r) {
      const u16* residual = g.residual + (first_row + 8 * r) * g.residual_stride + first_column;
      const u16* gate = g.gate + gate_rows[r] * g.gate_stride + first_column;
      // A row's loads all start before the first is used.
      uint4 streams[VECTORS], gates[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        streams[v] = inside(g, r, 32 * v) ? *reinterpret_cast<const uint4*>(residual + 32 * v) : uint4{};
        gates[v] = g.gate && inside(g, r, 32 * v) ? load16(gate + 32 * v) : uint4{ones, ones, ones, ones};
      }
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        const uint4 a = y[r][v], b = gates[v], c = streams[v];
        y[r][v] = {pair_fma(a.x, b.x, c.x), pair_fma(a.y, b.y, c.y), pair_fma(a.z, b.z, c.z), pair_fma(a.w, b.w, c.w)};
      }
    }
  }

  static DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
    if constexpr (ELEMENT::IS_HALF) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};
