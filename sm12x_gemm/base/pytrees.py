"""Makes the public classes that hold tensors into pytrees, so that they can be inputs of torch.export and its like."""

from typing import Any

from torch.utils._pytree import GetAttrKey, register_pytree_node


def register_tensor_holder(kind: type, tensors: tuple[str, ...], constants: tuple[str, ...]) -> None:
    """The two tuples name all the arguments of the class, which are its attributes too."""

    def context(holder: Any) -> list[Any]:
        return [getattr(holder, name) for name in constants]

    register_pytree_node(
        kind,
        lambda holder: ([getattr(holder, name) for name in tensors], context(holder)),
        lambda leaves, values: kind(**dict(zip(tensors + constants, (*leaves, *values), strict=True))),
        flatten_with_keys_fn=lambda holder: (
            [(GetAttrKey(name), getattr(holder, name)) for name in tensors],
            context(holder),
        ),  # type: ignore[misc]
        serialized_type_name=f"sm12x_gemm.{kind.__name__}",
    )
