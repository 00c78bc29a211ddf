"""Compiles a model.pt2 to machine code with AOTInductor, for infer.cpp to run. It needs torch and a C++ compiler.

python examples/libtorch/compile_pt2.py out/model.pt2 out/compiled.pt2
"""

import sys

import torch
from torch._inductor import aoti_compile_and_package  # Torch documents it under this name, underscore and all.

exported, compiled = sys.argv[1:]
aoti_compile_and_package(torch.export.load(exported), package_path=compiled)
