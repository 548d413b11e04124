// The controls' dialect for CUDA. It includes no toolkit header, so each control compiles in a moment.
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__
#define GLOBAL
#define GROUP ((int)blockIdx.x)
#define THREAD ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define DYNAMIC_SHARED_PARAMETER
#define DYNAMIC_SHARED extern __shared__ float shared[];
#define as_uint __float_as_uint
#define as_float __uint_as_float

FUNCTION float through_f16(float value) {
    asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(value));
    return value;
}

FUNCTION void add_atomically(float* total, float term) { atomicAdd(total, term); }

#include "subjects.h"
