import torch
import torch.nn.functional as F
from model import Finder, data
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

torch.manual_seed(0)
net = Finder()
x, y, at = data(2000, 0)
opt = torch.optim.Adam(net.parameters(), 1e-2)
for _ in range(300):
    i = torch.randint(2000, (64,))
    out = net(x[i])
    opt.zero_grad()
    (
        F.l1_loss(out[:, :2], at[i]) / 640
        + F.binary_cross_entropy(out[:, 2:], F.one_hot(y[i], 3).float())
    ).backward()
    opt.step()
torch.save(net.eval().state_dict(), "weights.pt")
torch.onnx.export(
    net,
    (x[:2],),
    "a.onnx",
    input_names=["x"],
    output_names=["out"],
    dynamic_axes={"x": {0: "n"}},
    dynamo=False,
)


class Reader(CalibrationDataReader):
    def __init__(self):
        self.rest = iter(x[:256].split(32))

    def get_next(self):
        b = next(self.rest, None)
        return None if b is None else {"x": b.numpy()}


quantize_static(
    "a.onnx",
    "b.onnx",
    Reader(),
    activation_type=QuantType.QUInt8,
    weight_type=QuantType.QInt8,
    per_channel=True,
)
