// The convolution of convolution.cuh for Hopper, in persistent blocks.
//
// One warpgroup fills a ring of stages: the weights by the copy engine, and the pixels through its registers, where it
// combines the two frames. Two warpgroups each multiply two patches of 8 x 8 pixels. Without a swizzle, a tap is only
// another address in the halo.
#include "convolution.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int STAGES = 3, SUMS = TILE_OUTPUTS, GROUPS = TILE_OUTPUTS / 32, PIECES = (2 * PIXELS + 127) / 128;

struct Stage {
  u8 weights[WEIGHT_BYTES];  // [3 rows, 3 columns, 2 planes, outputs, 16]
  u8 pixels[2 * PLANE_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  uint4 parked[SUMS / 8][256];
  Ring<STAGES, 1> ring;
};
static_assert(THREADS == 384 && TILE_ROWS == 16 && sizeof(Shared) <= SHARED_BYTES, "the launcher's figures");

DEVICE void prefetch_residual(const Tile& tile, int frame, int thread) {
  const ConvolutionArgs& a = tile.a;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int row = tile.top + thread / 16 + i / 2 * 8, column = tile.left + thread % 16;
    const int output = min(tile.first_output + i % 2 * (TILE_OUTPUTS - 8), int(a.outputs) - 8);
    if (row < int(a.height) && column < int(a.width))
      prefetch_to_l2(a.residual + frame * a.residual_frame_stride + (row * a.width + column) * a.outputs + output);
  }
}

DEVICE void load_unless_negative(uint4& to, const u8* from, int offset) {
  asm volatile("{.reg .pred p; setp.ge.s32 p, %5, 0; @p ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
               : "l"(from + u32(offset)), "r"(offset));
}

DEVICE void feed(Shared& shared, Cursor<STAGES>& at, const Tile& tile) {
  const int thread = threadIdx.x % 128;
  int sources[PIECES];
  UNROLL for (int i = 0; i < PIECES; ++i) sources[i] = tile.source(thread + 128 * i);
  _Pragma("unroll 1") for (int product = tile.first_product; product < PRODUCTS; ++product) {
    const int finished = tile.finished_frame(product);
    if (tile.a.residual && finished >= 0) prefetch_residual(tile, finished, thread);
    const u8 *frames[2] = {tile.operand(product, 0), tile.operand(product, 1)}, *weights = tile.weights(product);
    uint4 pieces[PIECES][FRAMES] = {};
    _Pragma("unroll 1") for (int step = 0; step < int(tile.a.steps); ++step, at.advance()) {
      UNROLL for (int which = 0; which < FRAMES; ++which) {
        const u8* x = frames[which] + step * tile.step_bytes();
        if (frames[which])
          UNROLL for (int i = 0; i < PIECES; ++i) load_unless_negative(pieces[i][which], x, sources[i]);
      }
      shared.ring.wait_empty(at);
      Stage& stage = shared.stages[at.stage];
      const u32 barrier = shared_address(shared.ring.full + at.stage);
      if (thread == 0) copy_bytes(shared_address(stage.weights), weights + step * WEIGHT_BYTES, WEIGHT_BYTES, barrier);
      UNROLL for (int i = 0; i < PIECES; ++i) {
        const uint4 x = pieces[i][0], y = pieces[i][FRAMES - 1];
        const auto both = [&](u32 first, u32 second) { return INT8 ? first : Tile::combined(product, first, second); };
        if (thread + 128 * i < 2 * PIXELS)
          *reinterpret_cast<uint4*>(stage.pixels + Tile::in_planes(thread) + 1024 * i) = {
              both(x.x, y.x), both(x.y, y.y), both(x.z, y.z), both(x.w, y.w)};
      }
      publish_shared();
      named_sync(1, 128);
      if (thread == 0) shared.ring.expect(at, WEIGHT_BYTES);
    }
  }
}

DEVICE void multiply(Shared& shared, Cursor<STAGES>& at, const Tile& tile, int warp) {
  const int lane = threadIdx.x % 32;
  if (tile.top + warp / 4 * 8 >= int(tile.a.height)) {  // a warpgroup below the frame only keeps the ring turning
    for (int step = tile.first_product * int(tile.a.steps); step < PRODUCTS * int(tile.a.steps); ++step, at.advance()) {
      shared.ring.wait_full(at);
      shared.ring.release(at);
    }
    return;
  }
  u32 sums[SUMS] = {};
  UNROLL for (int product = 0; product < PRODUCTS; ++product) {
    if (product < tile.first_product && product < PRODUCTS - 1) continue;
    Cursor<STAGES> previous;
    _Pragma("unroll 1") for (int step = 0; step < int(tile.a.steps); ++step, previous = at, at.advance()) {
      const Stage& stage = shared.stages[at.stage];
      const u32 pixels = tile_address(stage.pixels) + warp / 4 * 8 * HALO_WIDTH, weights = tile_address(stage.weights);
      shared.ring.wait_full(at);
      pin(sums);
      wgmma_begin();
      UNROLL for (int i = 0; i < 18; ++i) {
        const int tap = i / 2, patch = i % 2, corner = tap / 3 * HALO_WIDTH + tap % 3 + 8 * patch;
        const u64 x = plane_descriptor<PLANE_BYTES, 16 * HALO_WIDTH>(pixels + corner);
        const u64 w = plane_descriptor<16 * TILE_OUTPUTS, 128>(weights + tap * 2 * TILE_OUTPUTS);
        if constexpr (INT8) wgmma_s8<TILE_OUTPUTS>(sums + patch * SUMS / 2, x, w, true);
        else wgmma_half<TILE_OUTPUTS>(sums + patch * SUMS / 2, x, w, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step) shared.ring.release(previous);
    }
    wgmma_wait<0>();
    pin(sums);
    shared.ring.release(previous);
    tile.conclude<8>(product, sums, [&](int i) -> uint4& { return shared.parked[i][threadIdx.x]; },
                     {2 * warp, lane / 4, lane % 4 * 8},
                     [](int vector) { return int3{vector % 2, vector / 2 / GROUPS * 8, vector / 2 % GROUPS * 32}; });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) convolution_hopper(const __grid_constant__ ConvolutionArgs a) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.ring.initialise(8);
  __syncthreads();

  const u32 warp = warp_index(), tiles = Tile::count(a);
  Cursor<STAGES> at;
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) feed(shared, at, Tile(a, index));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) multiply(shared, at, Tile(a, index), warp);
  }
}
