// The convolution of convolution.cuh on mma.sync. A warp takes a quarter of the tile's rows and half of its outputs.
#include "convolution.cuh"
#include "mma.cuh"

constexpr int ROWS = TILE_ROWS / 4, GROUPS = TILE_OUTPUTS / 32;  // a warp's; a group is 16 outputs
constexpr int FRAME_BYTES = 2 * PLANE_BYTES, STAGE_BYTES = FRAMES * FRAME_BYTES + WEIGHT_BYTES;
constexpr int PIECES = (2 * PIXELS + THREADS - 1) / THREADS;
static_assert(THREADS == 256 && 2 * STAGE_BYTES <= SHARED_BYTES, "four warps down, two across, and two stages");

// A step's weights are [3 columns, 3 rows, groups, 32 lanes]: each lane's two B fragments.
extern "C" __global__ void __launch_bounds__(THREADS) convolution_mma(const __grid_constant__ ConvolutionArgs a) {
  extern __shared__ uint4 stages[];
  const Tile tile(a, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, steps = a.steps;
  const u32 base = shared_address(stages);

  int sources[PIECES];
  UNROLL for (int i = 0; i < PIECES; ++i) sources[i] = tile.source(threadIdx.x + i * THREADS);
  const auto load = [&](int product, int step, u32 stage) {
    UNROLL for (int which = 0; which < FRAMES; ++which) {
      const u8* frame = tile.operand(product, which);
      const u8* x = (frame ? frame : a.x) + step * tile.step_bytes();
      UNROLL for (int i = 0; i < PIECES; ++i) {
        const int piece = threadIdx.x + i * THREADS;
        const u32 to = base + stage + which * FRAME_BYTES + Tile::in_planes(piece);
        if (piece < 2 * PIXELS) copy16_async_or_zeros(to, x + max(sources[i], 0), frame && sources[i] >= 0);
      }
    }
    const u8* weights = tile.weights(product) + step * WEIGHT_BYTES;
    UNROLL for (int first = 0; first < WEIGHT_BYTES; first += 16 * THREADS) {
      const int byte = first + 16 * threadIdx.x;
      if (byte < WEIGHT_BYTES) copy16_async(base + stage + FRAMES * FRAME_BYTES + byte, weights + byte);
    }
    copies_commit();
  };

  u32 sums[ROWS * GROUPS * 8] = {}, stage = 0;
  uint4 parked[ROWS * GROUPS];
  const int own_rows = warp / 2 * ROWS, own_groups = warp % 2 * GROUPS;
  load(tile.first_product, 0, stage);
  _Pragma("unroll 1") for (int product = tile.first_product; product < PRODUCTS; ++product) {
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step, stage ^= STAGE_BYTES) {
      copies_wait<0>();
      const bool is_last = step + 1 == steps;
      if (product + is_last < PRODUCTS) load(product + is_last, is_last ? 0 : step + 1, stage ^ STAGE_BYTES);
      const u32 own_pixels = base + stage + lane / 16 * PLANE_BYTES + (own_rows * HALO_WIDTH + lane % 16) * 16;
      const uint4* weights = stages + (stage + FRAMES * FRAME_BYTES) / 16 + own_groups * 32 + lane;
      UNROLL for (int across = 0; across < 3; ++across) {
        u32 rows[ROWS + 2][4];
        UNROLL for (int r = 0; r < ROWS + 2; ++r) {
          const u32 address = own_pixels + (r * HALO_WIDTH + across) * 16;
          load_fragments(rows[r], address);
          if constexpr (!INT8) {
            u32 second[4];
            load_fragments(second, address + FRAME_BYTES);
            UNROLL for (int i = 0; i < 4; ++i) rows[r][i] = Tile::combined(product, rows[r][i], second[i]);
          }
        }
        UNROLL for (int down = 0; down < 3; ++down) {
          UNROLL for (int g = 0; g < GROUPS; ++g) {
            const uint4 both = weights[((3 * across + down) * 2 * GROUPS + g) * 32];
            const u32 b[2][2] = {{both.x, both.y}, {both.z, both.w}};
            UNROLL for (int i = 0; i < 2 * ROWS; ++i) {
              u32* own = sums + (i / 2 * GROUPS + g) * 8 + i % 2 * 4;
              if constexpr (INT8) mma_s8(own, rows[i / 2 + down], b[i % 2], own);
              else mma_half(own, rows[i / 2 + down], b[i % 2], own);
            }
          }
        }
      }
    }
    tile.conclude<4>(product, sums, [&](int i) -> uint4& { return parked[i]; },
                     {own_rows, lane / 4, own_groups * 16 + lane % 4 * 4},
                     [](int vector) { return int3{vector / 2 / GROUPS, vector % 2 * 8, vector / 2 % GROUPS * 16}; });
  }
}
