"""A real vLLM in a process of its own, which takes its orders as lines of JSON.

The tests and the benchmark both use it. Run as a program, this file is that process.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
HERE = Path(__file__).resolve().parent


def connector(address, **settings):
    return {"kv_connector": "KvdConnector", "kv_connector_module_path": "kvd.engines.vllm",
            "kv_role": "kv_both", "kv_connector_extra_config": {"address": address, **settings}}


def tier(address, **settings):
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 128 << 20,
                "secondary_tiers": [{"type": "KvdTier", "module_path": "kvd.engines.vllm",
                                     "address": address, **settings}]}}


class Vllm:
    def __init__(self, transfer=None, python=sys.executable, log=None, **options):
        """transfer is what --kv-transfer-config takes, and options are further ones of vLLM's."""
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
        env["PYTHONPATH"] = os.pathsep.join([str(HERE / "stand_ins"), env.get("PYTHONPATH", "")])
        env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        # One rank needs only one process, and each further one would import vLLM again.
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int("pipeline_parallel_size" in options))
        self.process = subprocess.Popen(
            [python, __file__, json.dumps({"kv_transfer_config": transfer, **options})],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=env)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.stdin.close()
        if failure:
            self.process.terminate()
        self.process.wait()
        self.process.stdout.close()

    def send(self, order, **arguments):
        print(json.dumps([order, arguments]), file=self.process.stdin, flush=True)

    def receive(self):
        if not (line := self.process.stdout.readline()):
            raise OSError(f"vLLM exited with {self.process.wait()}")
        return json.loads(line)

    def call(self, order, **arguments):
        self.send(order, **arguments)
        return self.receive()


class Orders:
    def __init__(self, options):
        # Only the server's process has vLLM.
        from vllm import LLM

        self.llm = LLM(**{
            "model": MODEL, "dtype": "float32", "enforce_eager": True, "block_size": BLOCK_TOKENS,
            "max_model_len": 1024, "max_num_seqs": 2, "max_num_batched_tokens": 256,
            "kv_cache_memory_bytes": 256 << 20, "enable_chunked_prefill": True,
            "disable_log_stats": False, "kernel_config": {"enable_jit_warmup": False}, **options})

    def generate(self, prompts, tokens=8, salt=None, length=None):
        """Answers the prompts together. length cuts each to that many tokens."""
        from vllm import SamplingParams

        encode = self.llm.get_tokenizer().encode
        asked = [{"prompt_token_ids": encode(prompt)[:length],
                  **({"cache_salt": salt} if salt else {})} for prompt in prompts]
        began = time.perf_counter()
        answers = self.llm.generate(
            asked, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True),
            use_tqdm=False)
        return [{"tokens": list(one.outputs[0].token_ids), "text": one.outputs[0].text,
                 "ended": one.outputs[0].finish_reason, "prompt": len(one.prompt_token_ids),
                 "cached": one.num_cached_tokens, "seconds": time.perf_counter() - began}
                for one in answers]

    def _total(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == name)

    def external_hits(self):
        return self._total("vllm:external_prefix_cache_hits")

    def preemptions(self):
        return self._total("vllm:num_preemptions")

    def _finish_transfers(self):
        """An engine in this process goes on only when it is told to."""
        core = getattr(self.llm.llm_engine.engine_core, "engine_core", None)
        while core and core.scheduler.has_requests():
            self.llm.llm_engine.step()

    def forget(self, connector_too=False):
        """Empties the engine's own cache, which it refuses while a block is still in use."""
        self._finish_transfers()
        deadline = time.monotonic() + 60
        while not self.llm.reset_prefix_cache(reset_connector=connector_too):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self._finish_transfers()
        return True


if __name__ == "__main__":
    # vLLM logs to the standard output, so the replies get that descriptor to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders = Orders(json.loads(sys.argv[1]))
    for line in sys.stdin:
        order, arguments = json.loads(line)
        print(json.dumps(getattr(orders, order)(**arguments)), file=replies, flush=True)
    orders.llm.llm_engine.engine_core.shutdown()
