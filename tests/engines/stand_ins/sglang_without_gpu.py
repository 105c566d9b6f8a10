"""Importing this lets SGLang's cache run with no GPU."""

import sys
from pathlib import Path
from unittest import mock

import torch

# SGLang imports torchvision, whose wheel has its operators only for CUDA. Nothing here calls them.
# It lies apart, since vLLM would import it too.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}",
                         "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
sys.path.append(str(Path(sys.prefix) / "vision"))

# The host pools are SGLang's own, but no driver is there to pin them.
mock.patch("sglang.srt.mem_cache.pool_host.common._cuda_host_register").start()
