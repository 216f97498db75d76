"""How a value gets into a provider's memory and out of it: directly, exported, or copied."""

from typing import Any, Literal

from mortise.providers import Provider, Tensor, ValueType
from mortise.providers.run_state import record_copy
from mortise.providers.tensors import HOST, Context, NotShareable
from mortise.providers.tensors.bound import adopt, copy_into, is_elastic, on_host, shared_with

Kind = Literal["direct", "exported", "copied"]


def home_of(provider: Provider | None) -> Context:
    """Where a partition takes and leaves its values. Without handles they are host arrays."""
    return provider.context if provider and provider.capabilities.preimported_io else HOST


def fits_a_handle(value_type: ValueType) -> bool:
    return value_type.dtype is not None and not value_type.dtype.hasobject


def negotiate(
    value_type: ValueType, source: Provider | None, target: Provider | None
) -> tuple[Kind, str]:
    """The best way from one partition to another, and why. None stands for the runtime."""
    giver, taker = home_of(source), home_of(target)
    if giver is taker is not HOST:
        return "direct", f"it stays on {giver.name}"
    for provider in (source, target):
        if provider and (reason := provider.copy_reason(value_type)):
            return "copied", reason
    if giver is taker:
        return "direct", "both sides use the same memory"
    common = [kind for kind in taker.kinds if kind in giver.kinds]
    if not common:
        return "copied", f"{giver.name} and {taker.name} have no kind of memory in common"
    if not (source and source.capabilities.preimported_io):
        maker = source.name if source else "the runtime"
        return "copied", f"{maker} does not align its results as {taker.name} needs"
    return "exported", f"{giver.name} lends its {common[0]} memory to {taker.name}"


def handle_for(tensor: Tensor, provider: Provider | None) -> Tensor:
    """A handle on the same memory that the provider can use, or else `NotShareable`."""
    if provider is None:
        raise NotShareable("control flow works on arrays")
    can = provider.capabilities
    if not can.preimported_io:
        raise NotShareable(f"{provider.name} works on arrays")
    if tensor.parent is not None:
        if not can.sub_tensors:
            raise NotShareable(f"{provider.name} takes no sub-tensors")
        if not (can.sub_tensor_packing or tensor.is_contiguous):
            raise NotShareable(f"{provider.name} takes no sub-tensors with gaps")
    return shared_with(tensor, provider.context)


def deliver(value: Any, name: str, provider: Provider | None) -> Any:
    """An input as the provider takes it."""
    if not isinstance(value, Tensor):
        return value
    try:
        return handle_for(value, provider)
    except NotShareable as refusal:
        return on_host(value, name, str(refusal))


def settle(result: Any, target: Tensor, name: str, why: str) -> None:
    """Bring an output that was computed elsewhere into the tensor that is bound to it."""
    if not (is_elastic(target) and adopt(target, result)):
        copy_into(target, result, name)
        record_copy(name, target.nbytes, why)
