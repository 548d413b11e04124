static __global__ void sum(const float* x, float* y, int n) { *y = *x + n; }
void other(const float* x, float* y) { sum<<<1, 1>>>(x, y, 1); }

// Only this tells the two files' modules apart.
#ifndef ALONE
static __global__ void clear(float* y) { *y = 0; }
void clear_first(float* y) { clear<<<1, 1>>>(y); }
#endif
