"""Every private PyTorch name that this package uses, and every difference between versions.

The rest of the package reaches them as `compat.NAME`, whichever file here defines them.
Only `frames` and `patches` are imported by name.
"""

# ruff: noqa: E402, F403 (the check must come before the imports that could fail)

from mfsdp_comm.torch_support import require_names

require_names(
    "mfsdp-fsdp2",
    """
    torch.Tensor._backward_hooks
    torch.Tensor._base
    torch.Tensor._post_accumulate_grad_hooks
    torch.Tensor._version
    torch.UntypedStorage._cdata
    torch.UntypedStorage._swap_data_ptr_
    torch._C.DisableTorchFunction
    torch._C.TensorBase._make_wrapper_subclass
    torch._C.TensorBase._use_count
    torch._C._DisableFuncTorch
    torch._C._FunctionBase._sequence_nr
    torch._C._SetExcludeDispatchKeyGuard
    torch._C._TorchDispatchModeKey.FAKE
    torch._C._are_functorch_transforms_active
    torch._C._autograd._get_sequence_nr
    torch._C._autograd._profiler_enabled
    torch._C._autograd._unsafe_set_version_counter
    torch._C._construct_storage_from_data_pointer
    torch._C._current_graph_task_id
    torch._C._dispatch_has_kernel_for_dispatch_key
    torch._C._dispatch_tls_set_dispatch_key_excluded
    torch._C._functorch.is_functorch_wrapped_tensor
    torch._C._get_accelerator
    torch._C._get_dispatch_mode
    torch._C._has_storage
    torch._C._is_fwd_grad_enabled
    torch._C._is_torch_function_all_disabled
    torch._C._len_torch_dispatch_stack
    torch._C._set_conj
    torch._C._set_grad_enabled
    torch._C._set_neg
    torch._C._set_throw_on_mutable_data_ptr
    torch._C._storage_Use_Count
    torch._C._storage_address
    torch._C._swap_tensor_impl
    torch._assert_async
    torch._compile._disable_dynamo
    torch._dynamo.exc.Unsupported
    torch._foreach_copy_
    torch._foreach_norm
    torch._foreach_zero_
    torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
    torch._guards.CompileContext.try_get
    torch._ops.OpOverload
    torch.autograd.Variable._execution_engine.queue_callback
    torch.autograd.forward_ad._current_level
    torch.autograd.graph._engine_run_backward
    torch.distributed._composable.contract.REGISTRY_KEY
    torch.distributed._composable.contract.STATE_KEY
    torch.distributed._composable_state._insert_module_state
    torch.distributed._composable_state._module_state_mapping
    torch.distributed._functional_collectives.AsyncCollectiveTensor
    torch.distributed.device_mesh.DeviceMesh._concatenate
    torch.distributed.device_mesh.DeviceMesh._flatten
    torch.distributed.device_mesh.DeviceMesh._get_root_mesh
    torch.distributed.distributed_c10d._get_default_store
    torch.distributed.distributed_c10d._get_default_timeout
    torch.distributed.distributed_c10d._new_process_group_helper
    torch.distributed.distributed_c10d._pg_names
    torch.distributed.distributed_c10d._world.pg_group_ranks
    torch.distributed.fsdp._fully_shard._fsdp_common.TrainingState
    torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState()._auto_reshard_after_forward
    torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState()._is_root
    torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState()._state_ctx
    torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._root_post_backward_final_callback
    torch.distributed.tensor.DTensor._local_tensor
    torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers
    torch.distributed.tensor.DTensor._spec
    torch.distributed.tensor._dtensor_spec.DTensorSpec
    torch.distributed.tensor._dtensor_spec.TensorMeta
    torch.distributed.tensor.placement_types._StridedShard
    torch.nn.Module()._modules
    torch.nn.Module()._non_persistent_buffers_set
    torch.nn.Module()._parameters
    torch.nn.Module()._state_dict_hooks
    torch.nn.Module._apply
    torch.nn.Module._get_name
    torch.nn.Module._register_load_state_dict_pre_hook
    torch.nn.Module._register_state_dict_hook
    torch.ops.aten.add.Tensor._schema
    torch.optim.Optimizer._process_value_according_to_param_policy
    torch.optim._muon._adjust_lr
    torch.optim._muon._zeropower_via_newtonschulz
    torch.optim.optimizer._foreach_supported_types
    torch.utils._foreach_utils._foreach_supported_types
    torch.utils._python_dispatch.TorchDispatchMode
    torch.utils._python_dispatch._disable_current_modes
    torch.utils._python_dispatch._get_current_dispatch_mode_stack
    torch.utils._python_dispatch.return_and_correct_aliasing
    torch.utils._pytree.tree_leaves
    """,
)

from .autograd import *
from .composable import *
from .distributed import *
from .dtensor import *
from .dynamo import *
from .fsdp2_state import *
from .functions import *
from .interception import *
from .modules import *
from .no_grad import *
from .operators import *
from .optimizers import *
from .pipelining import *
from .stock_fsdp2 import *
from .storage import *
from .storage_access import *
from .subclass_dispatch import *
from .subgroups import *
from .tensors import *
from .transforms import *
