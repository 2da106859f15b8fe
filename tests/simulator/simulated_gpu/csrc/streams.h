// Streams and events as vector clocks, and CUDA's rules for capturing them in a graph.
#pragma once
#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

// Autograd runs on a thread of its own, so every entry point takes this lock.
inline std::recursive_mutex mutex;
#define SIM_LOCK std::lock_guard<std::recursive_mutex> lock(sim::mutex)

// Also kept in a list, since the code under test may catch the exception.
inline std::vector<std::string> faults;

template <typename... Words>
[[noreturn]] void fail(const Words&... words) {
  faults.push_back(c10::str(words...));
  TORCH_CHECK(false, "simulated GPU: ", faults.back());
}

// A point in a program's order: how many kernels of each stream come before it.
struct Clock {
  std::map<int64_t, int64_t> kernels;
  double seconds = 0;
  int64_t hang = 0;     // the latest hang that comes before it
  int64_t capture = 0;  // the graph capture that it belongs to

  int64_t of(int64_t stream) const {
    auto found = kernels.find(stream);
    return found == kernels.end() ? 0 : found->second;
  }
  void include(int64_t stream, int64_t count) { kernels[stream] = std::max(kernels[stream], count); }
  bool follows(const Clock& other) const {
    return std::all_of(other.kernels.begin(), other.kernels.end(),
                       [&](auto each) { return of(each.first) >= each.second; });
  }
  void join(const Clock& other) {
    for (auto [stream, count] : other.kernels) include(stream, count);
    seconds = std::max(seconds, other.seconds);
    hang = std::max(hang, other.hang);
  }
};

constexpr int64_t kDefaultStream = 0;

inline Clock host;  // what the host has waited for
inline std::map<int64_t, Clock> streams;
inline thread_local int64_t current = kDefaultStream;
inline int64_t host_waits = 0, hangs = 0, aborted_hangs = 0, captures = 0, active_capture = 0;
inline const Clock* last_polled = nullptr;

void finish_host_copies();  // in memory.h

// The stream's clock. Whatever the host puts on it now follows all that the host waited for.
inline Clock& use(int64_t stream) {
  last_polled = nullptr;
  streams[stream].join(host);
  return streams[stream];
}

inline void wait_on_stream(int64_t stream, const Clock& event) {
  Clock& waiter = use(stream);
  if (waiter.capture && event.capture != waiter.capture)
    fail("a capturing stream waited for an event from before the capture");
  if (event.capture && event.capture != active_capture)
    fail("a stream waited for an event of a capture that has ended");
  if (event.capture && stream == kDefaultStream) fail("the default stream joined a capture");
  waiter.join(event);
  waiter.capture = event.capture;
}

inline void refuse_in_capture(const Clock& event) {
  if (active_capture) fail("the host waited for the device, or queried it, during a capture");
  if (event.capture) fail("the host waited for a captured event, or queried it");
}

inline void wait_on_host(const Clock& event) {
  refuse_in_capture(event);
  if (event.hang > aborted_hangs) fail("the host would wait forever for a stream that hangs");
  ++host_waits;
  host.join(event);
  finish_host_copies();
}

// The device is as late as it may be, so no race is hidden by a lucky query. Asking twice in a
// row is polling, which is a wait.
inline bool query(const Clock& event) {
  refuse_in_capture(event);
  if (event.hang > aborted_hangs) return false;
  if (host.follows(event)) return true;
  if (std::exchange(last_polled, &event) != &event) return false;
  wait_on_host(event);
  return true;
}

inline Clock whole_device() {
  Clock all;
  for (auto& [_, clock] : streams) all.join(clock);
  return all;
}

inline void begin_capture() {
  if (active_capture || current == kDefaultStream) fail("a capture needs an idle side stream");
  use(current).capture = active_capture = ++captures;
}

// Returns whether every stream that joined the capture has been waited for.
inline bool end_capture() {
  bool joined = true;
  for (auto& [_, clock] : streams)
    if (std::exchange(clock.capture, 0)) joined &= streams[current].follows(clock);
  active_capture = 0;
  return joined;
}

}  // namespace sim
