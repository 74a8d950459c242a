// The sum of 1/distance over pairs. A block takes one square tile on or below the diagonal: the columns'
// points sit in shared memory, and each thread keeps HELD of the rows' points in registers.

constexpr int TILE = THREADS * HELD;
struct alignas(4 * sizeof(T)) Point { T x, y, z, unused; };

// One instruction. rsqrtf adds three more for subnormals, which a squared distance never is.
__device__ inline float inverse_root(float value) {
    float result;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}
__device__ inline double inverse_root(double value) { return rsqrt(value); }

__device__ inline T inverse_distance(const Point& a, const Point& b) {
    const T dx = a.x - b.x, dy = a.y - b.y, dz = a.z - b.z;
    return inverse_root(dx * dx + dy * dy + dz * dz);
}

__device__ inline Point fetch(const T* __restrict__ points, index_t i, index_t n) {
    i = min(i, n - 1);
    return {points[3 * i], points[3 * i + 1], points[3 * i + 2], 0};
}

extern "C" __global__ void __launch_bounds__(THREADS)
potential(const T* __restrict__ points, T* out, index_t n, Tally* tally) {
    __shared__ Point columns[TILE];
    const index_t row = (index_t)((sqrt(8.0 * blockIdx.x + 1) - 1) / 2), column = blockIdx.x - row * (row + 1) / 2;
    Point held[HELD];
    T sums[HELD];
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
        const int offset = h * THREADS + threadIdx.x;
        held[h] = fetch(points, row * TILE + offset, n);
        columns[offset] = fetch(points, column * TILE + offset, n);
        sums[h] = 0;
    }
    __syncthreads();

    if (column < row) {
#pragma unroll 16
        for (int j = 0; j < TILE; ++j) {
            const Point other = columns[j];
#pragma unroll
            for (int h = 0; h < HELD; ++h) sums[h] += inverse_distance(held[h], other);
        }
    } else {
#pragma unroll
        for (int h = 0; h < HELD; ++h)
#pragma unroll 8
            for (int j = 0; j < h * THREADS + threadIdx.x; ++j) sums[h] += inverse_distance(held[h], columns[j]);
    }

    double total = 0;
#pragma unroll
    for (int h = 0; h < HELD; ++h)
        if (row * TILE + h * THREADS + threadIdx.x < n) total += sums[h];
    grid_sum(total, tally, out);
}
