"""Back ends that make kvd the KV cache of LLM servers.

Each engine loads its own by name: kvd.engines.vllm, kvd.engines.lmcache or kvd.engines.sglang.
Importing this package imports none of them.
"""
