// Put in front of every source. REAL is float or double, and THREADS the size of a block.

typedef REAL T;  // a macro named T would break NVRTC's own templates
typedef long long index_t;
constexpr int LANES = 16 / sizeof(T);
constexpr int WARPS = THREADS / 32;
constexpr unsigned ALL = 0xffffffffu;

// Sixteen bytes: the widest access that one thread can make.
struct alignas(16) Pack { T at[LANES]; };

__device__ inline index_t thread_index() { return blockIdx.x * (index_t)THREADS + threadIdx.x; }

// The pack that starts at element i, with zeros past the end.
__device__ inline Pack load_pack(const T* __restrict__ x, index_t i, index_t n) {
    if (i + LANES <= n) return *reinterpret_cast<const Pack*>(x + i);
    Pack pack;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) pack.at[lane] = i + lane < n ? x[i + lane] : T(0);
    return pack;
}

__device__ inline void store_pack(T* __restrict__ out, index_t i, index_t n, const Pack& pack) {
    if (i + LANES <= n) {
        *reinterpret_cast<Pack*>(out + i) = pack;
        return;
    }
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane)
        if (i + lane < n) out[i + lane] = pack.at[lane];
}

template <typename V>
__device__ inline V warp_sum(V value) {
#pragma unroll
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL, value, step);
    return value;
}

// Valid in the first warp.
__device__ inline double block_sum(double value) {
    __shared__ double by_warp[WARPS];
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return threadIdx.x < 32 ? warp_sum(threadIdx.x < WARPS ? by_warp[threadIdx.x] : 0.0) : 0.0;
}

struct Tally { double total; unsigned blocks; };

// Sums over the grid in one launch: the last block to arrive writes the result and clears the tally.
__device__ inline void grid_sum(double value, Tally* tally, T* out) {
    value = block_sum(value);
    if (threadIdx.x) return;
    atomicAdd(&tally->total, value);
    __threadfence();
    if (atomicInc(&tally->blocks, gridDim.x - 1) == gridDim.x - 1)
        *out = __longlong_as_double(atomicExch(reinterpret_cast<unsigned long long*>(&tally->total), 0ull));
}
