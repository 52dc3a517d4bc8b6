import numpy as np
import onnx
import torch
import torch.nn.functional as F
from model import Net
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

torch.manual_seed(0)
x = torch.randn(3000, 16)
y = (x @ torch.randn(16, 5)).argmax(1)
net = Net()
opt = torch.optim.Adam(net.parameters(), 5e-3)
for _ in range(200):
    i = torch.randint(2000, (64,))
    opt.zero_grad()
    F.cross_entropy(net(x[i]), y[i]).backward()
    opt.step()
with torch.no_grad():
    k = 256 / net.second(net.norm1(net.first(x)).relu()).norm(dim=1).quantile(0.8)
    net.second.weight *= k
    net.second.bias *= k
torch.save(net.eval().state_dict(), "weights.pt")
np.savez("test.npz", x=x[2000:].numpy(), y=y[2000:].numpy())
torch.onnx.export(
    net,
    (x[:2],),
    "a.onnx",
    input_names=["x"],
    output_names=["logits"],
    dynamic_axes={"x": {0: "n"}},
    dynamo=False,
)
half = OnnxModel(convert_float_to_float16(onnx.load("a.onnx"), keep_io_types=True))
half.topological_sort()
onnx.save(half.model, "b.onnx")
