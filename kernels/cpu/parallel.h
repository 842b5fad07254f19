// Threads and scratch memory. Work is split into independent items, so results do not depend on the thread count.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <new>

#include "kernels/cpu/kernels.h"

namespace fgvc::FGVC_ISA {

// Calls body(begin, end) on even parts of [0, count). `cost` is an item's work, in elements touched.
// Calls inside `body` stay on their thread.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kCostWorthAThread = 16384;
  const int limit = thread_limit;
  const int threads = int(std::min({int64_t{limit}, count, count * cost / kCostWorthAThread}));
  if (threads <= 1) return body(int64_t{0}, count);
  std::exception_ptr failure;
  // Always the full team: OpenMP would stop and restart torch's threads if the size changed.
#pragma omp parallel for num_threads(limit) schedule(static, 1)
  for (int part = 0; part < threads; ++part) {
    thread_limit = 1;
    try {
      body(count * part / threads, count * (part + 1) / threads);
    } catch (...) {
#pragma omp critical(fgvc_failure)
      failure = std::current_exception();
    }
  }
  thread_limit = limit;
  if (failure) std::rethrow_exception(failure);
}

// For items that can use threads themselves: one item per thread, then the remainder one at a time on all threads.
template <class Body>
void for_each_divisible(int64_t count, int64_t cost, const Body& body) {
  const int64_t even = count - count % thread_limit;
  parallel_for(even, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
  for (int64_t item = even; item < count; ++item) body(item);
}

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(new char[count * sizeof(float) + kLine]) {}
  Scratch(int64_t count, float value) : Scratch(count) { std::fill_n(get(), count, value); }

  float* get() const { return reinterpret_cast<float*>((uintptr_t(memory_.get()) + kLine - 1) & -kLine); }
  operator float*() const { return get(); }

 private:
  static constexpr uintptr_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

}  // namespace fgvc::FGVC_ISA
