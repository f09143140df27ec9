// Launches the row quantiser through the CUDA runtime, for the shared library. NVRTC never reads this file.
#pragma once
#include <cuda_runtime.h>

#include "quantize.cuh"

template <class E, int ACTIVATION>
__global__ void __launch_bounds__(THREADS) quantize_kernel(const QuantizeArgs a) {
  quantize_row<E, ACTIVATION, NO_MODULATION, ROW_ROUNDS>(a);
}

// Null, or what went wrong.
inline const char* launch_quantize(const void* x, long long row_stride, void* codes, float* scales, int rows, int width,
                                   bool is_half, int activation, int threads, void* stream) {
  void (*const kernels[2][3])(QuantizeArgs) = {
      {quantize_kernel<BFloat, NO_ACTIVATION>, quantize_kernel<BFloat, GELU_TANH>, quantize_kernel<BFloat, SWIGLU>},
      {quantize_kernel<Half, NO_ACTIVATION>, quantize_kernel<Half, GELU_TANH>, quantize_kernel<Half, SWIGLU>},
  };
  const void* kernel = reinterpret_cast<const void*>(kernels[is_half][activation]);
  QuantizeArgs a{};
  a.x = static_cast<const u16*>(x), a.row_stride = row_stride, a.width = width;
  a.codes = static_cast<i8*>(codes), a.scales = scales;
  void* arguments[] = {&a};
  cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
  if (status == cudaSuccess && rows > 0) {
    const int shared_bytes = SHARED_BYTES / THREADS * threads;
    status = cudaLaunchKernel(kernel, rows, threads, arguments, shared_bytes, static_cast<cudaStream_t>(stream));
  }
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or PyTorch's next launch would report it again
  return cudaGetErrorString(status);
}
