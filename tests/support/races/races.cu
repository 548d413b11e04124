// Sums of rows, each by another way of working together. All are right, and each `if (RIGHT)` is needed for that.
// They are for sm_90a.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, float* parts, int* counts, int n)
#define T ((int)threadIdx.x)
#define ROW ((int)blockIdx.y)
#define PART ((int)blockIdx.x)
#define PARTS ((int)gridDim.x)

__device__ float at(const float* x, int n, int i) { return i < n ? x[(size_t)ROW * n + i] : 0; }
__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ float own_sum(const float* x, int n) {
    float sum = 0;
    for (int i = PART * blockDim.x + T; i < n; i += PARTS * blockDim.x) sum += at(x, n, i);
    return sum;
}

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

template <bool IS_SAFE_TO_REPEAT = true> __device__ float block_sum(float value) {
    __shared__ float slots[32];
    value = warp_sum(value);
    if (T % 32 == 0) slots[T / 32] = value;
    __syncthreads();
    value = warp_sum(T % 32 < blockDim.x / 32 ? slots[T % 32] : 0);
    if (IS_SAFE_TO_REPEAT) __syncthreads();
    return value;
}

KERNEL(clear) { counts[ROW] = 0; }
KERNEL(clear_both) { counts[ROW] = parts[ROW] = 0; }

// ---- Warps ----

// The last step needs no barrier behind it, as long as only its own thread stores the result.
KERNEL(result_of_every_thread) {
    __shared__ float sums[128];
    sums[T] = own_sum(x, n);
    for (int step = 64; step; step /= 2) {
        __syncthreads();
        if (T < step) sums[T] += sums[T + step];
    }
    if (T == 0 || !RIGHT) y[ROW] = sums[0];
}

KERNEL(lane_outside_its_mask) {
    float sum = block_sum(own_sum(x, n));
    sum = __shfl_sync(RIGHT ? ~0u : ~2u, sum, 0);
    if (T == 0) y[ROW] = sum;
}

// Each half of a warp has a mask of its own.
KERNEL(halves_with_masks) {
    float sum = own_sum(x, n);
    for (int step = 8; step; step /= 2) sum += __shfl_xor_sync(0xffffu << (T & 16), sum, step);
    sum = block_sum(T % 16 ? 0 : sum);
    if (T == 0) y[ROW] = sum;
}

// In registers, it does not matter that the vector would be misaligned in memory.
KERNEL(private_array_as_vectors) {
    float loaded[5], sum = 0;
    for (int start = 4 * T; start < n; start += 4 * blockDim.x) {
        *(float4*)(loaded + 1) = *(const float4*)(x + ROW * n + start);
#pragma unroll
        for (int i = 1; i < 5; i++) sum += loaded[i];
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

// The arrays live in registers, so the optimiser drops the stray store.
KERNEL(past_a_private_array) {
    float parts_of_four[4] = {}, loaded[4];
    for (int start = 4 * T; start < n; start += 4 * blockDim.x) {
#pragma unroll
        for (int i = 0; i < 4 + !RIGHT; i++) loaded[i] = at(x, n, start + i);
#pragma unroll
        for (int i = 0; i < 4; i++) parts_of_four[i] += loaded[i];
    }
    const float sum = block_sum(parts_of_four[0] + parts_of_four[1] + parts_of_four[2] + parts_of_four[3]);
    if (T == 0) y[ROW] = sum;
}

KERNEL(slots_reused) {
    const float first = block_sum<RIGHT>(own_sum(x, n) * 0.5f), second = block_sum<RIGHT>(own_sum(x, n) * 0.25f);
    if (T == blockDim.x - 1) y[ROW] = first + 2 * second;
}

KERNEL(tile_reused_in_loop) {
    __shared__ float tile[128];
    float sum = 0;
    for (int start = 0; start < n; start += 128) {
        tile[T] = at(x, n, start + T);
        __syncthreads();
        sum += tile[127 - T];
        if (RIGHT) __syncthreads();
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

// Only the two halves of the block race, and so warps that are both even or both odd.
KERNEL(halves_race) {
    __shared__ float tile[256];
    float sum = own_sum(x, n);
    tile[T] = sum;
    __syncthreads();
    sum = tile[T ^ 128];
    if (RIGHT) __syncthreads();
    tile[T] = at(x, n, T) * 0;
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum + tile[0];
}

KERNEL(counters_cleared) {
    __shared__ int count;
    if (T == 0) count = 0;
    if (RIGHT) __syncthreads();
    const float sum = own_sum(x, n);
    if (sum == sum) atomicAdd(&count, 1);
    const float total = block_sum(sum);
    if (T == 0) y[ROW] = total * (count / (float)blockDim.x);
}

__device__ __noinline__ float called_sum(float value, float* slots) {
    value = warp_sum(value);
    if (T % 32 == 0) slots[T / 32] = value;
    __syncthreads();
    value = slots[0] + slots[1] + slots[2] + slots[3];
    if (RIGHT) __syncthreads();
    return value;
}

KERNEL(reused_in_a_function) {
    __shared__ float slots[4];
    const float first = called_sum(own_sum(x, n) * 0.5f, slots), second = called_sum(own_sum(x, n) * 0.25f, slots);
    if (T == 127) y[ROW] = first + 2 * second;
}

KERNEL(reused_around_an_mbarrier) {
    __shared__ float tile[128];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (T == 0) init(&barrier, 128);
    __syncthreads();
    float sum = 0;
    for (int start = 0; start < n; start += 128) {
        tile[T] = at(x, n, start + T);
        barrier.arrive_and_wait();
        sum += tile[127 - T];
        if (RIGHT) barrier.arrive_and_wait();
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

// Instructions that a whole warp must reach, right behind accesses at which its lanes part. It sums in 16 bits.
KERNEL(matrix_tile_reused) {
    __shared__ __align__(16) unsigned short tile[128];
    float sums[4] = {};
    for (int start = 0; start < n; start += 128) {
        tile[T] = __float_as_uint(at(x, n, start + T)) >> 16;
        __syncthreads();
        unsigned a, b, ones = ((volatile unsigned short*)tile)[127 - T] * 0 + 0x3f803f80;
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(a), "=r"(b) : "r"(shared_address(tile + 8 * (T % 32))) : "memory");
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a), "r"(b), "r"(ones));
        if (RIGHT) __syncthreads();
    }
    const float sum = block_sum(sums[0] + sums[2]) / 16;
    if (T == 0) y[ROW] = sum;
}

// ---- Lanes ----

KERNEL(warp_tail) {
    __shared__ volatile float part[64];
    part[T] = own_sum(x, n);
    __syncthreads();
    if (T >= 32) return;
#pragma unroll
    for (int step = 32; step; step /= 2) {
        const float sum = part[T] + part[T + step];
        if (RIGHT) __syncwarp();
        part[T] = sum;
        if (RIGHT) __syncwarp();
    }
    if (T == 0) y[ROW] = part[0];
}

KERNEL(warp_tile_reused) {
    __shared__ float tiles[4][32];
    float sum = 0;
    for (int start = 0; start < n; start += 128) {
        tiles[T / 32][T % 32] = at(x, n, start + T);
        __syncwarp();
        sum += tiles[T / 32][31 - T % 32];
        if (RIGHT) __syncwarp();
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

KERNEL(lane_broadcast) {
    __shared__ volatile float total;
    const float sum = warp_sum(own_sum(x, n));
    if (T == 0) total = sum;
    if (RIGHT) __syncwarp();
    if (T == 31) y[ROW] = total;
}

KERNEL(active_lanes) {
    float sum = own_sum(x, n);
    __syncwarp();
    const unsigned lanes = RIGHT ? ~0u : __activemask();
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(lanes, sum, step);
    if (T == 0) y[ROW] = sum;
}

// ---- Blocks ----

// The sums are in fixed point, so their order does not show.
__device__ int fixed(float value) { return __float2int_rn(fminf(fmaxf(value, -1e3f), 1e3f) * 1024); }

KERNEL(cleared_by_first_block) {
    if (!RIGHT && PART == 0 && T == 0) counts[ROW] = 0;
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) atomicAdd(counts + ROW, fixed(sum));
}

KERNEL(from_fixed) { y[ROW] = counts[ROW] / 1024.0f; }

__device__ void add_parts(float* y, const volatile float* parts) {
    float sum = 0;
    for (int part = 0; part < PARTS; part++) sum += parts[ROW * PARTS + part];
    y[ROW] = sum;
}

KERNEL(grid_not_awaited) {
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) parts[ROW * PARTS + PART] = sum;
    if (RIGHT) cg::this_grid().sync();
    else __nanosleep(20000);
    if (PART == PARTS - 1 && T == 0) add_parts(y, parts);
}

// ---- Fences ----

KERNEL(ticket) {
    __shared__ bool is_last;
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) {
        parts[ROW * PARTS + PART] = sum;
        if (RIGHT) __threadfence();
        is_last = atomicAdd(counts + ROW, 1) == PARTS - 1;
    }
    __syncthreads();
    if (is_last && T == 0) {
        __threadfence();
        add_parts(y, parts);
    }
}

// One thread's fence covers the store of another, behind a barrier.
KERNEL(ticket_of_block_scope) {
    __shared__ bool is_last;
    const float sum = block_sum(own_sum(x, n));
    if (T == 100) parts[ROW * PARTS + PART] = sum;
    __syncthreads();
    if (T == 0) {
        RIGHT ? __threadfence() : __threadfence_block();
        is_last = atomicAdd(counts + ROW, 1) == PARTS - 1;
    }
    __syncthreads();
    if (is_last && T == 0) add_parts(y, parts);
}

KERNEL(fence_behind_ticket) {
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    parts[ROW * PARTS + PART] = sum;
    if (RIGHT) __threadfence();
    const bool is_last = atomicAdd(counts + ROW, 1) == PARTS - 1;
    __threadfence();
    if (is_last) add_parts(y, parts);
}

KERNEL(ticket_before_barrier) {
    const float sum = block_sum(own_sum(x, n));
    if (T == 100) parts[ROW * PARTS + PART] = sum;
    __threadfence();
    if (RIGHT) __syncthreads();
    if (T != 0) return;
    __nanosleep(2000);
    if (atomicAdd(counts + ROW, 1) == PARTS - 1) add_parts(y, parts);
}

// One thread fences for the other warps' stores, which only a barrier makes right.
KERNEL(fence_before_barrier) {
    __shared__ bool is_last;
    float sum = warp_sum(own_sum(x, n));
    if (T % 32 == 0) parts[ROW * 16 + PART * 4 + T / 32] = sum;
    if (RIGHT) __syncthreads();
    if (T == 0) __threadfence(), is_last = atomicAdd(counts + ROW, 1) == PARTS - 1;
    __syncthreads();
    if (!is_last || T >= 32) return;
    sum = warp_sum(T < 16 ? __ldcg(parts + ROW * 16 + T) : 0);
    if (T == 0) y[ROW] = sum;
}

KERNEL(turns) {
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    cuda::atomic_ref<int, cuda::thread_scope_device> turn(counts[ROW]);
    for (const long long start = clock64(); turn.load(cuda::memory_order_acquire) != PART && clock64() - start < 1ll << 32;) {}
    y[ROW] = PART ? y[ROW] + sum : sum;
    turn.store(PART + 1, RIGHT ? cuda::memory_order_release : cuda::memory_order_relaxed);
}

// Each block's part changes in every round, and only the last round can lack its fence.
KERNEL(parts_in_rounds) {
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    cuda::atomic_ref<int, cuda::thread_scope_device> arrived(counts[ROW]);
    const auto meet = [&](int meeting, bool is_fenced) {
        if (is_fenced) __threadfence();
        atomicAdd(counts + ROW, 1);
        const long long start = clock64();
        while (arrived.load(cuda::memory_order_acquire) < meeting * PARTS && clock64() - start < 1ll << 32) {}
    };
    float total = 0;
#pragma unroll 1
    for (int round = 1; round <= 4; round++) {
        parts[ROW * PARTS + PART] = sum * round / 10;
        meet(2 * round - 1, RIGHT || round < 4);
        for (int part = 0; part < PARTS; part++) total += parts[ROW * PARTS + part];
        meet(2 * round, true);
    }
    if (PART == 0) y[ROW] = total;
}

__device__ int tickets[4096];

KERNEL(ticket_in_a_variable) {
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    parts[ROW * PARTS + PART] = sum;
    if (RIGHT) __threadfence();
    if (atomicInc((unsigned*)tickets + ROW, PARTS - 1) == PARTS - 1) add_parts(y, parts);
}

KERNEL(ticket_behind_an_atomic) {
    int* const total = (int*)parts + ROW;
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    atomicAdd(total, fixed(sum));
    if (RIGHT) __threadfence();
    if (atomicAdd(counts + ROW, 1) == PARTS - 1) y[ROW] = *(volatile int*)total / 1024.0f;
}

// Each thread hands over two bytes, and the last block reads sixteen at a time.
KERNEL(ticket_for_vectors) {
    __shared__ bool is_last;
    unsigned short* const halves = (unsigned short*)parts + ROW * PARTS * 128;
    halves[PART * 128 + T] = __float_as_uint(own_sum(x, n)) >> 16;
    if (RIGHT) __threadfence();
    __syncthreads();
    if (T == 0) is_last = atomicAdd(counts + ROW, 1) == PARTS - 1;
    __syncthreads();
    if (!is_last) return;
    const uint4 words = T < PARTS * 16 ? __ldcg((const uint4*)halves + T) : uint4{};
    const auto both = [](unsigned word) { return __uint_as_float(word << 16) + __uint_as_float(word >> 16 << 16); };
    const float sum = block_sum(both(words.x) + both(words.y) + both(words.z) + both(words.w));
    if (T == 0) y[ROW] = sum;
}

// ---- Bounds ----

KERNEL(past_a_static_array) {
    __shared__ float tile[128], other[128];
    tile[T] = own_sum(x, n), other[T] = n;
    __syncthreads();
    const float next = !RIGHT || T < 127 ? ((volatile float*)tile)[T + 1] : 0;
    const float sum = block_sum((T < 127 ? next : tile[0]) + (other[127 - T] - n));
    if (T == 0) y[ROW] = sum;
}

// The pointer may be to global memory too, so the compiler leaves it generic.
__device__ __noinline__ float neighbour(const volatile float* tile) { return !RIGHT || T < 127 ? tile[T + 9] : 0; }

KERNEL(past_an_array_in_a_function) {
    __shared__ float tile[136];
    tile[T + 8] = own_sum(x, n);
    __syncthreads();
    const float next = neighbour(n ? tile : parts), sum = warp_sum(T < 127 ? next : tile[8]);
    if (T % 32 == 0) parts[ROW * 4 + T / 32] = sum;
    __syncthreads();
    if (T == 0) y[ROW] = parts[ROW * 4] + parts[ROW * 4 + 1] + parts[ROW * 4 + 2] + parts[ROW * 4 + 3];
}

KERNEL(before_swapped_buffers) {
    __shared__ float first[128], second[128];
    volatile float *from = first, *to = second;
    from[T] = own_sum(x, n);
#pragma unroll 1
    for (int step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        const float before = !RIGHT || T >= step ? from[T - step] : 0;
        to[T] = from[T] + (T >= step ? before : 0);
        volatile float* const next = from;
        from = to, to = next;
    }
    if (T == 127) y[ROW] = from[T];
}

// It loads the next tile ahead, also after the last.
KERNEL(past_an_operand) {
    const volatile float* const row = x + (size_t)ROW * n;
    float sum = 0, next = T < n ? row[T] : 0;
    for (int i = T; i < n; i += 128) {
        sum += next;
        if (!RIGHT || i + 128 < n) next = row[i + 128];
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

// It is launched with 500 bytes.
KERNEL(past_the_launchs_size) {
    extern __shared__ float tile[];
    const float sum = own_sum(x, n);
    if (!RIGHT || T < 125) tile[T] = sum;
    __syncthreads();
    const float total = block_sum(T < 125 ? tile[124 - T] : sum);
    if (T == 0) y[ROW] = total;
}

// ---- Copies ----

KERNEL(one_copy_too_many_pending) {
    __shared__ float tiles[3][128];
    const auto fetch = [&](int tile) {
        const int i = tile * 128 + T;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.commit_group;" ::"r"(shared_address(&tiles[tile % 3][T])),
                     "l"(x + (size_t)ROW * n + min(i, n - 1)), "r"(i < n ? 4 : 0) : "memory");
    };
    fetch(0), fetch(1);
    float sum = 0;
    for (int tile = 0; tile * 128 < n; tile++) {
        __nanosleep(3000);
        asm volatile("cp.async.wait_group %0;" ::"n"(RIGHT ? 1 : 2) : "memory");
        __syncthreads();
        fetch(tile + 2);
        sum += tiles[tile % 3][127 - T];
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

KERNEL(group_copy) {
    __shared__ __align__(16) float tile[128];
    const auto block = cg::this_thread_block();
    float sum = 0;
    for (int start = 0; start < n; start += 128) {
        cg::memcpy_async(block, tile, x + (size_t)ROW * n + start, cuda::aligned_size_t<16>(4 * min(128, n - start)));
        __nanosleep(5000);
        if (RIGHT) cg::wait(block);
        else block.sync();
        sum += start + T < n ? tile[T] : 0;
        block.sync();
    }
    sum = cg::reduce(cg::tiled_partition<32>(block), sum, cg::plus<float>());
    sum = block_sum(T % 32 ? 0 : sum);
    if (T == 0) y[ROW] = sum;
}

// On Hopper this is a bulk copy.
KERNEL(copy_with_an_mbarrier) {
    __shared__ __align__(16) float tile[128];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (T == 0) init(&barrier, 128);
    __syncthreads();
    float sum = 0;
    for (int start = 0; start < n; start += 128) {
        const cuda::aligned_size_t<16> nbytes(4 * min(128, n - start));
        cuda::memcpy_async(cg::this_thread_block(), tile, x + (size_t)ROW * n + start, nbytes, barrier);
        __nanosleep(5000);
        if (RIGHT) barrier.arrive_and_wait();
        sum += start + T < n ? ((volatile float*)tile)[T] : 0;
        if (!RIGHT) barrier.arrive_and_wait();
        __syncthreads();
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

KERNEL(pipeline) {
    __shared__ float tiles[2][128];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    auto pipe = cuda::make_pipeline(cg::this_thread_block(), &state);
    const auto fetch = [&](int tile) {
        pipe.producer_acquire();
        cuda::memcpy_async(&tiles[tile % 2][T], x + (size_t)ROW * n + min(tile * 128 + T, n - 1), cuda::aligned_size_t<4>(4), pipe);
        pipe.producer_commit();
    };
    fetch(0);
    float sum = 0;
    for (int tile = 0; tile * 128 < n; tile++) {
        if (tile * 128 + 128 < n) fetch(tile + 1);
        pipe.consumer_wait();
        if (!RIGHT) pipe.consumer_release();
        sum += tile * 128 + 127 - T < n ? tiles[tile % 2][127 - T] : 0;
        if (RIGHT) pipe.consumer_release();
    }
    sum = block_sum(sum);
    if (T == 0) y[ROW] = sum;
}

KERNEL(bulk_store) {
    __shared__ __align__(16) float tile[4];
    const float sum = block_sum(own_sum(x, n));
    if (T != 0) return;
    *(float4*)tile = {sum, 0, 0, 0};
    asm volatile("fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16; cp.async.bulk.commit_group;"
                 ::"l"(parts + 4 * ROW), "r"(shared_address(tile)) : "memory");
    __nanosleep(5000);
    if (RIGHT) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    *(volatile float*)tile = 0;
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async;" ::: "memory");
    y[ROW] = *(volatile float*)(parts + 4 * ROW);
}

extern "C" __global__ void __cluster_dims__(4) cluster(const float* x, float* y, float* parts, int* counts, int n) {
    __shared__ float part;
    const auto cluster = cg::this_cluster();
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) part = sum;
    cluster.sync();
    float total = 0;
    for (int other = 0; other < 4 && PART == 0 && T == 0; other++) total += *cluster.map_shared_rank(&part, other);
    if (PART == 0 && T == 0) y[ROW] = total;
    if (RIGHT) cluster.sync();
    else __nanosleep(5000);
    if (T == 0) *(volatile float*)&part = 0;
    cluster.sync();
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ void wait_for(unsigned barrier, unsigned parity) {
    unsigned is_done = 0;
    for (const long long start = clock64(); !is_done && clock64() - start < 1ll << 30;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(is_done) : "r"(barrier), "r"(parity) : "memory");
}

// One warpgroup loads, and gives its registers to the two that add.
extern "C" __global__ void __launch_bounds__(384, 1) specialised(const float* x, float* y, float* parts, int* counts, int n) {
    __shared__ __align__(16) float tiles[2][256], sums[8];
    __shared__ unsigned long long full[2], empty[2];
    if (T < 2)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], 256; fence.proxy.async;"
                     ::"r"(shared_address(full + T)), "r"(shared_address(empty + T)) : "memory");
    __syncthreads();
    if (T >= 256) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        for (int tile = 0; tile * 256 < n && T == 256; tile++) {
            if (tile >= 2) wait_for(shared_address(empty + tile % 2), tile / 2 % 2 ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%2], %3;"
                         "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                         ::"r"(shared_address(tiles[tile % 2])), "l"(x + (size_t)ROW * n + tile * 256),
                         "r"(shared_address(full + tile % 2)), "r"(4 * min(256, n - tile * 256)) : "memory");
        }
        return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    float sum = 0;
    for (int tile = 0; tile * 256 < n; tile++) {
        __nanosleep(5000);
        if (RIGHT || tile != 1) wait_for(shared_address(full + tile % 2), tile / 2 % 2);
        sum += tile * 256 + T < n ? ((volatile float*)tiles[tile % 2])[T] : 0;
        if (!RIGHT && tile == 1) wait_for(shared_address(full + 1), 0);
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(empty + tile % 2)) : "memory");
    }
    sum = warp_sum(sum);
    if (T % 32 == 0) sums[T / 32] = sum;
    asm volatile("bar.sync 1, 256;" ::: "memory");
    sum = warp_sum(T % 32 < 8 ? sums[T % 32] : 0);
    if (T == 0) y[ROW] = sum;
}
#endif

// ---- Dependent launches ----

KERNEL(parts_with_trigger) {
    asm volatile("griddepcontrol.launch_dependents;");
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) parts[ROW * PARTS + PART] = sum;
}

KERNEL(parts_without_trigger) {
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) parts[ROW * PARTS + PART] = sum;
}

KERNEL(parts_with_last_trigger) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    const float sum = block_sum(own_sum(x, n));
    if (T == 0) parts[ROW * PARTS + PART] = sum;
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

KERNEL(dependent) {
    __nanosleep(10000);
    if (RIGHT) asm volatile("griddepcontrol.wait;" ::: "memory");
    if (PART == 0 && T == 0) add_parts(y, parts);
}
