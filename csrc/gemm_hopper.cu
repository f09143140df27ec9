// The GEMM for Hopper, INT8 or 16-bit; gemm_epilogue.cuh has the formula.
//
// Persistent blocks take 128 x TILE_COLUMNS tiles. One warp feeds a ring of stages 128 bytes deep by TMA; two warpgroups
// multiply 64 rows each, and meanwhile store the tile before. The two blocks of a cluster sit one above the other, and
// each fetches half of their shared B tile for both, which takes up to a third off the traffic from L2.
#include "gemm_epilogue.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int TILE_ROWS = 128, DEPTH = 128, STAGES = 192 * 1024 / DEPTH / (TILE_ROWS + TILE_COLUMNS);
constexpr int CLUSTER = 2, BAND_HEIGHT = 16, SUMS = TILE_COLUMNS / 2;
static_assert(TILE_COLUMNS == 256 || !(LOW_RANK || DENSE), "the 16-bit product has only that width");

struct Stage {
  u8 a[TILE_ROWS * DEPTH], b[TILE_COLUMNS * DEPTH];
};

struct Shared {
  Stage stages[STAGES];
  float2 columns[2][2][TILE_COLUMNS];  // for each warpgroup, and for odd and even tiles
  Ring<STAGES, CLUSTER> ring;
};
static_assert(THREADS == 384 && sizeof(Shared) <= SHARED_BYTES, "the launcher's figures");

// The first of the tile's columns that this block fetches.
DEVICE int own_share() { return blockIdx.x % CLUSTER * (TILE_COLUMNS / CLUSTER); }

DEVICE void feed(Shared& shared, Cursor<STAGES>& at, const TensorMap& a, const TensorMap& b, int depth, int row,
                 int row_of_b) {
  _Pragma("unroll 1") for (int byte = 0; byte < depth; byte += DEPTH, at.advance()) {
    shared.ring.wait_empty(at);
    Stage& stage = shared.stages[at.stage];
    const u32 barrier = shared.ring.expect(at, sizeof(Stage));
    copy_box<1>(shared_address(stage.a), a, row, byte, barrier);
    copy_box<CLUSTER>(shared_address(stage.b + own_share() * DEPTH), b, row_of_b, byte, barrier);
  }
}

using TileEpilogue = Epilogue<TILE_COLUMNS / 8>;

// A finished tile waits in registers, and leaves a vector at each stage of the next one's product. The tensor cores
// would otherwise stand still while every block of the card reads its residual and writes its output at once.
struct Outbox {
  TileEpilogue epilogue;
  u32 pairs[TILE_COLUMNS / 4];
  Addends addends;

  DEVICE Outbox(const GemmArgs& g) : epilogue(g, g.rows, 0) {}  // past the edge, so that nothing is stored

  DEVICE void take(const TileEpilogue& finished, const u32 (&sums)[SUMS]) {
    epilogue = finished;
    TileEpilogue::round(sums, pairs);
  }

  // Its loads are a step ahead of its stores.
  static constexpr int STEPS = TileEpilogue::VECTORS + 1;
  DEVICE void send(int step) {
    if (step > 0) epilogue.store(step - 1, pairs + 8 * (step - 1), addends);
    if (step < TileEpilogue::VECTORS) addends = epilogue.load(step);
  }
};

// A warpgroup's way through the stages of one product. The side branch's adds to the sums.
template <bool SIDE_BRANCH>
struct Product {
  Shared& shared;
  Cursor<STAGES>& at;
  u32 (&sums)[SUMS];
  const u32 group;
  const int depth;
  int byte = 0;
  Cursor<STAGES> previous;

  DEVICE bool has_more() const { return byte < depth; }

  // Leaves the tensor cores working on the stage.
  DEVICE void take_stage() {
    const Stage& stage = shared.stages[at.stage];
    const u32 a_tile = tile_address(stage.a + group * 64 * DEPTH), b_tile = tile_address(stage.b);
    shared.ring.wait_full(at);
    pin(sums);
    wgmma_begin();
    UNROLL for (int step = 0; step < DEPTH / 32; ++step) {
      const u64 a = tile_descriptor<DEPTH>(a_tile, step), b = tile_descriptor<DEPTH>(b_tile, step);
      if constexpr (SIDE_BRANCH || DENSE) wgmma_16bit<ELEMENT>(sums, a, b, SIDE_BRANCH || step || byte);
      else wgmma_s8<TILE_COLUMNS>(sums, a, b, step || byte);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (byte) shared.ring.release(previous);
    byte += DEPTH, previous = at, at.advance();
  }

  DEVICE void take_until(int stop) {
    _Pragma("unroll 1") while (byte < stop) take_stage();
  }

  DEVICE void finish() {
    wgmma_wait<0>();
    pin(sums);
    shared.ring.release(previous);
  }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    gemm_hopper(const __grid_constant__ GemmArgs g, const __grid_constant__ TensorMap a,
                const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap low_a,
                const __grid_constant__ TensorMap low_b) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.ring.initialise(8);
  cluster_sync();

  const u32 warp = warp_index();
  const u32 tile_rows = (u32(g.rows) - 1) / (CLUSTER * TILE_ROWS) + 1,
            tile_columns = (u32(g.columns) - 1) / (TILE_COLUMNS / HALVES) + 1;
  const auto for_each_tile = [&](auto work) {
    for (u32 tile = blockIdx.x / CLUSTER; tile < tile_rows * tile_columns; tile += gridDim.x / CLUSTER) {
      const uint2 position = tile_position<BAND_HEIGHT>(tile, tile_rows, tile_columns);
      work((position.x * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS, position.y * (TILE_COLUMNS / HALVES));
    }
  };
  Cursor<STAGES> at;
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 8 && one_lane()) {
      for_each_tile([&](int row, int column) {
        const int row_of_b = weight_row<TILE_COLUMNS>(g, column, own_share());
        feed(shared, at, a, b, g.codes.depth, row, row_of_b);
        if constexpr (LOW_RANK) feed(shared, at, low_a, low_b, g.low_rank.depth, row, row_of_b);
      });
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const u32 group = warp / 4, thread = threadIdx.x % 128;
    u32 parity = 0;
    Outbox outbox(g);
    for_each_tile([&](int row, int column) {
      u32 sums[SUMS];
      Product<false> product{shared, at, sums, group, int(g.codes.depth)};
      UNROLL for (int step = 0; step < Outbox::STEPS; ++step) {
        if (step == 0 || product.has_more()) product.take_stage();
        outbox.send(step);
      }
      // These loads are not needed before the epilogue, so the product hides them.
      const TileEpilogue epilogue(g, row + 16 * warp, column);
      const Column left(g, weight_row<TILE_COLUMNS>(g, column, thread)),
          right(g, weight_row<TILE_COLUMNS>(g, column, 128 + thread));
      // Each warp in its turn: all at once, these requests would hold up the next stages' operands.
      product.take_until(product.depth / 16 * int(7 + warp));
      epilogue.prefetch_residual();
      product.take_until(product.depth);
      float2* columns = shared.columns[group][parity ^= 1];
      columns[thread] = left.terms();
      if constexpr (TILE_COLUMNS > 128) columns[128 + thread] = right.terms();
      named_sync(1 + group, 128);
      product.finish();
      epilogue.dequantize(sums, columns);
      if constexpr (LOW_RANK) {
        Product<true> side_branch{shared, at, sums, group, int(g.low_rank.depth)};
        side_branch.take_until(side_branch.depth);
        side_branch.finish();
      }
      outbox.take(epilogue, sums);
    });
    outbox.epilogue.store(outbox.pairs);
  }
  cluster_sync();  // the other block may still be releasing our stages
}
