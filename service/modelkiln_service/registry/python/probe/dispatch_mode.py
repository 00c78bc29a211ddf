"""The base class of the torch dispatch modes that are active while a plugin is traced."""

from modelkiln.torch_compat import TorchDispatchMode


class TraceMode(TorchDispatchMode):
    """A dispatch mode under which `torch.cond` and the other higher-order operators still run."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`torch.cond` compiles its branches. Under a mode that forbids that, it is broken for the whole process."""
        return True
