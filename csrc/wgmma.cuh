// Hopper's warpgroup matrix instructions. Each multiplies 64 rows by 32 bytes of depth; both operands are K-major.
// Accumulators are plain words, int32 or float32 as the instruction has it, in the layout of mma.sync's fragments:
// word 4 * tile + 2 * r + e of lane l in warp w is row 16 * w + l / 4 + 8 * r, column 8 * tile + 2 * (l % 4) + e.
#pragma once
#include "common.cuh"

// Where a tile lies in this block's shared memory, in units of 16 bytes.
DEVICE u32 tile_address(const void* tile) { return (shared_address(tile) & 0x3ffff) / 16; }

// A swizzled tile, `step` times 32 bytes into its depth.
template <int ROW_BYTES>
DEVICE u64 tile_descriptor(u32 address, int step) {
  constexpr u32 SWIZZLE = ROW_BYTES == 128 ? 1 : 2, EIGHT_ROWS = 8 * ROW_BYTES / 16;
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(address + 2 * step), "n"(SWIZZLE << 30 | EIGHT_ROWS));
  return descriptor;
}

// A tile with no swizzle: two planes of 16 bytes of depth, in which eight rows are contiguous.
template <int PLANE_STRIDE, int EIGHT_ROWS_STRIDE>
DEVICE u64 plane_descriptor(u32 address) {
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor)
      : "r"(address + (PLANE_STRIDE / 16 << 16)), "n"(EIGHT_ROWS_STRIDE / 16));
  return descriptor;
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

#define FOUR(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define SIXTEEN(c, i) FOUR(c, i), FOUR(c, i + 4), FOUR(c, i + 8), FOUR(c, i + 12)
#define WORDS_16(c) SIXTEEN(c, 0)
#define WORDS_32(c) WORDS_16(c), SIXTEEN(c, 16)
#define WORDS_36(c) WORDS_32(c), FOUR(c, 32)
#define WORDS_48(c) WORDS_32(c), SIXTEEN(c, 32)
#define WORDS_64(c) WORDS_48(c), SIXTEEN(c, 48)
#define WORDS_68(c) WORDS_64(c), FOUR(c, 64)
#define WORDS_128(c) WORDS_64(c), SIXTEEN(c, 64), SIXTEEN(c, 80), SIXTEEN(c, 96), SIXTEEN(c, 112)
#define TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TEXT_32 TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TEXT_36 TEXT_32 ", %32, %33, %34, %35"
#define TEXT_48 TEXT_36 ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TEXT_64 TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TEXT_68 TEXT_64 ", %64, %65, %66, %67"
#define TEXT_128 TEXT_68 \
  ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83" \
  ", %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115" \
  ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The inputs are numbered after the accumulators, so each shape spells them out.
#define WGMMA(shape, words, kind, add, inputs, ...)                                                       \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64" shape " {" \
               TEXT_##words "}, " inputs ";}" : WORDS_##words(kind) : __VA_ARGS__)
#define FROM_SHARED "l"(a), "l"(b), "r"(int(add))
#define FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add))

// d = a * b + (add ? d : 0), over COLUMNS columns.
template <int COLUMNS>
DEVICE void wgmma_s8(u32* d, u64 a, u64 b, bool add) {
  static_assert(COLUMNS == 32 || COLUMNS == 96 || COLUMNS == 128 || COLUMNS == 256, "no such shape");
  if constexpr (COLUMNS == 32) WGMMA("n32k32.s32.s8.s8", 16, "+r", "%18", "%16, %17, add", FROM_SHARED);
  else if constexpr (COLUMNS == 96) WGMMA("n96k32.s32.s8.s8", 48, "+r", "%50", "%48, %49, add", FROM_SHARED);
  else if constexpr (COLUMNS == 128) WGMMA("n128k32.s32.s8.s8", 64, "+r", "%66", "%64, %65, add", FROM_SHARED);
  else WGMMA("n256k32.s32.s8.s8", 128, "+r", "%130", "%128, %129, add", FROM_SHARED);
}

// d = tile * tile, over 128 columns, for 128 bytes of E5M2 that repeat all over the tile.
DEVICE void wgmma_square(u32* d, const void* pattern) {
  const u64 a = tile_address(pattern), b = a;  // no swizzle, and strides of zero
  const bool add = false;
  WGMMA("n128k32.f32.e5m2.e5m2", 64, "+r", "%66", "%64, %65, add, 1, 1", FROM_SHARED);
}

template <int COLUMNS>
DEVICE void wgmma_half(u32* d, u64 a, u64 b, bool add) {
  static_assert(COLUMNS == 32 || COLUMNS == 96 || COLUMNS == 128, "no such shape");
  if constexpr (COLUMNS == 32) WGMMA("n32k16.f32.f16.f16", 16, "+r", "%18", "%16, %17, add, 1, 1, 0, 0", FROM_SHARED);
  else if constexpr (COLUMNS == 96)
    WGMMA("n96k16.f32.f16.f16", 48, "+r", "%50", "%48, %49, add, 1, 1, 0, 0", FROM_SHARED);
  else WGMMA("n128k16.f32.f16.f16", 64, "+r", "%66", "%64, %65, add, 1, 1, 0, 0", FROM_SHARED);
}

template <class E>
DEVICE void wgmma_16bit(u32* d, u64 a, u64 b, bool add) {
  if constexpr (E::IS_HALF) WGMMA("n256k16.f32.f16.f16", 128, "+r", "%130", "%128, %129, add, 1, 1, 0, 0", FROM_SHARED);
  else WGMMA("n256k16.f32.bf16.bf16", 128, "+r", "%130", "%128, %129, add, 1, 1, 0, 0", FROM_SHARED);
}

template <int COLUMNS>
DEVICE void wgmma_u8_s8(u32* d, const u32* a, u64 b, bool add) {
  static_assert(COLUMNS == 64 || COLUMNS == 128, "no such shape");
  if constexpr (COLUMNS == 64) WGMMA("n64k32.s32.u8.s8", 32, "+r", "%37", "{%32, %33, %34, %35}, %36, add", FROM_REGISTERS);
  else WGMMA("n128k32.s32.u8.s8", 64, "+r", "%69", "{%64, %65, %66, %67}, %68, add", FROM_REGISTERS);
}

template <int COLUMNS>
DEVICE void wgmma_fp8(float* d, const u32* a, u64 b, bool add) {
  static_assert(COLUMNS == 72 || COLUMNS == 136, "no such shape");
  if constexpr (COLUMNS == 72)
    WGMMA("n72k32.f32.e4m3.e4m3", 36, "+f", "%41", "{%36, %37, %38, %39}, %40, add, 1, 1", FROM_REGISTERS);
  else WGMMA("n136k32.f32.e4m3.e4m3", 68, "+f", "%73", "{%68, %69, %70, %71}, %72, add, 1, 1", FROM_REGISTERS);
}
