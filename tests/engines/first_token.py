"""For the benchmark: prints vLLM's times to the first token, with a cold kvd and a warm one.

    first_token.py ADDRESS TOKENS REPEATS
"""

import json
import sys

from vllm_server import BLOCK_TOKENS, Vllm, connector

address, length, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
times = {"cold": [], "warm": []}
room = length + 1
with Vllm(connector(address), max_model_len=room, max_num_batched_tokens=room) as engine:
    engine.call("generate", prompts=["The first request of all is slower."], tokens=1)
    for repeat in range(repeats):
        prompt = " ".join(f"Line {line} of story {repeat}." for line in range(length))
        for state, hits in (("cold", 0), ("warm", (length - 1) // BLOCK_TOKENS * BLOCK_TOKENS)):
            answer, = engine.call("generate", prompts=[prompt], tokens=1, length=length)
            if answer["cached"] != hits or not engine.call("forget"):
                sys.exit(f"a {state} kvd gave {answer['cached']} tokens, and not {hits}")
            times[state].append(answer["seconds"] * 1000)
print(json.dumps(times))
