// The row quantiser as a shared library, for a PyTorch without a usable NVRTC. It is opened with ctypes, so it needs
// neither Python's nor PyTorch's headers. Each entry point returns null, or what went wrong.
#include "export.h"
#include "quantize_launch.cuh"

// Launches nothing, but fails if the driver cannot run this build on the current device.
THYME_EXPORT const char* thyme_check() {
  return launch_quantize(nullptr, 0, nullptr, nullptr, 0, 0, false, 0, 0, nullptr);
}

THYME_EXPORT const char* thyme_quantize(const void* x, long long row_stride, void* codes, float* scales, int rows,
                                        int width, bool is_half, int activation, int threads, void* stream) {
  return launch_quantize(x, row_stride, codes, scales, rows, width, is_half, activation, threads, stream);
}
