// Copies a launch's blocks between the host and the device. runners/_drivers/cuda/mirrors.py says why a kernel does.
struct Copies {
    struct {
        char* target;
        const char* source;
        unsigned long long bytes;
    } each[16];
};

// Each row of the grid makes one copy.
extern "C" __global__ void copy_blocks(Copies copies) {
    const auto copy = copies.each[blockIdx.y];
    const unsigned first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
    const bool is_aligned = ((unsigned long long)copy.target | (unsigned long long)copy.source) % sizeof(uint4) == 0;
    const unsigned vectors = is_aligned ? copy.bytes / sizeof(uint4) : 0;
    for (unsigned at = first; at < vectors; at += step) ((uint4*)copy.target)[at] = ((const uint4*)copy.source)[at];
    for (unsigned at = vectors * sizeof(uint4) + first; at < copy.bytes; at += step) copy.target[at] = copy.source[at];
}
