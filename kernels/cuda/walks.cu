// Random walks of unequal length. One output sums THREADS * EACH samples.

__device__ inline unsigned mix(unsigned x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

// With EACH above 1, a thread whose walk ends starts its next at once instead of waiting for its warp.
extern "C" __global__ void walks(T* out, index_t n) {
    const index_t first = thread_index() * EACH;
    int left = (int)min((index_t)EACH, n - first), steps = 0;
    unsigned sample = (unsigned)first, counter = mix(sample);
    T position = 0, total = 0;
    while (left > 0) {
        counter += 0x9E3779B9u;
        const unsigned draw = mix(counter);
        if ((draw & 7) == 0 || steps == MAX_STEPS) {
            total += position * position;
            position = steps = 0;
            counter = mix(++sample);
            --left;
        } else {
            const T step = T(draw >> 8) * T(1.0 / (1 << 24));
            position = draw & 8 ? T(0.5) * position - step : position + step;
            ++steps;
        }
    }
    const double sum = block_sum(total);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
