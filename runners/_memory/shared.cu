#define KERNEL extern "C" __global__ void
#define GLOBAL
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define SHARED_PARAMETER
#define SHARED extern __shared__ volatile unsigned shared[];
// A GPU that falls idle turns to another process, and that clears shared memory. So one group stays for about 60
// microseconds, by when the next launch is queued.
#if defined(__CUDA_ARCH__)
#define LINGER \
    if (blockIdx.x + 1 == gridDim.x && threadIdx.x == 0) \
        for (long long start = clock64(); clock64() - start < 100000;) {}
#endif

#include "shared.h"
