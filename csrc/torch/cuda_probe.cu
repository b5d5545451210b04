// Whether the driver can load the CUDA library's kernels. dilconv/_runtime/cuda_library.py asks.
//
// A GPU that is newer than their machine code needs the driver to compile their PTX, which one that
// is older than the toolkit cannot. An empty kernel, built as the others are, stands for them all.
#include <cuda_runtime.h>

namespace {

__global__ void empty_kernel() {}

}  // namespace

// Why it cannot on the current device, or null. Any other error is left for a launch to raise.
extern "C" __attribute__((visibility("default"))) const char* dilconv_cuda_load_failure() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, empty_kernel);
  if (status != cudaSuccess) cudaGetLastError();  // or the next launch would report it
  switch (status) {
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorInsufficientDriver:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidKernelImage:
    case cudaErrorInvalidPtx:
    case cudaErrorJitCompilationDisabled:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return cudaGetErrorString(status);
    default:
      return nullptr;
  }
}
