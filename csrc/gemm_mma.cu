// The INT8 GEMM for sm80 and later, on mma.sync; gemm_epilogue.cuh has the formula.
//
// A block takes one TILE_ROWS x TILE_COLUMNS tile, 64 x 64 a warp, through a ring of STAGES stages DEPTH bytes deep.
// Fragments are loaded a step ahead, and a stage's barrier comes before its last step, so neither causes a stall.
#include "gemm_epilogue.cuh"
#include "mma.cuh"

constexpr int STEPS = DEPTH / 32, A_BYTES = TILE_ROWS * DEPTH, STAGE_BYTES = A_BYTES + TILE_COLUMNS * DEPTH;
constexpr int ROWS_A_PASS = THREADS * 16 / DEPTH, BAND_HEIGHT = 16;
static_assert(THREADS == TILE_ROWS * TILE_COLUMNS / 128 && STEPS % 2 == 0, "a warp takes 64 x 64");
static_assert(!DENSE, "16-bit layers are cuBLAS's here");
static_assert(SHARED_BYTES == STAGES * STAGE_BYTES + TILE_COLUMNS * sizeof(float2), "the launcher's figure");

// Copies ROWS rows of a matrix a stage at a time. `row_at` repeats the last one past its edge; those are never stored.
template <int ROWS>
struct Feeder {
  const u8* origin;
  u32 offsets[ROWS / ROWS_A_PASS];

  template <class RowAt>
  DEVICE Feeder(const u8* matrix, i64 stride, int first_row, RowAt row_at) : origin(matrix + first_row * stride) {
    UNROLL for (int pass = 0; pass < ROWS / ROWS_A_PASS; ++pass) {
      const int row = row_at(pass * ROWS_A_PASS + int(threadIdx.x * 16 / DEPTH)) - first_row;
      offsets[pass] = row * u32(stride) + threadIdx.x * 16 % DEPTH;
    }
  }

  DEVICE void copy(u32 tile, int byte) const {
    const u32 to = tile + swizzled<DEPTH>(threadIdx.x * 16 / DEPTH, threadIdx.x * 16 % DEPTH);
    UNROLL for (int pass = 0; pass < ROWS / ROWS_A_PASS; ++pass)
      copy16_async(to + pass * ROWS_A_PASS * DEPTH, origin + (offsets[pass] + byte));
  }
};

template <bool CODES>
DEVICE void multiply(const GemmArgs& g, const Operands& operands, u32 ring, int2 tile, int2 warp, u32 (&sums)[4][32]) {
  const Feeder<TILE_ROWS> a_feeder(operands.a, operands.a_stride, tile.x,
                                   [&](int at) { return min(tile.x + at, int(g.rows) - 1); });
  const Feeder<TILE_COLUMNS> b_feeder(operands.b, operands.b_stride, tile.y,
                                      [&](int at) { return weight_row<64>(g, tile.y, at); });
  const int depth = operands.depth;
  const auto fetch = [&](u32 stage, int byte) {
    if (byte < depth) a_feeder.copy(ring + stage, byte), b_feeder.copy(ring + stage + A_BYTES, byte);
    copies_commit();
  };
  const u32 a_offset = warp.x * DEPTH + a_fragment_offset<DEPTH>();
  const u32 b_offset = A_BYTES + warp.y * DEPTH + b_fragment_offset<DEPTH>();
  u32 a[2][4][4], b[2][4][4];
  const auto load = [&](u32 stage, int step) {
    UNROLL for (int i = 0; i < 4; ++i) {
      load_fragments(a[step % 2][i], ring + stage + (a_offset ^ 32 * step) + i * 16 * DEPTH);
      load_fragments(b[step % 2][i], ring + stage + (b_offset ^ 32 * step) + i * 16 * DEPTH);
    }
  };

  UNROLL for (int i = 0; i < STAGES - 1; ++i) fetch(i * STAGE_BYTES, i * DEPTH);
  copies_wait<STAGES - 2>();
  u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  load(reading, 0);
  _Pragma("unroll 1") for (int byte = 0; byte < depth; byte += DEPTH) {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) {
        copies_wait<STAGES - 2>();
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
      }
      load(reading, (step + 1) % STEPS);
      UNROLL for (int i = 0; i < 4; ++i) {
        if (step == 0 && i == 1) fetch(writing, byte + (STAGES - 1) * DEPTH);
        UNROLL for (int n = 0; n < 8; ++n) {
          const int j = i % 2 ? 7 - n : n;  // back and forth, so that neighbouring instructions share an operand
          u32* d = sums[i] + 4 * j;
          const u32* b_fragment = b[step % 2][j / 2] + j % 2 * 2;
          if constexpr (CODES) mma_s8(d, a[step % 2][i], b_fragment, d);
          else if constexpr (ELEMENT::IS_HALF) mma_half(d, a[step % 2][i], b_fragment, d);
          else mma_bfloat(d, a[step % 2][i], b_fragment, d);
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_mma(const GemmArgs g) {
  extern __shared__ __align__(1024) u8 memory[];
  const uint2 position = tile_position<BAND_HEIGHT>(blockIdx.x, (u32(g.rows) - 1) / TILE_ROWS + 1,
                                                    (u32(g.columns) - 1) / (TILE_COLUMNS / HALVES) + 1);
  const int2 tile = {int(position.x * TILE_ROWS), int(position.y * (TILE_COLUMNS / HALVES))};
  const int2 warp = {int(threadIdx.x / 32 % (TILE_ROWS / 64) * 64), int(threadIdx.x / 32 / (TILE_ROWS / 64) * 64)};
  float2* columns = reinterpret_cast<float2*>(memory + STAGES * STAGE_BYTES);
  for (int i = threadIdx.x; i < TILE_COLUMNS; i += THREADS)
    columns[i] = Column(g, weight_row<64>(g, tile.y, i)).terms();

  u32 sums[4][32] = {};
  multiply<true>(g, g.codes, shared_address(memory), tile, warp, sums);
  const auto epilogue = [&](int i) { return Epilogue<8>(g, tile.x + warp.x + 16 * i, tile.y + warp.y / HALVES); };
  UNROLL for (int i = 0; i < 4; ++i) epilogue(i).prefetch_residual();
  UNROLL for (int i = 0; i < 4; ++i) epilogue(i).dequantize(sums[i], columns + warp.y);
  if constexpr (LOW_RANK) {
    __syncthreads();
    multiply<false>(g, g.low_rank, shared_address(memory), tile, warp, sums);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 pairs[16];
    Epilogue<8>::round(sums[i], pairs);
    if (tile.x + warp.x + 16 * i < int(g.rows)) epilogue(i).store(pairs);
  }
}
