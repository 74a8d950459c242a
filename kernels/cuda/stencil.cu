// The second difference, with zeros beyond both ends.

extern "C" __global__ void scalar(const T* __restrict__ x, T* __restrict__ out, index_t n) {
    const index_t i = thread_index();
    if (i < n) out[i] = (i ? x[i - 1] : T(0)) + (i + 1 < n ? x[i + 1] : T(0)) - 2 * x[i];
}

extern "C" __global__ void packed(const T* __restrict__ x, T* __restrict__ out, index_t n) {
    const index_t i = thread_index() * LANES;
    if (i >= n) return;
    // Neighbouring threads fetch the same lines, so these two cost no memory traffic.
    const T before = i ? x[i - 1] : T(0), after = i + LANES < n ? x[i + LANES] : T(0);
    const Pack pack = load_pack(x, i, n);
    Pack result;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
        const T left = lane ? pack.at[lane - 1] : before, right = lane + 1 < LANES ? pack.at[lane + 1] : after;
        result.at[lane] = left + right - 2 * pack.at[lane];
    }
    store_pack(out, i, n, result);
}
