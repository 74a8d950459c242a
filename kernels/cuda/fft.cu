struct alignas(2 * sizeof(T)) Complex { T re, im; };

__device__ inline void turn(float half_turns, float* sine, float* cosine) { sincospif(half_turns, sine, cosine); }
__device__ inline void turn(double half_turns, double* sine, double* cosine) { sincospi(half_turns, sine, cosine); }

// One radix-2 pass in Stockham's order, which needs no bit reversal. Transforms of length `done` go in.
extern "C" __global__ void pass(const Complex* __restrict__ x, Complex* __restrict__ out, index_t half, index_t done) {
    const index_t i = thread_index(), phase = i & (done - 1);
    if (i >= half) return;
    T sine, cosine;
    turn(-T(phase) / T(done), &sine, &cosine);
    const Complex even = x[i], odd = x[i + half];
    const T re = odd.re * cosine - odd.im * sine, im = odd.re * sine + odd.im * cosine;
    out[2 * i - phase] = {even.re + re, even.im + im};
    out[2 * i - phase + done] = {even.re - re, even.im - im};
}
