"""vLLM finds this through the entry point beside it, in each of its processes."""


def platform():
    return "vllm_platform.Platform"
