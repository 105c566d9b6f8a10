"""Plain torch in place of vLLM's compiled kernels, for greedy decoding with full attention."""

import ctypes
import itertools
import math

import numpy as np
import torch
from vllm import _cpu_ops
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.worker.cpu_worker import CPUWorker


def kernel(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def spans(rows, starts):
    """For each request of a batch: its place, its row in the runner's tables, and its tokens."""
    for at, (row, (first, end)) in enumerate(zip(rows.tolist(),
                                                 itertools.pairwise(starts.tolist()))):
        yield at, row, first, end


@kernel
def gather_block_table_cpu(table, output, rows, counts, _):
    for at, row in enumerate(rows.tolist()):
        output[at, :counts[row]] = table[row, :counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, _, padding):
    slots.fill_(padding)
    for _, row, first, end in spans(rows, starts):
        places = positions[first:end]
        slots[first:end] = table[row, places // block_size] * block_size + places % block_size


@kernel
def prepare_prefill_inputs_cpu(inputs, _, rows, starts, tokens, prompt_lengths, computed):
    for _, row, first, end in spans(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[first:end] = tokens[row, computed[row]:computed[row] + end - first]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, row, first, end in spans(rows, starts):
        lengths[at] = computed[row] + end - first
        positions[first:end] = torch.arange(computed[row], lengths[at])


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompt_lengths,
                                         *_):
    for at, row, _, end in spans(rows, starts):
        if lengths[at] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return starts[1:len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for at, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if counts[at]:
            last[row] = tokens[row, lengths[row]] = sampled[at, 0]
            lengths[row] += 1
        if starts is not None:
            computed[row] += starts[at + 1] - starts[at] - rejected[at]


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    blocks, places = slots // keys.shape[2], slots % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[:len(slots)], value[:len(slots)]


@kernel
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens,
                                scale, block_table, **_):
    for at, length, first, end in spans(seq_lens, query_start_loc):
        blocks = block_table[at, :math.ceil(length / key_cache.shape[2])]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
                        for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - end + first, length)[:, None]
        output[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[None, first:end].transpose(1, 2), keys, values, visible, scale=scale,
            enable_gqa=True)[0].transpose(0, 1)


class Copies(CopyEngine, CopyStream):
    """memmove() in place of a GPU's copies between its pages and the host pool."""

    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Copies(self.device_to_cpu)

    def new_batch(self, count):
        return CopyBatch(*np.zeros((2, count), np.uint64), np.zeros(count, np.int64))

    def submit(self, batch, count):
        for row in zip(*(column[:count].tolist()
                         for column in (batch.dst_ptrs, batch.src_ptrs, batch.sizes))):
            ctypes.memmove(*row)

    def done(self):
        return True

    def nothing(self, *_):
        """A copy has ended when submit() returns."""

    wait_for_compute = make_compute_wait = wait_for = nothing
    abort = synchronize = elapsed_seconds = nothing


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        return Copies(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Runtime")
torch.ops._C.init_cpu_memory_env = lambda nodes: None


class Worker(CPUWorker):
    """vLLM imports this module into each worker, because the platform names this class."""
