import torch


class ScalingMeta:
    def __init__(self, qtype, window_size=1):
        self.qtype, self.window_size = qtype, window_size
        self.scale, self.scale_inv, self.amax = torch.ones(()), torch.ones(()), torch.zeros(window_size)
        self.amax_counter = torch.zeros((), dtype=torch.int32)

    def reset_scaling_factor(self):
        if self.amax.max() > 0:
            self.scale.copy_(2 ** (self.qtype.largest / self.amax.max()).log2().floor())


class ScalingTensor:
    """Like the real one it is no torch.Tensor, and only `float` gives its values."""

    grad = None

    def __init__(self, value, meta):
        self.value, self.meta, self.qtype, self.shape = value, meta, meta.qtype, value.shape

    def float(self):
        return self.value * self.meta.scale_inv

    def cast(self, qtype):
        return self if qtype == self.qtype else self.float().cast(qtype)

    def copy_(self, src):
        if not isinstance(src, ScalingTensor) or src.qtype != self.qtype:
            raise TypeError("The input should be a ScalingTensor of the same type")
        self.value, self.meta = src.value, src.meta


def _cast(tensor, qtype, meta=None):
    """Scales come from the tensor itself until the window has filled, and from then on from the window."""
    meta = meta or ScalingMeta(qtype)
    meta.amax[0] = max(meta.amax[0], tensor.detach().abs().max())
    if meta.amax_counter < meta.window_size:
        meta.reset_scaling_factor()
    meta.scale_inv.copy_(1 / meta.scale)
    scaled = (tensor.detach().float() * meta.scale).clamp(-qtype.largest, qtype.largest)
    spacing = 2.0 ** ((torch.frexp(scaled).exponent - 1).clamp(min=qtype.least_exponent) - qtype.mantissa_bits)
    return ScalingTensor((scaled / spacing).round() * spacing, meta)


torch.Tensor.cast = _cast
