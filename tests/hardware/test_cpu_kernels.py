import torch

from kdtool.hardware.cpu_kernels import use_fast_depthwise


def test_fast_depthwise_preserves_gradients():
    conv, x = torch.nn.Conv2d(4, 4, 5, 2, 2, groups=4), torch.randn(2, 4, 3, 3, requires_grad=True)
    expected = torch.autograd.grad(conv(x).square().sum(), (x, conv.weight))
    with use_fast_depthwise(conv):
        torch.testing.assert_close(torch.autograd.grad(conv(x).square().sum(), (x, conv.weight)), expected)
    assert "forward" not in vars(conv)
