/* As much of libcuda as Triton's driver links against. Loads and launches are handed to Python. */
#include <stdint.h>

enum { SUCCESS = 0, MAX_THREADS_PER_BLOCK = 0, SHARED_BYTES = 48 * 1024 };

int (*on_load)(void **module, const void *cubin);
int (*on_launch)(const void *config, void *function, void **arguments);

int cuModuleLoadData(void **module, const void *cubin) { return on_load(module, cubin); }

int cuLaunchKernelEx(const void *config, void *function, void **arguments, void **extra) {
    return on_launch(config, function, arguments);
}

#define ANSWER(name, parameters, statement) int name parameters { statement; return SUCCESS; }

/* A module has one kernel, so its handle serves for both. */
ANSWER(cuModuleGetFunction, (void **function, void *module), *function = module)
ANSWER(cuPointerGetAttribute, (uint64_t *on_device, int attribute, uint64_t address), *on_device = address)
ANSWER(cuFuncGetAttribute, (int *value, int attribute), *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0)
/* Of a device's attributes, only the size of its shared memory is ever used. */
ANSWER(cuDeviceGetAttribute, (int *value), *value = SHARED_BYTES)
ANSWER(cuDeviceGet, (int *device), *device = 0)
ANSWER(cuCtxGetDevice, (int *device), *device = 0)
ANSWER(cuCtxGetCurrent, (void **context), *context = context)
ANSWER(cuDriverGetVersion, (int *version), *version = 13000)
ANSWER(cuGetErrorString, (int error, const char **text), *text = "the mock GPU failed; its traceback is above")

#define IGNORE(name) ANSWER(name, (void), )

IGNORE(cuInit)
IGNORE(cuCtxGetLimit)
IGNORE(cuCtxSetLimit)
IGNORE(cuCtxSetCurrent)
IGNORE(cuDevicePrimaryCtxRetain)
IGNORE(cuFuncSetAttribute)
IGNORE(cuFuncSetCacheConfig)
IGNORE(cuModuleUnload)
IGNORE(cuOccupancyMaxActiveClusters)
IGNORE(cuStreamIsCapturing)
IGNORE(cuTensorMapEncodeIm2col)
IGNORE(cuTensorMapEncodeTiled)
