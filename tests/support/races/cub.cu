// Sums of rows through CUB, with host code. All are right, but `reduce` without RIGHT.
#include <cub/cub.cuh>

__global__ void block_primitives(const float* x, float* y, int n) {
    using Load = cub::BlockLoad<float, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Sort = cub::BlockRadixSort<float, 128, 4>;
    using Merge = cub::BlockMergeSort<float, 128, 4>;
    using Scan = cub::BlockScan<float, 128, cub::BLOCK_SCAN_RAKING>;
    using Reduce = cub::BlockReduce<float, 128, cub::BLOCK_REDUCE_RAKING>;
    __shared__ union {
        Load::TempStorage load;
        Sort::TempStorage sort;
        Merge::TempStorage merge;
        Scan::TempStorage scan;
        Reduce::TempStorage reduce;
    } shared;
    float sum = 0;
    for (int start = 0; start < n; start += 512) {
        float items[4], scanned[4], total;
        Load(shared.load).Load(x + (size_t)blockIdx.x * n + start, items, n - start, 0.0f);
        __syncthreads();
        Sort(shared.sort).Sort(items);
        __syncthreads();
        Merge(shared.merge).Sort(items, cuda::std::greater<float>());
        __syncthreads();
        Scan(shared.scan).InclusiveSum(items, scanned, total);
        __syncthreads();
        sum += (total + Reduce(shared.reduce).Sum(items)) / 2;
        __syncthreads();
    }
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

__constant__ float scale;
__device__ float offset;

__global__ void reduce_twice(const float* x, float* y, int n) {
    using Reduce = cub::BlockReduce<float, 256>;
    __shared__ Reduce::TempStorage shared;
    float sum = 0;
    for (int i = threadIdx.x; i < n; i += 256) sum += x[(size_t)blockIdx.x * n + i];
    const float first = Reduce(shared).Sum(sum * scale);
    if (RIGHT) __syncthreads();
    float again = 0;
    for (int i = threadIdx.x; i < n; i += 256) again += ((volatile float*)x)[(size_t)blockIdx.x * n + i];
    const float second = Reduce(shared).Sum(again * 0.25f);
    if (threadIdx.x == 0) y[blockIdx.x] = first + 2 * second + (offset - 3);
}

void primitives(const float* x, float* y, int rows, int n, cudaStream_t stream) {
    block_primitives<<<rows, 128, 0, stream>>>(x, y, n);
}

void set_up() {
    const float half = 0.5f, three = 3;
    cudaMemcpyToSymbol(scale, &half, 4);
    cudaMemcpyToSymbol(offset, &three, 4);
}

void reduce(const float* x, float* y, int rows, int n, cudaStream_t stream) {
    reduce_twice<<<rows, 256, 0, stream>>>(x, y, n);
}

#if RIGHT
__global__ void differences(const int* scanned, const float* sorted, float* y, int n) {
    const int row = blockIdx.x;
    y[row] = sorted[row * n] + ((scanned[row * n + n - 1] - (row ? scanned[row * n - 1] : 0)) & 0xffff);
}

// Both wait for earlier blocks, by decoupled look-back. What it gives is no sum.
void look_back(const float* x, float* y, char* scratch, int rows, int n, cudaStream_t stream) {
    const int count = rows * n;
    int* const scanned = (int*)scratch;
    float* const sorted = (float*)scratch + count;
    char* const work = scratch + (8 * count + 255) / 256 * 256;
    size_t nbytes = 8 * count + (1 << 19);
    cub::DeviceScan::InclusiveSum(work, nbytes, (const int*)x, scanned, count, stream);
    cub::DeviceRadixSort::SortKeys(work, nbytes, x, sorted, count, 0, 32, stream);
    differences<<<rows, 1, 0, stream>>>(scanned, sorted, y, n);
}
#endif
