// Holds the stream while the host queues the work to be timed, so that Python's launch time is left out.
extern "C" __global__ void gate(index_t cycles) {
    const index_t start = clock64();
    while (clock64() - start < cycles) {}
}
