// A sum through a tile of four. No fault changes an output on any device, so only the race check can see it.
__kernel void tiled_sum(__global const float* x, __global float* y, int n, __local volatile float* tile) {
    const int row = get_group_id(0), item = get_local_id(0);
    float sum = 0;
    for (int start = 0; start < n; start += 4) {
        tile[item] = x[row * n + start + item];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < 4; i++) sum += tile[i];
#ifdef FAULT_READS_PAST_TILE
        (void)tile[item + 1];
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
#ifdef FAULT_LACKS_BARRIER
        // The next tile's write races with this.
        (void)tile[3 - item];
#endif
    }
#ifdef FAULT_READS_PAST_ARRAY
    volatile float own[2] = {0, 0};
    (void)own[n / 4];
#endif
#ifdef FAULT_READS_PAST_OPERAND
    // A source with vector pointers gets aligned buffers, so no unmapped page comes right after these 8 bytes.
    (void)((__global volatile const float*)(__global const float4*)y)[2];
#endif
    if (item == 0) y[row] = sum;
}
