__kernel void sum(__global const float* x, __global float* y, int n) {
    const size_t row = get_group_id(0);
    float total = 0;
    for (int i = 0; i < n; i++) total += x[row * n + i];
    y[row] = total;
}
