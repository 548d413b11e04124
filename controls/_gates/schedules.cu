// Right kernels that copy x to y by a roundabout way, one for each of gate 2's schedules. With `is_wrong`, each has a
// race that a GPU wins by itself, since the side that should come second dawdles. Only its own schedule can show that.
#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, float* scratch, int is_wrong)

static __device__ void dawdle() {
    for (const long long start = clock64(); clock64() - start < 60000;) {}
}

// One group of two warps.
KERNEL(reuse_slot) {
    __shared__ volatile float slot;
    if (threadIdx.x == 0) slot = *x;
    __syncthreads();
    if (threadIdx.x == 32) *y = slot;
    if (!is_wrong) __syncthreads();
    if (threadIdx.x >= 32) return;
    dawdle();
    if (threadIdx.x == 0) slot = 0;
}

KERNEL(store_from_all) {
    __shared__ volatile float slot;
    if (threadIdx.x == 0) slot = 0;
    __syncthreads();
    if (threadIdx.x == 0) dawdle(), slot = *x;
    const float value = slot;
    if (threadIdx.x == 0 || (is_wrong && threadIdx.x == 32)) *y = value;
}

// One warp.
KERNEL(shuffle) {
    float value = *x;
    // A constant mask costs no instruction while the lanes are together.
    if (is_wrong) asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xfffffffd;" : "+f"(value));
    else asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xffffffff;" : "+f"(value));
    if (threadIdx.x == 0) *y = value;
}

KERNEL(pass_to_lane) {
    __shared__ volatile float slots[32];
    slots[threadIdx.x] = 0;
    __syncwarp();
    slots[threadIdx.x] = *x;
    if (!is_wrong) __syncwarp();
    const float value = slots[31 - threadIdx.x];
    if (threadIdx.x == 0) *y = value;
}

// Two groups of one thread.
KERNEL(clear_then_fill) {
    if (blockIdx.x == (is_wrong ? 0 : 1)) *y = 0;
    if (blockIdx.x == 0) return;
    dawdle();
    *y = *x;
}

// The same, and the second word of scratch is zero.
KERNEL(hand_over) {
    volatile float* const words = scratch;
    if (blockIdx.x == 0) {
        words[0] = *x;
        if (!is_wrong) __threadfence();
        dawdle();
        words[1] = 1;
    } else {
        for (const long long start = clock64(); !words[1] && clock64() - start < 1ll << 33;) {}
        __threadfence();
        *y = words[0];
    }
}

KERNEL(clear_scratch) { scratch[1] = 0; }

// This and the others take one thread.
KERNEL(read_slot) {
    __shared__ volatile float slots[2];
    slots[0] = slots[1] = *x;
    const float unused = slots[1 + is_wrong];
    *y = slots[0];
}

// The optimiser drops the last store, and the array.
template <int COUNT> static __device__ float through_array(const float* x) {
    float own[4];
#pragma unroll
    for (int i = 0; i < COUNT; i++) own[i] = *x;
    return own[1];
}

KERNEL(write_array) { *y = is_wrong ? through_array<5>(x) : through_array<4>(x); }

KERNEL(read_operand) {
    const float unused = ((const volatile float*)x)[32 * is_wrong];
    *y = *x;
}

#if __CUDA_ARCH__ >= 800
KERNEL(copy_small) {
    __shared__ volatile float slot;
    const unsigned address = __cvta_generic_to_shared((const void*)&slot);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" ::"r"(address), "l"(x));
    dawdle();
    if (!is_wrong) asm volatile("cp.async.wait_group 0;" ::: "memory");
    *y = slot;
}
#endif

#if __CUDA_ARCH__ >= 900
KERNEL(copy_bulk) {
    __shared__ __align__(16) volatile float slots[4];
    __shared__ unsigned long long mbarrier;
    const unsigned address = __cvta_generic_to_shared((const void*)slots), barrier = __cvta_generic_to_shared(&mbarrier);
    *(float4*)scratch = {*x, 0, 0, 0};
    asm volatile(
        "mbarrier.init.shared.b64 [%2], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [%2], 16;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
        ::"r"(address), "l"(scratch), "r"(barrier) : "memory");
    dawdle();
    for (unsigned is_done = is_wrong; !is_done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(is_done) : "r"(barrier) : "memory");
    *y = slots[0];
}

KERNEL(produce) {
    asm volatile("griddepcontrol.launch_dependents;");
    *scratch = *x;
}

KERNEL(consume) {
    if (!is_wrong) asm volatile("griddepcontrol.wait;" ::: "memory");
    dawdle();
    *y = *(volatile float*)scratch;
}
#endif
