/* A stand-in for libcuda, with just enough for Triton to load a kernel and to launch it. */
#include <stddef.h>
#include <stdint.h>

/* The start of CUDA's CUlaunchConfig. */
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
} Launch;

/* Set from Python. While it is null, a launch does nothing, so that its cost can be timed. */
void (*execute)(size_t function, const Launch *launch, void **parameters);

int cuLaunchKernelEx(const Launch *launch, size_t function, void **parameters, void **extra) {
  if (execute) execute(function, launch, parameters);
  return 0;
}

/* A module and its one function share a serial number. */
int cuModuleLoadData(size_t *module, const void *image) {
  static size_t loaded;
  *module = ++loaded;
  return 0;
}

#define ANSWERS(name, type, value, ...) \
  int name(type *answer, ##__VA_ARGS__) { *answer = value; return 0; }

ANSWERS(cuModuleGetFunction, size_t, module, size_t module)
ANSWERS(cuPointerGetAttribute, uint64_t, pointer, int attribute, uint64_t pointer)
ANSWERS(cuCtxGetCurrent, size_t, 1)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetAttribute, int, 48 << 10) /* Only the shared memory's size matters. */
ANSWERS(cuFuncGetAttribute, int, 1024)       /* Only the most threads in a block matter. */

#define SUCCEEDS(name) int name() { return 0; }

SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

/* Triton links to these, and our kernels never need them. */
#define UNSUPPORTED(name) int name() { return 801; }

UNSUPPORTED(cuCtxGetDevice)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxSetCurrent)
UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuDeviceGetCount)
UNSUPPORTED(cuDevicePrimaryCtxRetain)
UNSUPPORTED(cuDriverGetVersion)
UNSUPPORTED(cuInit)
UNSUPPORTED(cuOccupancyMaxActiveClusters)
UNSUPPORTED(cuPointerGetAttributes)
UNSUPPORTED(cuStreamIsCapturing)
UNSUPPORTED(cuTensorMapEncodeIm2col)
UNSUPPORTED(cuTensorMapEncodeTiled)

int cuGetErrorString(int error, const char **text) {
  *text = "the stand-in driver lacks this function";
  return 0;
}
