// Prints the best that some threads can do here: GFLOP/s of multiply-adds, and GB/s read from memory. Then the bytes
// that the kernels need for a 16-bit weight.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "simd.h"

constexpr Int kSteps = 20'000'000, kSums = kRegisters * 3 / 4;
constexpr Int kStreams = 8, kStreamBytes = (32 << 20) + 4160, kBytes = kStreams * kStreamBytes;
volatile float sink = 1;

void multiply() {
    Floats sums[kSums], factor = splat(sink * 1e-3f), other = splat(sink);
    AKV_UNROLLED(i, kSums / 2) sums[2 * i] = splat(i), sums[2 * i + 1] = splat(i + .5f);
    for (Int step = 0; step < kSteps; ++step)
        AKV_UNROLLED(half, 2)
            AKV_UNROLLED(i, kSums / 2) {
                Floats& sum = sums[2 * i + half];
                sum = multiply_add((Factors)factor, (Factors)other, sum);
            }
    Floats total{};
    AKV_UNROLLED(i, kSums / 2) total += sums[2 * i] + sums[2 * i + 1];
    sink = total[0] != 0;
}

void read_memory(const char* memory) {
    Words seen{};
    for (Int at = 0; at < kStreamBytes; at += 64)
        AKV_UNROLLED(stream, kStreams) seen ^= load<Words>(memory + stream * kStreamBytes + at);
    sink = seen[0] != 1;
}

template <class Work>
double least_seconds(int count, Work work) {
    double least = 1e9;
    for (int attempt = 0; attempt < 15; ++attempt) {
        auto started = std::chrono::steady_clock::now();
        std::vector<std::thread> threads;
        for (int id = 0; id < count; ++id) threads.emplace_back(work, id);
        for (auto& thread : threads) thread.join();
        least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    }
    return least;
}

int main(int, char** arguments) {
    int count = std::atoi(arguments[1]);
    char* memory =
        static_cast<char*>(mmap(nullptr, count * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
#ifdef MADV_HUGEPAGE
    madvise(memory, count * kBytes, MADV_HUGEPAGE);
#endif
    std::memset(memory, 1, count * kBytes);
    double operations = 2. * kSteps * kSums * kLanes * kPacked;
    std::printf("%.1f %.1f %.1f\n", count * operations / least_seconds(count, [](int) { multiply(); }) / 1e9,
                count * kBytes / least_seconds(count, [=](int id) { read_memory(memory + id * kBytes); }) / 1e9,
                kDot ? 1.5 : 2);
}
