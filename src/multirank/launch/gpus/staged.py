"""A process group for ranks that share a GPU, which NCCL refuses.

Each collective copies its tensors to the host, lets gloo move them, and copies the result back. So
everything else runs on the device: kernels, streams, allocator. The group is gloo's own, and each
`c10d` operator gets a kernel for the device, through `torch.library`. These sit below DDP's
reducer, DTensor and compiled code. Arguments are read by name, as their order has changed.
"""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

NAME = "staged"
_CPU = torch.device("cpu")
_KINDS = {int(kind): kind for kind in dist.ReduceOp.RedOpType.__members__.values()}


class _Host:
    """One group's collectives on the host. Data travels as bytes, so every dtype can."""

    def __init__(self, boxed: Any) -> None:
        group = dist.ProcessGroup.unbox(boxed)
        self.boxed, self.gloo = boxed, group._get_backend(_CPU)
        self.rank, self.size = group.rank(), group.size()

    def gather(self, tensor: Tensor) -> list[Tensor]:
        mine = _bytes(tensor)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        self.gloo.allgather([parts], [mine]).wait()
        return parts

    def broadcast(self, data: Tensor, root: int) -> Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self.gloo.broadcast([data], options).wait()
        return data

    def reduce(self, tensor: Tensor, boxed: Any) -> Tensor:
        """16-bit numbers are summed in fp32, and rounded once."""
        narrow = tensor.element_size() < 4
        wide = torch.float32 if tensor.is_floating_point() else torch.int32
        total = tensor.detach().to(_CPU, copy=True).to(wide if narrow else tensor.dtype)
        total = total.contiguous()
        if "op" not in boxed._method_names():
            return self._reduce_unread(total, boxed).to(tensor.dtype)
        kind = _KINDS[boxed.op()]
        if kind == dist.ReduceOp.PREMUL_SUM:
            total *= float(dist.ReduceOp.unbox(boxed).__getstate__()[1])
        options = dist.AllreduceOptions()
        is_sum = kind in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM)
        options.reduceOp = dist.ReduceOp.SUM if is_sum else kind
        self.gloo.allreduce([total], options).wait()
        return (total / self.size if kind == dist.ReduceOp.AVG else total).to(tensor.dtype)

    def _reduce_unread(self, total: Tensor, boxed: Any) -> Tensor:
        """Older torch hides from Python which reduction it is. So torch's own kernel is given it,
        the one for sparse tensors, which takes dense ones too. Gloo refuses an average by name."""
        operator = torch.ops.c10d.allreduce_.default
        rest = {"sparse_indices": None, "async_op": True, "timeout": -1}
        given = [
            [total],
            self.boxed,
            boxed,
            *(rest[a.name] for a in operator._schema.arguments[3:]),
        ]
        try:
            dist.Work.unbox(operator._op_dk(torch._C.DispatchKey.SparseCPU, *given)[1]).wait()
        except RuntimeError as error:
            if "ReduceOp.AVG" not in str(error):
                raise
            self.gloo.allreduce([total]).wait()
            return total / self.size
        return total

    def exchange(self, parts: Sequence[Tensor], wanted: Sequence[Tensor]) -> Sequence[Tensor]:
        sent = [_bytes(part) for part in parts]
        sizes = [part.numel() * part.element_size() for part in wanted]
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=_CPU)
        counts = [len(part) for part in sent]
        self.gloo.alltoall_base(received, torch.cat(sent), sizes, counts).wait()
        return received.split(sizes)


def _bytes(tensor: Tensor) -> Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=_CPU)
    flat.view(tensor.shape).copy_(tensor.detach())  # waits for the current stream, as NCCL does
    return flat.view(torch.uint8)


def _put(target: Tensor, data: Tensor) -> None:
    size = target.numel() * target.element_size()
    if (given := data.numel() * data.element_size()) != size:
        raise RuntimeError(f"a collective has {given} bytes for a tensor of {size}")
    if size:
        # `data`, as a real collective leaves autograd's version counter alone.
        target.data.copy_(data.clone().view(-1).view(target.dtype).view(target.shape))


def _put_each(targets: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    for target, part in zip(targets, parts, strict=True):
        _put(target, part)


def _all_reduce(host: _Host, tensors: list[Tensor], reduce_op: Any) -> Any:
    _put_each(tensors, [host.reduce(tensor, reduce_op) for tensor in tensors])
    return tensors


def _reduce(host: _Host, tensors: list[Tensor], reduce_op: Any, root_rank: int) -> None:
    total = host.reduce(tensors[0], reduce_op)
    if host.rank == root_rank:
        _put(tensors[0], total)


def _broadcast(host: _Host, tensors: list[Tensor], root_rank: int) -> Any:
    _put_each(tensors, [host.broadcast(_bytes(tensor), root_rank) for tensor in tensors])
    return tensors


def _all_gather(host: _Host, output_tensors: Any, input_tensors: list[Tensor]) -> Any:
    """NCCL takes parts of unequal sizes too."""
    for outputs, mine in zip(output_tensors, input_tensors, strict=True):
        _put_each(outputs, host.exchange([mine] * host.size, outputs))
    return output_tensors


def _all_gather_flat(host: _Host, output_tensor: Tensor, input_tensor: Tensor) -> Any:
    _put(output_tensor, torch.cat(host.gather(input_tensor)))
    return output_tensor


def _all_gather_flats(host: _Host, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    return [_all_gather_flat(host, *pair) for pair in zip(outputs, inputs, strict=True)]


def _reduce_scatter(host: _Host, output_tensors: Any, input_tensors: Any, reduce_op: Any) -> Any:
    for output, parts in zip(output_tensors, input_tensors, strict=True):
        _put(output, [host.reduce(part, reduce_op) for part in parts][host.rank])
    return output_tensors


def _reduce_scatter_flat(
    host: _Host, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any
) -> Any:
    total = host.reduce(input_tensor, reduce_op).view(-1)
    _put(output_tensor, total.tensor_split(host.size)[host.rank])
    return output_tensor


def _reduce_scatter_flats(host: _Host, outputs: Any, inputs: Any, reduce_op: Any) -> Any:
    pairs = zip(outputs, inputs, strict=True)
    return [_reduce_scatter_flat(host, *pair, reduce_op) for pair in pairs]


def _gather(host: _Host, output_tensors: Any, input_tensors: Any, root_rank: int) -> None:
    parts = host.gather(input_tensors[0])
    if host.rank == root_rank:
        _put_each(output_tensors[0], parts)


def _gather_flat(host: _Host, output_tensor: Tensor, input_tensor: Tensor, root_rank: int) -> Any:
    whole = torch.cat(host.gather(input_tensor))
    if host.rank == root_rank:
        _put(output_tensor, whole)
    return output_tensor


def _scatter(host: _Host, output_tensors: Any, input_tensors: Any, root_rank: int) -> Any:
    parts = input_tensors[0] if host.rank == root_rank else output_tensors[:1] * host.size
    whole = host.broadcast(torch.cat([_bytes(part) for part in parts]), root_rank)
    _put(output_tensors[0], whole.tensor_split(host.size)[host.rank])
    return output_tensors


def _all_to_all(host: _Host, output_tensors: Any, input_tensors: Any) -> Any:
    _put_each(output_tensors, host.exchange(input_tensors, output_tensors))
    return output_tensors


def _all_to_all_flat(
    host: _Host, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any
) -> Any:
    def cut(tensor: Tensor, sizes: list[int]) -> Any:
        return tensor.data.split(sizes) if sizes else tensor.data.tensor_split(host.size)

    _all_to_all(host, cut(output, output_split_sizes), cut(input, input_split_sizes))
    return [output]


def _barrier(host: _Host) -> None:
    host.gloo.barrier(dist.BarrierOptions()).wait()


def _send(host: _Host, tensors: list[Tensor], dst: int, tag: int) -> Any:
    return _later(host.gloo.send([_bytes(tensors[0])], dst, tag), lambda: None, tensors)


def _receive(host: _Host, tensors: list[Tensor], src: int, tag: int) -> Any:
    data = _bytes(tensors[0])
    return _later(host.gloo.recv([data], src, tag), lambda: _put(tensors[0], data), tensors)


def _later(work: Any, then: Callable[[], None], tensors: list[Tensor]) -> Any:
    """Two ranks may each send before either receives, so these two must not block."""
    future = torch.futures.Future()

    def finish() -> None:
        try:
            work.wait()
            then()
            future.set_result(tensors)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    return future


_KERNELS: dict[str, Callable[..., Any]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gather_flat,
    "allgather_into_tensor_coalesced_": _all_gather_flats,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_flat,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_flats,
    "gather_": _gather,
    "gather_into_tensor_": _gather_flat,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_flat,
    "barrier": _barrier,
    "send": _send,
    "recv_": _receive,
}


def _kernel(schema: Any, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    names = list(inspect.signature(collective).parameters)[1:]
    # The copy back to the device returns when it is done, so no stream has anything to wait for.
    future = result = collective(_Host(given["process_group"]), *(given[n] for n in names))
    if not isinstance(result, torch.futures.Future):
        future = torch.futures.Future()
        future.set_result([result] if isinstance(result, Tensor) else result)
    work = _create_work_from_future(future).boxed()
    return (result, work) if len(schema.returns) == 2 else work


@functools.cache
def register(device_type: str) -> Any:
    """From here on, this process stages every collective on that kind of device."""
    devices = sorted({"cpu", device_type})
    dist.Backend.register_backend(NAME, dist.ProcessGroupGloo, devices=devices)
    library = torch.library.Library("c10d", "IMPL")
    # Dynamo never sees into NCCL. It would trace these, where compiled code has a graph break.
    untraced = torch.compiler.disable(_kernel)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, collective in _KERNELS.items():
            if operator := getattr(torch.ops.c10d, name, None):
                kernel = functools.partial(untraced, operator.default._schema, collective)
                library.impl(name, kernel, torch._C._dispatch_key_for_device(device_type))
    return library  # the cache keeps it, and with it the registration


@functools.cache
def take_the_place_of_nccl() -> None:
    """For code that asks for NCCL by name, or for the default. Every group is made here."""
    c10d = dist.distributed_c10d
    make = c10d._new_process_group_helper
    signature = inspect.signature(make)

    def make_staged(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if "nccl" in given["backend"] or given["backend"] == dist.Backend.UNDEFINED:
            given["backend"] = dist.Backend(NAME)
        if given["backend"] == NAME:
            of_nccl = given.keys() & {"device_id", "backend_options", "pg_options"}
            given |= dict.fromkeys(of_nccl)
        return make(**given)

    c10d._new_process_group_helper = make_staged
