"""Makes a GEMM call one product with as few batches as it can, and chooses its kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.driver import Device
from ...core.errors import ArgumentError, no_kernel
from ...core.manifest import Kernel
from ...planning.arguments import HostScalar
from ...planning.planner import Planner
from ...planning.select import Estimate, Selection
from ...planning.views import View, merged_stride
from ...product.addends import Addend
from ...product.bind import MAX_EXTENT, Product
from ...product.choose import ProductRequest, Usable, b_parts, layout_for_b, layout_of, row_bytes
from ...product.invariance import uncut
from ...product.outputs import Outputs
from ...product.ports import allow_in_place
from ...product.reductions import reduce_nothing
from ...product.schedule import Problem
from ...product.spec import spec_of
from .infer import Checked
from .pairs import suits_stages


@dataclass(frozen=True)
class GemmRequest(ProductRequest):
    usable: Usable
    empty: bool = False  # K is 0
    stages_addends: bool = False  # that is the quicker way to multiply them

    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        alike = self.with_types(kernels, name)
        made = [kernel for kernel in alike if kernel.spec.get("empty")]
        if self.empty and made:
            return made[:1]
        if len(made) == len(alike):
            raise ArgumentError(f"kernel '{name}' serves only K = 0.") if name else no_kernel(self.config())
        usual = self.with_schedule([kernel for kernel in alike if kernel not in made])
        suited = [x for x in usual if spec_of(x).staged_addends == self.stages_addends or not spec_of(x).stages]
        return suited if any(spec_of(x).stages for x in suited) else usual

    def estimate(self, kernel: Kernel, problem: Problem, device: Device, sms: int) -> Estimate:
        return self.usable.estimate(kernel, problem, device, sms, self.asked)

    def with_rows(self, problem: Problem, rows: range) -> Iterable[Problem]:
        return problem.buckets_of(rows)


class Chosen(NamedTuple):
    checked: Checked
    product: Product
    problem: Problem
    selection: Selection


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    checked = checked._replace(asked=uncut(checked.asked)) if planner.invariant else checked
    product = broadcast(checked)
    allow_in_place(planner, product.formula, product.operands, product.outputs)
    product = _folded(product)
    a, b, outputs = product.a, product.b, product.outputs

    # Only 16-bit elements may lie along M, and only beside others.
    layout = (
        ("a", layout_of(a, "row", "col") if a.size == b[0].size == 2 else "row"),
        ("b", layout_for_b(planner, b[0], checked.types)),
    )
    staged = bool(product.addends) and suits_stages(product, dict(layout), may_copy=not planner.avoid_repacks)
    kinds = Usable.of(a, b), bool(a.shape[-1] == 0), staged and not planner.invariant
    request = GemmRequest("gemm", checked.types, layout, checked.asked, *kinds, invariant=planner.invariant)
    selector = planner.selector(request)
    if not outputs.elements:
        reduce_nothing(planner, product.formula, outputs)
        return None
    *batch, m, n = outputs.shape
    pitches = [row_bytes(x) if x else 0 for x in (a, b[0], outputs.first_matrix(product.formula))]
    problem = Problem.of(m, n, a.shape[-1], math.prod(batch), checked.types.out_bytes, pitches)
    return Chosen(checked, product, problem, selector.select(problem.bucket(), problem[:4]))


def broadcast(checked: Checked) -> Product:
    a, b, shape = checked.a, checked.b, checked.outputs.shape
    (*batch, m, _), k = shape, a.shape[-1]
    depth = k + sum(x.a.shape[-1] for x in checked.addends)
    if any(size > MAX_EXTENT for size in (m, b.shape[-1], depth, math.prod(batch))):
        raise ArgumentError(f"M, N, K and the number of batches must each be at most {MAX_EXTENT:,}.")
    return Product(
        a.broadcast((*batch, m, k)),
        tuple(x.broadcast((*batch, *x.shape[-2:])) for x in b_parts(b.transposed(), checked.formula)),
        checked.outputs,
        checked.formula,
        {name: _spread(checked.operands[name], kind, shape) for name, kind in checked.formula.operands},
        scales=tuple(x and x.broadcast(tuple(batch)) for x in checked.scales),
        addends=tuple(Addend(*(x.broadcast((*batch, *x.shape[-2:])) for x in pair)) for pair in checked.addends),
    )


def _spread(operand: View | HostScalar, kind: str, shape: tuple[int, ...]) -> View | HostScalar:
    """Gives a vector or a matrix the output's axes."""
    if isinstance(operand, HostScalar) or kind in ("device_scalar", "indexed"):
        return operand
    if kind != "element":
        operand = operand.reshaped((*operand.shape, 1), (*operand.strides, 0))
    return (operand.transposed() if kind == "column" else operand).broadcast(shape)


def _folded(product: Product) -> Product:
    """Batches that share B, and whose rows follow on from each other, are more rows of one product."""
    (*batch, m, n), formula = product.outputs.shape, product.formula
    weights = *product.b, *(x.b for x in product.addends)
    if not batch or batch[-1] * m > MAX_EXTENT or any(part.strides[-3] for part in weights):
        return product
    of_a, of_b = product.scales
    if (of_a and of_a.extent > 1) or (of_b and of_b.view.strides[-3]):
        return product
    kinds, arrays = dict(formula.plain_arrays), product.operands | product.outputs.views
    named = {name: x for name, x in arrays.items() if isinstance(x, View)}
    if formula.knows_its_rows or any(len(named[name].shape) > len(x[0].args) for name, x in formula.indexed.items()):
        return product
    if any(kind == "column" and named[name].strides[-3] for name, kind in kinds.items()):
        return product
    names, views = [*kinds, *(name for name in formula.outputs if name not in formula.indexed)], []
    for view in (
        product.a,
        *(named[name] for name in names),
        *([of_a.view] if of_a else ()),
        *(x.a for x in product.addends),
    ):
        if (stride := merged_stride(view.shape[-3:-1], view.strides[-3:-1])) is None:
            return product
        shape = (*batch[:-1], batch[-1] * m, view.shape[-1])
        views.append(view.reshaped(shape, (*view.strides[:-3], stride, view.strides[-1])))
    addends = [Addend(views.pop(), _unrepeated(x.b)) for x in reversed(product.addends)]
    scales = of_a and of_a._replace(view=views.pop()), of_b and of_b._replace(view=_unrepeated(of_b.view))
    named |= zip(names, views[1:], strict=True)
    outputs = Outputs((*views[0].shape[:-1], n), len(batch) - 1, {name: named[name] for name in formula.outputs})
    b, operands = tuple(map(_unrepeated, product.b)), product.operands | {name: named[name] for name in kinds}
    return _folded(Product(views[0], b, outputs, formula, operands, scales=scales, addends=tuple(addends[::-1])))


def _unrepeated(view: View) -> View:
    """Without its last batch axis."""
    return view.reshaped(view.shape[:-3] + view.shape[-2:], view.strides[:-3] + view.strides[-2:])
