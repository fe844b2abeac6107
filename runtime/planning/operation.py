"""What an operation is to the code that all of them share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .call import Call
from .planner import Outcome, Planner

DTypeLike = object  # a dtype of any array library, or its name


@dataclass(frozen=True, eq=False)
class Operation:
    """A call is planned in three steps, each of which takes the result of the one before.

    `infer` checks the call and declares its results. It needs no device, so torch can use it on symbolic sizes.
    `choose` picks the kernels, from the call alone. It returns None if there is nothing to compute.
    `bind` queues the launches, and works out their arguments with plain arithmetic.
    """

    name: str
    arrays: tuple[str, ...]  # the names of its positional arrays
    options: Any  # a class of named tuples
    dtypes: Collection[str]  # those that any of its arrays may have
    infer: Callable[[Call[Any]], Any]
    choose: Callable[[Planner, Any], Any]
    bind: Callable[[Planner, Any], Outcome]
    optional_arrays: tuple[str, ...] = ()  # these are passed by name, as an expression's operands are
    outputs: tuple[str, ...] = ("out",)  # the names of all that it can return
    results: Callable[[Any], tuple[str, ...]] | None = None  # or those of its named tuple, if its options decide them
    repack_advice: str = ""  # how a caller avoids a hidden copy
    prepares_weights: bool = False  # it runs once, not in a model's forward pass, and `Library.plan` does not know it
    check_results: Callable[[Any, Any], None] | None = None  # a call waits, and gives it the options and the results


class Caller(Protocol):
    """What an operation's public method needs of the library that it is a method of."""

    _name: str | None  # of the kernel or family that the user has chosen

    def _call(
        self,
        op: Operation,
        name: str | None,
        options: Any,
        arrays: tuple[Any, ...],
        operands: Mapping[str, Any] | None,
        named: dict[str, Any],
        out: Any,
        stream: object,
        sms: int | None,
        /,
    ) -> Any:
        """`operands` is the argument of that name, and `named` has the other operands and the optional arrays."""

    def _describe(self, array: Any, /) -> tuple[tuple[int, ...], str]:
        """Its shape and dtype."""

    def _draw_seed(self, like: Any, /) -> Any:
        """An array of one random int64 beside `like`, if the library has a generator."""
        return None
