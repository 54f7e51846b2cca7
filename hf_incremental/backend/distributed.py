"""Work that the processes of a job share.

Nothing here communicates outside `distributed_context`. So whatever a script calls on one process alone, also from a
callback, stays on that process.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from hf_incremental.errors import IncrementalError

if TYPE_CHECKING:
    from transformers import TrainingArguments

# Tensors on the host travel through the device, in parts of so many values.
_PART = 2**24


@dataclass
class _Job:
    index: int = 0
    count: int = 1
    device: torch.device | None = None
    failed: bool = False
    """Whether all processes already know of a failure."""


_ALONE = _Job()
_job = ContextVar("job", default=_ALONE)


@contextmanager
def distributed_context(args: TrainingArguments) -> Iterator[None]:
    """Every process must enter this, with its `TrainingArguments`. An error on one of them is raised on all."""
    if args.world_size == 1 or _job.get() is not _ALONE:
        yield
        return
    job = _Job(args.process_index, args.world_size, args.device)
    token = _job.set(job)
    try:
        yield
        gathered(None)
    except Exception as error:
        if not job.failed:
            # This meets the others' next exchange, whichever that is.
            kind = type(error) if isinstance(error, IncrementalError) else RuntimeError
            _exchanged(kind(f"Process {job.index} failed: {error if kind is type(error) else repr(error)}"), None)
        raise
    finally:
        _job.reset(token)


def process_count() -> int:
    return _job.get().count


def is_main() -> bool:
    return _job.get().index == 0


def own_share[T](items: Iterable[T]) -> Iterator[T]:
    """This process's items, when all take turns."""
    return islice(items, _job.get().index, None, process_count())


def gathered[T](value: T) -> list[T]:
    """Each process's value. Tensors that travelled arrive on the CPU."""
    if process_count() == 1:
        return [value]
    found = _exchanged(None, value)
    if failure := next((failure for failure, _ in found if failure), None):
        _job.get().failed = True
        raise failure
    return [theirs for _, theirs in found]


def all_shares[T](own: Iterable[T]) -> list[T]:
    """The inverse of `own_share`."""
    shares = gathered(list(own))
    return [shares[at % len(shares)][at // len(shares)] for at in range(sum(map(len, shares)))]


def from_main[T](value: T) -> T:
    return gathered(value if is_main() else None)[0]  # type: ignore[return-value]


def alone[T](compute: Callable[[], T]) -> T:
    """This process does all of some work that would be shared."""
    context = copy_context()
    context.run(_job.set, _ALONE)
    return context.run(compute)


def on_main[T](compute: Callable[[], T]) -> T:
    """The main process computes a value on its own, and all get it."""
    return from_main(alone(compute) if is_main() else None)  # type: ignore[return-value]


def any_process(flag: bool) -> bool:
    """Cheaper than `gathered`, but it does not hear of a failure."""
    if process_count() == 1:
        return flag
    distributed.all_reduce(count := torch.tensor([int(flag)], device=_job.get().device))
    return bool(count)


def give_up_exchanges() -> None:
    """The error that is being raised is for the launcher to pass on, by ending the job."""
    if process_count() > 1:
        _job.get().failed = True


def sum_in_place(tensors: Iterable[Tensor]) -> None:
    _in_place(tensors, distributed.all_reduce if process_count() > 1 else None)


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    _in_place(tensors, (lambda part: distributed.broadcast(part, 0)) if process_count() > 1 else None)


def shard[T](rows: Sequence[T], index: int, count: int) -> tuple[list[T], bool]:
    """A process's rows of a batch, and whether it is idle. An idle one gets a row all the same, which must count for
    nothing: every process has to take part in each pass of a wrapped model."""
    own = list(rows[index::count])
    return own or [rows[0]], not own


def _in_place(tensors: Iterable[Tensor], collective: Callable[[Tensor], object] | None) -> None:
    if collective is None:
        return
    tensors = [tensor.detach() for tensor in tensors]
    shapes = gathered([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    if any(theirs != shapes[0] for theirs in shapes):
        _job.get().failed = True
        raise IncrementalError("The processes hold different models or rows. Give each the same, and all of them.")
    for tensor in tensors:
        whole = tensor.contiguous()
        for part in whole.view(-1).split(_PART):
            collective(sent := part.to(_job.get().device))
            part.copy_(sent)
        tensor.copy_(whole)


def _exchanged(failure: Exception | None, value: Any) -> list[tuple[Exception | None, Any]]:
    # Unlike `pickle`, this writes the storage behind many views once, and lets the reader choose the device.
    torch.save((failure, value), written := io.BytesIO())
    found: list[Any] = [None] * process_count()
    distributed.all_gather_object(found, written.getvalue())
    return [torch.load(io.BytesIO(data), "cpu", weights_only=False) for data in found]
