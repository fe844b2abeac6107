"""Runs torchvision's ResNet-50 and MobileNetV2 with every convolution on our kernels, beside torch.

Both sides fold batch norm into the filters. Ours also fuses the bias, the activation and the residual add.
"""

import argparse
import copy
from typing import Any

import torch
import torchvision
from torch import fx, nn
from torch.fx.experimental.optimization import fuse

import cutlass_codegen as codegen
from cutlass_codegen.bench.timing import microseconds
from cutlass_codegen.runtime import Library

ACTIVATIONS = {nn.ReLU: "relu", nn.ReLU6: "relu6"}


class FusedConv(nn.Module):  # type: ignore[misc]
    def __init__(self, kernels: Library, conv: nn.Conv2d, epilogue: str) -> None:
        super().__init__()
        self.kernels, self.epilogue = kernels, epilogue
        self.filter, self.bias = kernels.pack_filter(conv.weight, dtype=torch.float16), conv.bias.detach()
        self.geometry = {key: getattr(conv, key) for key in ("stride", "padding", "dilation", "groups")}

    def forward(self, x: torch.Tensor, **residual: torch.Tensor) -> Any:
        return self.kernels.conv2d(
            x, self.filter, layout="nchw", epilogue=self.epilogue, bias=self.bias, **self.geometry, **residual
        )


def on_our_kernels(folded: fx.GraphModule, kernels: Library) -> fx.GraphModule:
    """Replaces each convolution, with the add and the activation that follow it, by one call."""
    model = copy.deepcopy(folded)
    modules = dict(model.named_modules())
    convs = [node for node in model.graph.nodes if isinstance(modules.get(node.target), nn.Conv2d)]
    fused = {}

    def only_user(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def absorb(node: fx.Node, user: fx.Node) -> None:
        user.replace_all_uses_with(node)
        model.graph.erase_node(user)

    for node in convs:
        epilogue, user = "acc + bias[n]", only_user(node)
        if user and user.op == "call_function" and user.target.__name__ == "add":
            (other,) = set(user.args) - {node}
            if other < node:  # otherwise the other branch comes later, and takes the add
                epilogue += " + residual[m, n]"
                node.kwargs = {"residual": other}
                absorb(node, user)
                user = only_user(node)
        if user and (activation := ACTIVATIONS.get(type(modules.get(user.target)))):
            epilogue = f"{activation}({epilogue})"
            absorb(node, user)
        fused[node.target] = FusedConv(kernels, modules[node.target], epilogue)
    model.half()  # what is left to torch: the pooling and the classifier
    for name, module in fused.items():
        model.add_submodule(name, module)
    model.recompile()
    return model


def load(name: str, images: torch.Tensor, pretrained: bool) -> fx.GraphModule:
    model = torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None).cuda()
    if not pretrained:  # random weights need statistics that suit them, and damped branches as training would leave
        for key, module in model.named_modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                nn.init.constant_(module.weight, 0.2 if key.endswith(("bn3", "conv.3")) else 1.0)
                nn.init.constant_(module.bias, 0.5)
        model(images)
    return fuse(model.eval())


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(name: str, kernels: Library, batch: int, size: int, pretrained: bool, compiled: bool) -> None:
    images = torch.randn(batch, 3, size, size, device="cuda").half().contiguous(memory_format=torch.channels_last)
    folded = load(name, images.float(), pretrained)
    expected = copy.deepcopy(folded).double()(images[:4].double())
    models = [copy.deepcopy(folded).half().to(memory_format=torch.channels_last), on_our_kernels(folded, kernels)]
    if compiled:
        models[0] = torch.compile(models[0], fullgraph=True, dynamic=False)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        errors = [float((model(images)[:4] - expected).norm() / expected.norm()) for model in models]
        print(f"{name}: the logits are off float64's by {errors[0]:.1e} in torch and {errors[1]:.1e} on our kernels")
        if not errors[1] <= 2 * errors[0]:
            raise SystemExit("Our error is more than twice torch's.")
        theirs, ours = microseconds([lambda _: models[0](images), lambda _: models[1](images)], sets=1, rough_us=3000)
    print(
        f"{name}: {theirs / 1e3:.3f} ms in torch, {ours / 1e3:.3f} ms on our kernels: {theirs / ours:.2f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="of each image")
    parser.add_argument("--pretrained", action="store_true", help="download weights instead of drawing them")
    parser.add_argument("--compile", action="store_true", help="put torch's side through torch.compile")
    arguments, kernels = parser.parse_args(), codegen.jit()
    torch.manual_seed(0)
    for name in ("resnet50", "mobilenet_v2"):
        compare(name, kernels, arguments.batch, arguments.size, arguments.pretrained, arguments.compile)


if __name__ == "__main__":
    main()
