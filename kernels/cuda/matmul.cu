constexpr int SIDE = 16;  // THREADS is its square

extern "C" __global__ void gemm(const T* __restrict__ a, const T* __restrict__ b, T* out, index_t m, index_t k, index_t n) {
    __shared__ T left[SIDE][SIDE], right[SIDE][SIDE];
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    const index_t across = (n + SIDE - 1) / SIDE;
    const index_t row = blockIdx.x / across * SIDE + y, column = blockIdx.x % across * SIDE + x;
    T total = 0;
    for (index_t band = 0; band < k; band += SIDE) {
        left[y][x] = row < m && band + x < k ? a[row * k + band + x] : T(0);
        right[y][x] = column < n && band + y < k ? b[(band + y) * n + column] : T(0);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < SIDE; ++i) total += left[y][i] * right[i][x];
        __syncthreads();
    }
    if (row < m && column < n) out[row * n + column] = total;
}

// One warp for each row.
extern "C" __global__ void gemv(const T* __restrict__ a, const T* __restrict__ x, T* out, index_t m, index_t k) {
    const index_t row = thread_index() / 32;
    if (row >= m) return;
    T total = 0;
#pragma unroll 8
    for (index_t i = threadIdx.x % 32; i < k; i += 32) total += a[row * k + i] * x[i];
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0) out[row] = total;
}
