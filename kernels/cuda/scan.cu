// An inclusive scan in one pass, by decoupled look-back (Merrill and Garland, 2016). A block scans its tile,
// posts the tile's sum, and adds up earlier posts until it meets one that covers all before it.

typedef unsigned long long post_t;
// A post is a double whose two lowest bits give its state, so that one store publishes both.
constexpr post_t EMPTY = 0, OWN_SUM = 1, PREFIX = 2, STATE = 3;

__device__ inline void post(post_t* slot, double value, post_t state) {
    *(volatile post_t*)slot = (((post_t)__double_as_longlong(value) + 2) & ~STATE) | state;
}

// The sum of all tiles before this one. The whole of one warp calls it.
__device__ inline double look_back(post_t* posts, int tile, double own) {
    const int lane = threadIdx.x;
    if (lane == 0) post(posts + tile, own, OWN_SUM);
    double before = 0;
    for (int nearest = tile - 1;; nearest -= 32) {
        post_t seen;
        unsigned complete, needed;
        do {
            seen = nearest >= lane ? *(volatile post_t*)(posts + nearest - lane) : PREFIX;
            complete = __ballot_sync(ALL, (seen & STATE) == PREFIX);
            needed = complete ? complete ^ (complete - 1) : ALL;  // up to the nearest complete post
        } while (__ballot_sync(ALL, (seen & STATE) == EMPTY) & needed);
        before += warp_sum(needed >> lane & 1 ? __longlong_as_double(seen & ~STATE) : 0.0);
        if (complete) break;
    }
    if (lane == 0) post(posts + tile, before + own, PREFIX);
    return before;
}

__device__ inline T warp_scan(T value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const T lower = __shfl_up_sync(ALL, value, step);
        if (threadIdx.x % 32 >= step) value += lower;
    }
    return value;
}

// `posts` starts zeroed. Its first word deals out tiles, so that no block waits for one that has not started.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
scan(const T* __restrict__ x, T* __restrict__ out, index_t n, post_t* posts) {
    __shared__ int shared_tile;
    __shared__ T by_warp[WARPS];
    if (threadIdx.x == 0) shared_tile = (int)atomicAdd(posts, 1ull);
    __syncthreads();
    const int tile = shared_tile, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const index_t start = (((index_t)tile * WARPS + warp) * ROWS * 32 + lane) * LANES;
    const bool whole = (tile + 1ll) * THREADS * ROWS * LANES <= n;

    Pack rows[ROWS];
    if (whole) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) rows[r] = *reinterpret_cast<const Pack*>(x + start + r * 32 * LANES);
    } else {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) rows[r] = load_pack(x, start + r * 32 * LANES, n);
    }

    // Memory would idle while this block looks back, so it starts on the tile of one that is yet to come.
    constexpr int TILE = THREADS * ROWS * LANES, LINE = 128 / sizeof(T);
    if (AHEAD && (tile + AHEAD + 1ll) * TILE <= n)
        for (int i = threadIdx.x * LINE; i < TILE; i += THREADS * LINE)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(x + (index_t)(tile + AHEAD) * TILE + i));

    // Only the sum is needed to post, and later tiles are waiting for it: the scan itself comes after.
    T own = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int i = 1; i < LANES; ++i) rows[r].at[i] += rows[r].at[i - 1];
        own += rows[r].at[LANES - 1];
    }
    own = warp_sum(own);
    if (lane == 0) by_warp[warp] = own;
    __syncthreads();
    if (warp == 0) {
        const T sum = lane < WARPS ? by_warp[lane] : T(0), through = warp_scan(sum);
        const double before = look_back(posts + 1, tile, __shfl_sync(ALL, through, 31));
        if (lane < WARPS) by_warp[lane] = before + (through - sum);
    }
    T carry = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const T sum = rows[r].at[LANES - 1], through = warp_scan(sum);
#pragma unroll
        for (int i = 0; i < LANES; ++i) rows[r].at[i] += carry + (through - sum);
        carry += __shfl_sync(ALL, through, 31);
    }
    __syncthreads();

    const T before = by_warp[warp];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int i = 0; i < LANES; ++i) rows[r].at[i] += before;
        if (whole) *reinterpret_cast<Pack*>(out + start + r * 32 * LANES) = rows[r];
        else store_pack(out, start + r * 32 * LANES, n, rows[r]);
    }
}
