// Device and pinned memory, and the races between the kernels that touch it.
#pragma once
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <set>

#include "streams.h"

namespace sim {

// Repeated, it is a NaN in every floating-point dtype.
constexpr int kNanByte = 0xFF;

struct Access {
  const char *start, *stop;
  bool writes;
  int64_t stream, kernel;  // the kernel's number on its stream
  std::string name;
};

// The caching allocator gives freed memory to the next allocation on the same stream without
// waiting. Which one gets it is luck, so here every later allocation counts as reusing it.
struct Pool {
  std::map<int64_t, Access> freed;  // the last access to freed memory, by the stream that made it
  int64_t allocated = 0, reserved = 0;
};

struct Block {
  size_t bytes;
  int64_t serial, stream;
  bool is_pinned, belongs_to_graph;
  std::vector<Access> accesses, earlier_owners;
  std::set<int64_t> recorded_streams;
};

struct Gauge {
  int64_t now = 0, peak = 0;
  void add(int64_t bytes) { peak = std::max(peak, now += bytes); }
};

// A copy to or from pinned memory that the host has not waited for.
struct HostCopy {
  char* start;
  std::string values;
  bool to_host;
  int64_t stream, kernel;
};

inline bool is_dry = false;
inline std::map<const char*, Block, std::greater<>> blocks;
inline std::map<int64_t, Pool> pools;
inline std::list<HostCopy> host_copies;
inline Gauge allocated, reserved;
inline int64_t allocations = 0;

// While a trace is taken: the stream and bytes of each block that was allocated at the peak.
inline bool is_tracing = false;
inline std::vector<std::pair<int64_t, size_t>> blocks_at_peak;

inline void note_peak() {
  blocks_at_peak.clear();
  for (auto& [_, block] : blocks)
    if (!block.is_pinned) blocks_at_peak.emplace_back(block.stream, block.bytes);
}

// Large blocks are mapped lazily, so that a dry run can hold terabytes.
inline bool is_mapped(size_t bytes) { return bytes >= (1 << 20); }

inline Block* block_at(const void* address) {
  auto at = static_cast<const char*>(address);
  auto found = blocks.lower_bound(at);
  return found != blocks.end() && at < found->first + found->second.bytes ? &found->second : nullptr;
}

inline void* allocate(size_t bytes, bool is_pinned) {
  bytes = (bytes + 511) / 512 * 512;
  void* memory = is_mapped(bytes) ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                  : aligned_alloc(512, bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, memory && memory != MAP_FAILED, "simulated GPU: out of memory");
  if (!is_dry || !is_mapped(bytes)) memset(memory, is_dry ? 0 : kNanByte, bytes);
  static int64_t serials = 0;
  Block& block = blocks[static_cast<char*>(memory)];
  block = {bytes, ++serials, current, is_pinned, streams[current].capture != 0};
  if (is_pinned) return memory;
  Pool& pool = pools[current];
  for (auto& [stream, access] : pool.freed)
    if (host.of(stream) < access.kernel) block.earlier_owners.push_back(access);
  ++allocations;
  if (is_tracing && allocated.now + int64_t(bytes) > allocated.peak) note_peak();
  allocated.add(bytes);
  pool.allocated += bytes;
  reserved.add(std::max<int64_t>(pool.allocated - pool.reserved, 0));
  pool.reserved = std::max(pool.reserved, pool.allocated);
  return memory;
}

inline void release(void* memory) {
  SIM_LOCK;
  auto start = static_cast<const char*>(memory);
  Block& block = blocks.at(start);
  if (block.is_pinned) {
    host_copies.remove_if([&](HostCopy& copy) { return block_at(copy.start) == &block; });
  } else {
    Pool& pool = pools[block.stream];
    for (Access& access : block.accesses) {
      bool is_awaited = access.stream != block.stream && block.recorded_streams.count(access.stream);
      if (!is_awaited && pool.freed[access.stream].kernel < access.kernel)
        pool.freed[access.stream] = access;
    }
    pool.allocated -= block.bytes;
    allocated.add(-int64_t(block.bytes));
  }
  if (block.belongs_to_graph) return;  // replays use it, so it is never given to anyone else
  is_mapped(block.bytes) ? (void)munmap(memory, block.bytes) : free(memory);
  blocks.erase(start);
}

inline void empty_cache() {
  for (auto& [_, pool] : pools) reserved.add(pool.allocated - std::exchange(pool.reserved, pool.allocated));
}

inline void check(const Access& access, const Clock& clock) {
  Block* block = block_at(access.start);
  if (!block || block != block_at(access.stop - 1)) fail(access.name, " touched freed memory");
  auto is_ordered = [&](const Access& other) { return clock.of(other.stream) >= other.kernel; };
  for (Access& other : block->earlier_owners)
    if (!is_ordered(other))
      fail(access.name, " on stream ", access.stream, " races with ", other.name, " on stream ",
           other.stream, ", whose memory was freed and may have been reused");
  for (Access& other : block->accesses) {
    bool overlaps = other.start < access.stop && access.start < other.stop;
    if (overlaps && (access.writes || other.writes) && !is_ordered(other))
      fail(access.name, " on stream ", access.stream, " races with ", other.name, " on stream ",
           other.stream);
  }
  // Whatever races with an access that this one covers also races with this one.
  auto is_covered = [&](const Access& other) {
    bool is_inside = access.start <= other.start && other.stop <= access.stop;
    return is_inside && is_ordered(other) && (access.writes || !other.writes);
  };
  auto& history = block->accesses;
  history.erase(std::remove_if(history.begin(), history.end(), is_covered), history.end());
  history.push_back(access);
}

// The host's own reads and writes cannot be seen. So a copy to the host lands as late as it may,
// and the source of a copy to the device is compared with what it held at the launch.
template <typename Choice>
void finish_host_copies(Choice is_due) {
  bool was_overwritten = false;
  host_copies.remove_if([&](HostCopy& copy) {
    if (!is_due(copy)) return false;
    if (copy.to_host) memcpy(copy.start, copy.values.data(), copy.values.size());
    else was_overwritten |= memcmp(copy.start, copy.values.data(), copy.values.size()) != 0;
    return true;
  });
  if (was_overwritten) fail("the host's write to pinned memory races with a copy to the device");
}

inline void finish_host_copies() {
  finish_host_copies([](HostCopy& copy) { return host.of(copy.stream) >= copy.kernel; });
}

// Before the device touches this pinned memory again.
inline void finish_host_copies(const char* start, size_t bytes, bool writes) {
  finish_host_copies([&](HostCopy& copy) {
    bool overlaps = copy.start < start + bytes && start < copy.start + copy.values.size();
    return overlaps && (writes || copy.to_host);
  });
}

// After the current stream's last kernel has made the copy.
inline void delay_host_copy(char* start, size_t bytes, bool to_host) {
  host_copies.push_back({start, {start, bytes}, to_host, current, streams[current].of(current)});
  if (to_host) memset(start, kNanByte, bytes);
}

}  // namespace sim
