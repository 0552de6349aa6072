"""Maps a network's tensors to their stored keys, in models and in checkpoints."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from insonify_sims.problem import map_names
from insonify_training.serialization.weight_keys import INLINED_MODULES, MODULE_KEYS


class StoredMember(NamedTuple):
    """A parameter, buffer or submodule, with its dotted Python name and stored key."""

    name: str
    key: str
    value: Tensor | nn.Module


def iterate_members(module: nn.Module) -> Iterator[StoredMember]:
    """Yield the module's members at every depth, in stored order. A shared one recurs."""
    members = sorted(_list_children(module), key=lambda member: isinstance(member.value, nn.Module))
    for member in members:
        yield member
        if isinstance(member.value, nn.Module):
            for name, key, value in iterate_members(member.value):
                yield StoredMember(f"{member.name}.{name}", f"{member.key}.{key}", value)


def encode_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the module's state under its stored keys."""
    keys = _map_state_names(module)
    # Copies, as safetensors refuses tied or strided tensors, which a user's encoder may have.
    return {keys[name]: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Invert `encode_weights`. Raises ValueError if the tensors belong to another network."""
    keys = _map_state_names(module)
    error = ValueError("it describes another network than the weights hold")
    if set(keys.values()) != set(tensors):
        raise error
    try:
        module.load_state_dict({name: tensors[key] for name, key in keys.items()})
    except RuntimeError as cause:
        raise error from cause


def _map_state_names(module: nn.Module) -> dict[str, str]:
    keys = {member.name: member.key for member in iterate_members(module)}
    names = module.state_dict()
    if unmapped := [name for name in names if name not in keys]:
        raise TypeError(f"{unmapped[0]} has no stored key: add it to MODULE_KEYS.")
    return {name: keys[name] for name in names}


def _list_children(module: nn.Module) -> list[StoredMember]:
    """List the direct members, with those of an inlined submodule in its place."""
    values = dict[str, Tensor | nn.Module](
        module.named_parameters(recurse=False, remove_duplicate=False)
    )
    values.update(module.named_buffers(recurse=False, remove_duplicate=False))
    # `named_children` would skip the second name of a module that is registered twice.
    descendants = module.named_modules(remove_duplicate=False)
    values.update((name, child) for name, child in descendants if name and "." not in name)
    members = []
    for name, key in MODULE_KEYS.get(type(module), map_names(*values)).items():
        value = values.get(name)
        if isinstance(value, nn.Module) and type(value) in INLINED_MODULES:
            children = _list_children(value)
            members += [child._replace(name=f"{name}.{child.name}") for child in children]
        elif value is not None:
            members.append(StoredMember(name, key, value))
    return members
