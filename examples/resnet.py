"""Classifies a photograph with a pretrained ResNet-18 from timm, in torch and then from a bundle.

First: codegen emit --config examples/models.yaml --out models && codegen build models
"""

import argparse
import copy

import timm
import torch
from matplotlib import cbook
from PIL import Image

from cutlass_codegen import runtime
from cutlass_codegen.bench.timing import microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="models")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name of timm's, or local-dir:FOLDER")
    parser.add_argument("--image", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    original = (
        timm.create_model(arguments.model, pretrained=True)
        .eval()
        .to("cuda", torch.float16, memory_format=torch.channels_last)
    )
    image = timm.data.create_transform(**timm.data.resolve_model_data_config(original))(
        Image.open(arguments.image).convert("RGB")
    )
    x = image.repeat(64, 1, 1, 1).to("cuda", torch.float16, memory_format=torch.channels_last)

    model = copy.deepcopy(original)
    swapped = runtime.torch.swap(model, runtime.load(arguments.bundle, compile=False))
    theirs, ours = original(x)[0].float(), model(x)[0].float()
    peer, time = microseconds([lambda _: original(x), lambda _: model(x)], sets=1, rough_us=1000)
    error = (ours - theirs).norm() / theirs.norm()
    print(f"{len(swapped)} layers swapped; class {ours.argmax()} against {theirs.argmax()}; off by {error:.4f}")
    print(f"a batch of 64: {time:,.0f} µs against {peer:,.0f}, {peer / time:.2f} times as fast")


if __name__ == "__main__":
    main()
