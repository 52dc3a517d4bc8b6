import torch
import torch.nn.functional as F
from a import prepare
from model import network, pictures

torch.manual_seed(0)
images, y = pictures(800, 0)
x, y = prepare(images), torch.from_numpy(y)
net = network()
opt = torch.optim.Adam(net.parameters(), 1e-2)
for _ in range(250):
    i = torch.randint(800, (32,))
    opt.zero_grad()
    F.cross_entropy(net(x[i]), y[i]).backward()
    opt.step()
torch.save(net.eval().state_dict(), "weights.pt")
torch.onnx.export(
    net, (x[:2],), "model.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
)
