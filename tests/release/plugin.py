"""A user's own layer, with weights and a buffer that is not stored."""

import torch


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("gain", torch.full((4,), 2.0), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.gain.to(x.dtype)
