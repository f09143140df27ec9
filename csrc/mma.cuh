// The warp-level matrix instructions and asynchronous copies of sm80 and later.
// An mma multiplies 16 rows by 8 columns over 32 bytes of depth. Accumulators are plain words, as in wgmma.cuh.
#pragma once
#include "common.cuh"

DEVICE void copy16_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void copy16_async_or_zeros(u32 to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

DEVICE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Also a barrier, so that every thread sees every thread's copies.
template <int STILL_RUNNING>
DEVICE void copies_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
  __syncthreads();
}

DEVICE void load_fragments(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// This lane's offset for loading the first 32 bytes of a swizzled tile's first 16 rows, as one A fragment or as two
// B fragments. Add 16 * ROW_BYTES for the next rows, and XOR with 32 * step for a later step of the depth.
template <int ROW_BYTES>
DEVICE u32 a_fragment_offset() {
  return swizzled<ROW_BYTES>(threadIdx.x & 15, threadIdx.x & 16);
}

template <int ROW_BYTES>
DEVICE u32 b_fragment_offset() {
  return swizzled<ROW_BYTES>((threadIdx.x & 7) | (threadIdx.x & 16) >> 1, (threadIdx.x & 8) << 1);
}

// d = a * b + c
#define MMA(name, shape)                                                                                         \
  DEVICE void name(u32* d, const u32* a, const u32* b, const u32* c) {                                           \
    asm volatile("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c[0]), "r"(c[1]),       \
                   "r"(c[2]), "r"(c[3]));                                                                        \
  }
MMA(mma_s8, "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_u8_s8, "m16n8k32.row.col.s32.u8.s8.s32")
MMA(mma_half, "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_bfloat, "m16n8k16.row.col.f32.bf16.bf16.f32")
