extern "C" __global__ void scalar(const T* __restrict__ x, T* __restrict__ out, index_t n, T a, T b) {
    const index_t i = thread_index();
    if (i < n) out[i] = a * x[i] + b;
}

extern "C" __global__ void packed(const T* __restrict__ x, T* __restrict__ out, index_t n, T a, T b) {
    const index_t i = thread_index() * LANES;
    Pack pack = load_pack(x, i, n);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) pack.at[lane] = a * pack.at[lane] + b;
    store_pack(out, i, n, pack);
}
