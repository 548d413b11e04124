// Host code that captures a graph once for each set of arguments, and from then on only replays it.
#include <map>
#include <tuple>

__global__ void sum(const float* x, float* y, int n) {
    __shared__ float tile[64];
    float total = 0;
    for (int start = 0; start < n; start += 64) {
        tile[threadIdx.x] = start + threadIdx.x < n ? x[blockIdx.x * n + start + threadIdx.x] : 0;
        __syncthreads();
        for (int i = 0; i < 64; i++) total += tile[i];
        if (RIGHT) __syncthreads();
    }
    if (threadIdx.x == 0) y[blockIdx.x] = total;
}

void replay(const float* x, float* y, int rows, int n, cudaStream_t stream) {
    static std::map<std::tuple<const float*, float*, int, int>, cudaGraphExec_t> graphs;
    cudaGraphExec_t& executable = graphs[{x, y, rows, n}];
    if (!executable) {
        cudaGraph_t graph;
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
        sum<<<rows, 64, 0, stream>>>(x, y, n);
        cudaStreamEndCapture(stream, &graph);
        cudaGraphInstantiate(&executable, graph);
        cudaGraphDestroy(graph);
    }
    cudaGraphLaunch(executable, stream);
}
