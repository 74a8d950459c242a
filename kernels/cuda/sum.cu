extern "C" __global__ void scalar(const T* __restrict__ x, T* out, index_t n, Tally* tally) {
    T total = 0;
    for (index_t i = thread_index(); i < n; i += gridDim.x * (index_t)THREADS) total += x[i];
    grid_sum(total, tally, out);
}

extern "C" __global__ void packed(const T* __restrict__ x, T* out, index_t n, Tally* tally) {
    const index_t stride = gridDim.x * (index_t)THREADS * LANES;
    index_t i = thread_index() * LANES;
    T total = 0;
    for (; i + 3 * stride + LANES <= n; i += 4 * stride) {
        Pack packs[4];  // all four loads are in flight before the first addition
#pragma unroll
        for (int p = 0; p < 4; ++p) packs[p] = *reinterpret_cast<const Pack*>(x + i + p * stride);
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
            total += (packs[0].at[lane] + packs[1].at[lane]) + (packs[2].at[lane] + packs[3].at[lane]);
    }
    for (; i < n; i += stride) {
        const Pack pack = load_pack(x, i, n);
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) total += pack.at[lane];
    }
    grid_sum(total, tally, out);
}
