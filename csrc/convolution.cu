// A causal 3 x 3 x 3 convolution of channels-last frames on mma.sync, in 16 bits or INT8.
// Around a frame are zeros, unless it comes with a border of one pixel.
//
// A block takes TILE_ROWS x 16 pixels of one frame, and TILE_OUTPUTS channels. A step is 32 bytes of one frame's input
// channels. It loads the tile with its halo once for all nine taps, which a GEMM would load nine times: that is what
// holds cuDNN back where channels are few. A warp takes ROWS rows and half of the outputs.
#include "mma.cuh"

constexpr int TILE_ROWS = 4 * ROWS, GROUPS = TILE_OUTPUTS / 32;  // a group is 16 outputs
constexpr int HALO_WIDTH = 18, PIXELS = (TILE_ROWS + 2) * HALO_WIDTH;
// Each 16 bytes of depth have a plane of their own, so any eight neighbouring pixels cover all banks.
constexpr int PLANE_BYTES = (PIXELS * 16 + 127) / 128 * 128 + 64, WEIGHT_BYTES = 9 * TILE_OUTPUTS * 32;
constexpr int STAGE_BYTES = 2 * PLANE_BYTES + WEIGHT_BYTES, PIECES = (2 * PIXELS + THREADS - 1) / THREADS;
static_assert(THREADS == 256 && 2 * STAGE_BYTES <= SHARED_BYTES, "four warps down, two across, and two stages");

struct ConvolutionArgs {
  const u8 *x, *history;  // the frames before x's; those before them are zeros
  i64 history_frames, height, width, border, pixel_bytes;  // the size is the output's
  // [tiles, 3 frames, steps, 3 columns, 3 rows, groups, 32 lanes]: each lane's two B fragments. A group's outputs are
  // in an order that leaves each lane four neighbours.
  const uint4* weights;
  const float* scales;  // for INT8
  u16* out;
  i64 outputs;  // a multiple of 4
};

DEVICE void multiply(u32* sums, const u32* a, const u32* b) {
  if constexpr (INT8) mma_s8(sums, a, b, sums);
  else if constexpr (ELEMENT::IS_HALF) mma_half(sums, a, b, sums);
  else mma_bfloat(sums, a, b, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS) convolution(const ConvolutionArgs a) {
  extern __shared__ uint4 stages[];
  const int height = a.height, width = a.width, frame = blockIdx.z, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int tiles = (int(a.outputs) + TILE_OUTPUTS - 1) / TILE_OUTPUTS, tile = blockIdx.x % tiles;
  const int top = blockIdx.y * TILE_ROWS, left = blockIdx.x / tiles * 16;
  const int steps_a_frame = a.pixel_bytes / 32, first_tap = max(0, 2 - frame - int(a.history_frames));
  const int border = a.border, input_height = height + 2 * border, input_width = width + 2 * border;
  const u32 base = shared_address(stages);

  // The same pieces lie outside the frame in every step, so they are cleared once.
  int pixels[PIECES];
  UNROLL for (int i = 0; i < PIECES; ++i) {
    const int place = (threadIdx.x + i * THREADS) / 2, row = top + place / HALO_WIDTH - 1 + border;
    const int column = left + place % HALO_WIDTH - 1 + border;
    const bool inside = place < PIXELS && row >= 0 && row < input_height && column >= 0 && column < input_width;
    pixels[i] = inside ? row * input_width + column : -1;
    uint4* piece = stages + lane % 2 * (PLANE_BYTES / 16) + place;
    if (place < PIXELS && !inside) piece[0] = piece[STAGE_BYTES / 16] = uint4{};
  }
  const auto load = [&](int step) {
    const int source = frame + step / steps_a_frame - 2;
    const i64 frame_bytes = input_height * input_width * a.pixel_bytes;
    const u8* x = source < 0 ? a.history + (a.history_frames + source) * frame_bytes : a.x + source * frame_bytes;
    x += step % steps_a_frame * 32 + lane % 2 * 16;
    const u32 stage = base + step % 2 * STAGE_BYTES;
    UNROLL for (int i = 0; i < PIECES; ++i) {
      const u32 to = stage + lane % 2 * PLANE_BYTES + (threadIdx.x + i * THREADS) / 2 * 16;
      if (pixels[i] >= 0) copy16_async(to, x + pixels[i] * a.pixel_bytes);
    }
    const uint4* weights = a.weights + i64(tile * 3 * steps_a_frame + step) * (WEIGHT_BYTES / 16);
    UNROLL for (int first = 0; first < WEIGHT_BYTES / 16; first += THREADS) {
      const int piece = first + threadIdx.x;
      if (piece < WEIGHT_BYTES / 16) copy16_async(stage + 2 * PLANE_BYTES + 16 * piece, weights + piece);
    }
    copies_commit();
  };

  u32 sums[ROWS][GROUPS][2][4] = {};
  const int own_rows = warp / 2 * ROWS, own_groups = warp % 2 * GROUPS;
  load(first_tap * steps_a_frame);
  _Pragma("unroll 1") for (int step = first_tap * steps_a_frame; step < 3 * steps_a_frame; ++step) {
    copies_wait<0>();
    if (step + 1 < 3 * steps_a_frame) load(step + 1);
    const u32 stage = step % 2 * STAGE_BYTES;
    const u32 own_pixels = base + stage + lane / 16 * PLANE_BYTES + (own_rows * HALO_WIDTH + lane % 16) * 16;
    const uint4* weights = stages + (stage + 2 * PLANE_BYTES) / 16 + own_groups * 32 + lane;
    UNROLL for (int across = 0; across < 3; ++across) {
      u32 rows[ROWS + 2][4];
      UNROLL for (int r = 0; r < ROWS + 2; ++r) load_fragments(rows[r], own_pixels + (r * HALO_WIDTH + across) * 16);
      UNROLL for (int down = 0; down < 3; ++down) {
        UNROLL for (int g = 0; g < GROUPS; ++g) {
          const uint4 both = weights[((3 * across + down) * 2 * GROUPS + g) * 32];
          const u32 b[2][2] = {{both.x, both.y}, {both.z, both.w}};
          UNROLL for (int r = 0; r < ROWS; ++r) {
            UNROLL for (int n = 0; n < 2; ++n) multiply(sums[r][g][n], rows[r + down], b[n]);
          }
        }
      }
    }
  }

  UNROLL for (int g = 0; g < GROUPS; ++g) {
    const int output = tile * TILE_OUTPUTS + (own_groups + g) * 16 + lane % 4 * 4;
    if (output >= a.outputs) continue;
    const float4 scales = INT8 ? __ldg(reinterpret_cast<const float4*>(a.scales + output)) : float4{};
    const auto value = [](u32 sum, float scale) { return INT8 ? float(int(sum)) * scale : __uint_as_float(sum); };
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = top + own_rows + r, column = left + lane / 4 + 8 * half;
        const u32 *low = sums[r][g][0] + 2 * half, *high = sums[r][g][1] + 2 * half;
        const uint2 four = {ELEMENT::pack(value(low[0], scales.x), value(low[1], scales.y)),
                            ELEMENT::pack(value(high[0], scales.z), value(high[1], scales.w))};
        if (row < height && column < width)
          *reinterpret_cast<uint2*>(a.out + ((frame * a.height + row) * width + column) * a.outputs + output) = four;
      }
    }
  }
}
