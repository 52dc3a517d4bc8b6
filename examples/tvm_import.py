"""Import the UNet into Apache TVM, with L2Norm as one Relax call. Needs the tvm extra."""

from typing import Any

import torch
import tvm
from tvm import relax, te
from tvm.relax.frontend.torch import from_exported_program

from runner.models.rewrites.l2norm import Fused
from runner.models.unet import UNet


def l2norm(x: te.Tensor, weight: te.Tensor, eps: float) -> te.Tensor:
    batch, channels, height, width = x.shape
    k = te.reduce_axis((0, channels))
    squares = te.compute(
        (batch, height, width), lambda n, i, j: te.sum(x[n, k, i, j] * x[n, k, i, j], axis=k)
    )
    return te.compute(
        x.shape, lambda n, c, i, j: weight[c] * x[n, c, i, j] / (te.sqrt(squares[n, i, j]) + eps)
    )


def convert(node: torch.fx.Node, importer: Any) -> relax.Var:
    x, weight, eps = node.args
    return importer.block_builder.emit_te(l2norm, importer.env[x], importer.env[weight], eps)


def main() -> None:
    torch.manual_seed(0)
    model, images = UNet(channels=3, classes=4).eval(), torch.randn(1, 3, 64, 64)
    expected = model(images).detach()
    model.add_module("skip", Fused(model.skip))
    program = torch.export.export(model, (images,))
    module = from_exported_program(program, custom_convert_map={"l2norm.default": convert})
    print("L2Norm calls:", module["main"].script().count("l2norm"))

    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    [output] = machine["main"](tvm.runtime.tensor(images.numpy()))
    print("Largest difference from PyTorch:", abs(output.numpy() - expected.numpy()).max())


if __name__ == "__main__":
    main()
