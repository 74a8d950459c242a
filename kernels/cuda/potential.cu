// The sum of 1/distance over pairs. The square tiles on or below the diagonal are cut into STRIPS, one for
// each block: its columns' points sit in shared memory, and each thread keeps HELD of the rows' in registers.

constexpr int TILE = THREADS * HELD, COLUMNS = TILE / STRIPS;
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
    __shared__ Point columns[COLUMNS];
    const index_t tile = blockIdx.x / STRIPS, row = (index_t)((sqrt(8.0 * tile + 1) - 1) / 2);
    const index_t column = tile - row * (row + 1) / 2;
    const int first = blockIdx.x % STRIPS * COLUMNS;
    Point held[HELD];
    T sums[HELD];
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
        held[h] = fetch(points, row * TILE + h * THREADS + threadIdx.x, n);
        sums[h] = 0;
    }
    for (int j = threadIdx.x; j < COLUMNS; j += THREADS) columns[j] = fetch(points, column * TILE + first + j, n);
    __syncthreads();

    if (column < row) {
#pragma unroll 64
        for (int j = 0; j < COLUMNS; ++j) {
            const Point other = columns[j];
#pragma unroll
            for (int h = 0; h < HELD; ++h) sums[h] += inverse_distance(held[h], other);
        }
    } else {
#pragma unroll 2
        for (int j = 0; j < COLUMNS; ++j) {
            const Point other = columns[j];
#pragma unroll
            for (int h = 0; h < HELD; ++h)
                if (first + j < h * THREADS + threadIdx.x) sums[h] += inverse_distance(held[h], other);
        }
    }

    T total = 0;
#pragma unroll
    for (int h = 0; h < HELD; ++h)
        if (row * TILE + h * THREADS + threadIdx.x < n) total += sums[h];
    grid_sum(total, tally, out);
}
