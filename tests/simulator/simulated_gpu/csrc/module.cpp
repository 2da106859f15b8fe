// Registers the device with PyTorch, with the operators that only handle metadata.
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/jit/api/object.h>
#include <torch/library.h>

#include "communicator.h"

namespace sim {
namespace {

using std::optional;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                 optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<at::ScalarType> dtype,
                         optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

size_t span(const at::Tensor& tensor, size_t offset = 0) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
}

const at::Tensor& grow_storage(const at::Tensor& self) {
  size_t needed = span(self, self.storage_offset());
  if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  return self;
}

at::Tensor& set(at::Tensor& self, at::Storage storage, int64_t offset, c10::IntArrayRef size,
                c10::IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set(self, at::empty({0}, self.options()).storage(), 0, {0}, {1});
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size, optional<at::MemoryFormat>) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return grow_storage(self);
}

void record_stream(at::Tensor& self, at::Stream stream) {
  allocator.recordStream(self.storage().data_ptr(), stream);
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.numel()) return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.dtype());
  {
    SIM_LOCK;
    if (span(tensor, tensor.storage_offset()) > tensor.storage().nbytes() || !block_at(tensor.const_data_ptr()))
      fail("a kernel touched freed memory");
  }
  auto address = const_cast<void*>(tensor.const_data_ptr());
  at::Tensor alias = at::from_blob(address, tensor.sizes(), tensor.strides(), tensor.dtype());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// The fields of `Launch` in tracing.py.
std::vector<std::tuple<std::string, int64_t, double, double, int64_t, int64_t>> trace;

int64_t bytes_of(const std::vector<at::Tensor>& tensors) {
  int64_t total = 0;
  for (const at::Tensor& each : tensors) total += each.nbytes();
  return total;
}

// Puts a kernel on the current stream, to start no sooner than `after`. Returns when it will end.
// Without `bytes` it is traced with the larger of its input and output, as a collective is sized.
double launch(const std::string& name, const std::vector<at::Tensor>& reads,
              const std::vector<at::Tensor>& writes, double seconds, double after, optional<int64_t> bytes) {
  SIM_LOCK;
  Clock& clock = use(current);
  int64_t kernel = ++clock.kernels[current];
  for (auto* tensors : {&reads, &writes})
    for (const at::Tensor& each : *tensors) {
      auto start = static_cast<const char*>(each.const_data_ptr());
      if (each.numel()) check({start, start + span(each), tensors == &writes, current, kernel, name}, clock);
    }
  double start = std::max(clock.seconds, after);
  if (is_tracing)
    trace.emplace_back(name, current, start, start + seconds,
                       bytes.value_or(std::max(bytes_of(reads), bytes_of(writes))), allocated.peak);
  return clock.seconds = start + seconds;
}

char* address_of(const at::Tensor& tensor) { return static_cast<char*>(tensor.data_ptr()); }

struct Locked {
  std::lock_guard<std::recursive_mutex> lock{mutex};
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", set);
  m.impl("resize_", resize);
  m.impl("record_stream", record_stream);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using Tensors = std::vector<at::Tensor>;
  constexpr py::call_guard<Locked> locked;

  m.def("start", [](int count, bool dry) {
    device_count = count, is_dry = dry;
    c10::SetAllocator(kType, &allocator);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
  });
  m.def("on_host", on_host);
  m.def("launch", launch, py::arg("name"), py::arg("reads"), py::arg("writes"), py::arg("seconds"),
        py::arg("after"), py::arg("bytes") = py::none());
  m.def("start_trace", [] { is_tracing = true, trace.clear(), note_peak(); }, locked);
  m.def("trace_length", [] { return trace.size(); }, locked);
  m.def("stop_trace", [] {
    is_tracing = false;
    return std::pair(std::move(trace), std::move(blocks_at_peak));
  }, locked);
  m.def("spend", [](double seconds) { return host.seconds += seconds; }, locked);
  m.def("host_waits", [] { return host_waits; }, locked);
  m.def("take_faults", [] { return std::exchange(faults, {}); }, locked);
  m.def("fail", [](const std::string& message) { fail(message); }, locked);
  m.def("hang", [] { use(current).hang = ++hangs; }, locked);
  m.def("refuse_stream_syncs", [](bool refuses) { refuses_stream_syncs = refuses; }, locked);
  m.def("block_of", [](const at::Tensor& tensor) {
    Block* block = block_at(tensor.const_data_ptr());
    return block ? block->serial : 0;
  }, locked);

  m.def("finish_host_copies", [](const at::Tensor& pinned, bool writes) {
    finish_host_copies(address_of(pinned), span(pinned), writes);
  }, locked);
  m.def("delay_host_copy", [](const at::Tensor& pinned, bool to_host) {
    delay_host_copy(address_of(pinned), span(pinned), to_host);
  }, locked);

  m.def("begin_capture", begin_capture, locked);
  m.def("end_capture", end_capture, locked);
  m.def("is_capturing", [] { return streams[current].capture != 0; }, locked);

  m.def("work", [](Tensors tensors, Tensors outputs) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<Work>(std::move(tensors), std::move(outputs));
  });
  m.def("unbox_reduce_op", [](const torch::jit::Object& boxed) {
    return *c10::IValue(boxed._ivalue()).toCustomClass<c10d::ReduceOp>();
  });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(m, "Backend").def(py::init<int, int>());
}

}  // namespace sim
