// The parts of a process-group backend that Python cannot supply. See collectives.py.
#pragma once
#include <c10/core/StreamGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

namespace sim {

// Like NCCL's: it keeps the tensors alive, and waiting orders the current stream, not the host.
struct Work final : c10d::Work {
  Work(std::vector<at::Tensor> tensors, std::vector<at::Tensor> outputs)
      : stream(stream_on(current_device(), current)), tensors(std::move(tensors)) {
    SIM_LOCK;
    end = use(current);
    for (auto& each : outputs) results.emplace_back(each.getIntrusivePtr());
  }
  // NCCL's watchdog holds the tensors of an abandoned operation until it ends.
  ~Work() override {
    for (auto& each : tensors) {
      SIM_LOCK;
      if (Block* block = block_at(each.storage().data())) block->recorded_streams.insert(stream.id());
    }
  }
  bool wait(std::chrono::milliseconds timeout) override {
    {
      SIM_LOCK;
      wait_on_stream(current, end);
      if (timeout.count()) wait_on_host(end);
    }
    tensors.clear();
    return true;
  }
  bool isCompleted() override {
    SIM_LOCK;
    return query(end);
  }
  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> living;
    for (auto& each : results)
      if (auto tensor = each.lock()) living.emplace_back(tensor);
    return living;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard guard(stream);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{stream.device()});
    future->markCompleted(result());
    return future;
  }

  c10::Stream stream;
  Clock end;
  std::vector<at::Tensor> tensors;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> results;
};

// Hands the calls that torch makes from C++ to the methods of a Python subclass.
struct Backend : c10d::Backend {
  using c10d::Backend::Backend;
  const std::string getBackendName() const override { return "simcl"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override {
    py::gil_scoped_acquire gil;
    py::cast(this).attr("start_batch")();
  }
  c10::intrusive_ptr<c10d::Work> endCoalescing() override {
    py::gil_scoped_acquire gil;
    return py::cast(this).attr("end_batch")().cast<c10::intrusive_ptr<c10d::Work>>();
  }
  void abort() override {
    SIM_LOCK;
    aborted_hangs = hangs;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
};

}  // namespace sim
