// The interfaces through which PyTorch reaches a device: allocators, streams and events.
#pragma once
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int64_t kCapacity = int64_t(80) << 30;

inline c10::DeviceIndex device_count = 1;
inline thread_local c10::DeviceIndex device_index = 0;
inline bool refuses_stream_syncs = false;

inline c10::Device current_device() { return {kType, device_index}; }

inline c10::Stream stream_on(c10::Device device, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : current_device(), id);
}

inline void free_block(void* memory) {
  if (memory) release(memory);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    SIM_LOCK;
    void* memory = bytes ? sim::allocate(bytes, false) : nullptr;
    return {memory, memory, free_block, current_device()};
  }
  // As in CUDA's allocator, memory with our deleter must be a whole block.
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    SIM_LOCK;
    if (!pointer.get() || pointer.get_deleter() != free_block) return;
    auto found = blocks.find(static_cast<char*>(pointer.get()));
    if (found == blocks.end()) fail("record_stream found no allocated block at a tensor's address");
    found->second.recorded_streams.insert(stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    SIM_LOCK;
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto &in_use = stats.allocated_bytes[0], &held = stats.reserved_bytes[0];
    in_use.current = allocated.now, in_use.peak = allocated.peak;
    held.current = reserved.now, held.peak = reserved.peak;
    stats.allocation[0].allocated = allocations;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex) override {
    SIM_LOCK;
    allocated.peak = allocated.now, reserved.peak = reserved.now;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override { allocations = 0; }
  void emptyCache(c10::MempoolId_t) override {
    SIM_LOCK;
    empty_cache();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {std::max<int64_t>(kCapacity - reserved.now, 0), kCapacity};
  }
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
inline Allocator allocator;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    SIM_LOCK;
    void* memory = sim::allocate(std::max<size_t>(bytes, 1), true);
    return {memory, memory, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
inline PinnedAllocator pinned_allocator;

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr fresh = allocator.allocate(bytes);
  fresh.unsafe_set_device(storage.device());
  size_t kept = std::min(bytes, storage.nbytes());
  if (kept && !is_dry) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return device_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override {
    SIM_LOCK;
    Block* block = block_at(address);
    return block && block->is_pinned;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Devices differ only in their number: a process is expected to use one.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) device_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = current_device();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return stream_on(device, current); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, kDefaultStream); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int64_t> count{0};
    return stream_on(device, ++count);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream_on(next.device(), std::exchange(current, next.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    SIM_LOCK;
    return query(streams[stream.id()]);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    SIM_LOCK;
    TORCH_CHECK(!refuses_stream_syncs, "called a synchronizing operation");
    wait_on_host(streams[stream.id()]);
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    SIM_LOCK;
    wait_on_host(whole_device());
  }
  // Not marked `override`, because torch 2.11 lacks it.
  bool isStreamCapturing(const c10::Stream& stream) const {
    SIM_LOCK;
    return streams[stream.id()].capture;
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    allocator.recordStream(pointer, stream);
  }

  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    SIM_LOCK;
    if (!*event) *event = new Clock;
    clock(*event) = use(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    SIM_LOCK;
    if (event) wait_on_stream(stream.id(), clock(event));
  }
  bool queryEvent(void* event) const override {
    SIM_LOCK;
    return !event || query(clock(event));
  }
  void synchronizeEvent(void* event) const override {
    SIM_LOCK;
    if (event) wait_on_host(clock(event));
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    SIM_LOCK;
    if (!host.follows(clock(first)) || !host.follows(clock(second)))
      fail("elapsed_time was read before both events were reached");
    return 1e3 * (clock(second).seconds - clock(first).seconds);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
};

}  // namespace sim
