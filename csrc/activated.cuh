// What the kernels that make a convolution's input share. It is channels-last for cuDNN, and else PLANAR: in the
// layout of convolution.cuh, and FP16 whatever the frames' type, since a norm has bounded it.
#pragma once
#include "common.cuh"

// A byte of a pixel of this block's frame.
DEVICE u8* activated_at(u8* out, i64 pixels, int pixel_bytes, i64 pixel, int byte) {
  return out + blockIdx.y * pixels * pixel_bytes +
         (PLANAR ? (byte / 32 * pixels + pixel) * 32 + byte % 32 : pixel * pixel_bytes + byte);
}

DEVICE void store_activated(u8* out, i64 pixels, int channels, i64 pixel, int channel, const float* v) {
  *reinterpret_cast<uint4*>(activated_at(out, pixels, 2 * channels, pixel, 2 * channel)) =
      PLANAR ? pack8<Half>(v) : pack8<ELEMENT>(v);
}
