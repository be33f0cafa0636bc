// A pool of threads for loops that last microseconds, on a machine where other programs want the cores too.
//
// A loop ends when its items are done, not when every thread has shown up, so a thread that has lost its core holds
// up nothing unless it was inside an item. Waiting is a short spin, then yielding, and then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "simd.h"

class Signal {
  public:
    template <class Condition>
    void wait(Condition is_met) {
        auto started = std::chrono::steady_clock::now();
        std::chrono::nanoseconds waited;
        do {
            for (int spin = 0; spin < 64; ++spin) {
                if (is_met()) return;
                relax();
            }
            waited = std::chrono::steady_clock::now() - started;
            if (waited > kSpin) std::this_thread::yield();
        } while (waited < kAwake);
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, is_met);
        --sleepers_;
    }

    void wake() {
        if (sleepers_ == 0) return;
        std::lock_guard<std::mutex> lock(mutex_);
        changed_.notify_all();
    }

  private:
    // Python takes most of a millisecond between two steps, and a core that has slept is slow to start.
    static constexpr std::chrono::microseconds kSpin{100}, kAwake{1500};

    static void relax() {
#if defined(__SSE2__)
        _mm_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
};

class Threads {
  public:
    explicit Threads(int count) : shares_(count) {
        for (int id = 1; id < count; ++id) workers_.emplace_back([this, id] { work(id); });
    }

    ~Threads() {
        stopping_ = true;
        ++loops_;
        started_.wake();
        for (auto& worker : workers_) worker.join();
    }

    int count() const { return int(shares_.size()); }

    // Calls body(item) for each item below `items`. One caller at a time, and it takes part.
    template <class Body>
    void for_each(Int items, const Body& body) {
        if (items == 0) return;
        if (items == 1) return body(0);
        body_ = &body;
        call_ = [](const void* erased, Int item) { (*static_cast<const Body*>(erased))(item); };
        unfinished_ = items;
        for (int id = 0; id < count(); ++id) {
            shares_[id].stop = items * (id + 1) / count();
            shares_[id].left = shares_[id].stop - items * id / count();
        }
        ++loops_;
        started_.wake();
        drain(0);
        finished_.wait([this] { return unfinished_ == 0; });
    }

  private:
    // Each thread starts on neighbouring items, which lie side by side in memory, and then helps the others.
    struct alignas(128) Share {
        std::atomic<Int> left{0};
        Int stop = 0;
    };

    void work(int id) {
        for (Int seen = 0; !stopping_; drain(id)) {
            started_.wait([&] { return loops_ != seen || stopping_; });
            seen = loops_;
        }
    }

    // The loop's description is read only after an item is won, when that loop cannot have ended.
    void drain(int id) {
        Int done = 0;
        for (int offset = 0; offset < count(); ++offset) {
            Share& share = shares_[(id + offset) % count()];
            for (Int left = share.left; left > 0;) {
                if (!share.left.compare_exchange_weak(left, left - 1)) continue;
                call_(body_, share.stop - left);
                ++done;
                left = share.left;
            }
        }
        if (done && (unfinished_ -= done) == 0) finished_.wake();
    }

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    const void* body_ = nullptr;
    void (*call_)(const void*, Int) = nullptr;
    alignas(128) std::atomic<Int> unfinished_{0};
    alignas(128) std::atomic<Int> loops_{0};
    std::atomic<bool> stopping_{false};
    Signal started_, finished_;
};
