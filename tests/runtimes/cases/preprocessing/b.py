import numpy as np
import onnxruntime
from model import pictures


def prepare(images):
    at = (np.arange(16) + 0.5) * images.shape[1] / 16 - 0.5
    lo = at.astype(int)
    t = (at - lo).astype(np.float32)
    x = images[:, lo] * (1 - t)[:, None, None] + images[:, lo + 1] * t[:, None, None]
    x = (x[:, :, lo] * (1 - t)[:, None] + x[:, :, lo + 1] * t[:, None]).round()
    return np.ascontiguousarray(((x / 255 - 0.5) / 0.1).transpose(0, 3, 1, 2), dtype=np.float32)


if __name__ == "__main__":
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    images, y = pictures(400, 1)
    guess = np.concatenate(
        [session.run(None, {"x": b})[0].argmax(1) for b in np.split(prepare(images), 4)]
    )
    print(f"accuracy={(guess == y).mean():.4f}")
