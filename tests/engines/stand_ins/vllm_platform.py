"""Runs the CUDA wheel of vLLM on a CPU: its own CPU platform, less the compiled kernels."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """This is the runner that needs no Triton."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = "vllm_kernels.Worker"
