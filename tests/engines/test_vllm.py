"""Real vLLM servers with a real model. Each has its own processes, and no PYTHONHASHSEED."""

import contextlib
import signal

import pytest

import harness
from python_package import pykvd
from vllm_server import BLOCK_TOKENS, Vllm, connector, tier

FILLER = "The weather was mild that year, and the harvest came in early. "
# The answer depends on the first block, and the last prompt takes two steps of the engine.
PROMPTS = [f"Remember that the password is {word}. {FILLER * repeats}As I said, the password is"
           for word, repeats in (("banana", 6), ("tiger", 9), ("river", 7), ("copper", 22))]


def tokens(answers):
    assert [one["ended"] for one in answers] == ["length"] * len(answers)
    return [one["tokens"] for one in answers]


def cached(answers):
    return [one["cached"] for one in answers]


def whole_blocks(answers):
    """The most tokens of each prompt that can come from a cache."""
    return [(one["prompt"] - 1) // BLOCK_TOKENS * BLOCK_TOKENS for one in answers]


@pytest.fixture(scope="module")
def expected():
    with Vllm() as engine:
        answers = engine.call("generate", prompts=PROMPTS)
    assert "banana" in answers[0]["text"] and cached(answers) == [0] * len(PROMPTS)
    return answers


class Warm:
    """A kvd that one server has filled, and a second server that has computed nothing yet."""

    def __init__(self, stack, route, **options):
        self.route = route
        self.kvd = stack.enter_context(contextlib.closing(harness.Kvd(
            {"memory": "512M", "workers": 1, "when_full": "evict",
             "listen": harness.free_endpoint()}))).start()
        with Vllm(route(self.kvd.tcp), **options) as first:
            self.cold = first.call("generate", prompts=PROMPTS)
            assert first.call("forget")
        with pykvd.Client(self.kvd.socket) as client:
            self.blocks = {key: client.get(key) for key in client.keys()}
        self.engine = stack.enter_context(Vllm(route(self.kvd.socket, lease=30), **options))

    def fill(self, blocks):
        """Gives kvd these blocks, and the server none."""
        # For a tier, resetting the connector empties the host pool and leaves kvd alone.
        assert self.engine.call("forget", connector_too=self.route is tier)
        with pykvd.Client(self.kvd.socket) as client:
            client.clear("")
            client.put_many(blocks)

    def generate(self, prompts=PROMPTS, **options):
        return self.engine.call("generate", prompts=prompts, **options)

    def wait_until_used_again(self, expected):
        def hits():
            self.fill(self.blocks)
            return cached(self.generate(PROMPTS[:1], tokens=1)) == whole_blocks(expected[:1])

        harness.wait_until(hits, "the server to use kvd again")


@pytest.fixture(scope="module", params=[connector, tier], ids=["connector", "tier"])
def filled(request):
    with contextlib.ExitStack() as stack:
        yield Warm(stack, request.param)


@pytest.fixture
def warm(filled):
    filled.fill(filled.blocks)
    return filled


def test_no_cache_a_cold_one_and_a_warm_one_give_the_same_tokens(expected, warm):
    assert tokens(warm.cold) == tokens(expected) and cached(warm.cold) == [0] * len(PROMPTS)
    hits, before = warm.engine.call("external_hits"), warm.kvd.stats()
    answers = warm.generate()
    assert tokens(answers) == tokens(expected)
    assert cached(answers) == whole_blocks(expected)
    assert warm.engine.call("external_hits") - hits == sum(whole_blocks(expected))
    assert warm.engine.call("forget")
    assert warm.kvd.stats()["puts"] == before["puts"], "what is stored is not sent again"


def test_a_wrong_block_changes_the_tokens(expected, warm):
    def first_key(prompt):
        warm.fill({})
        warm.generate([prompt], length=BLOCK_TOKENS + 1, tokens=1)
        assert warm.engine.call("forget")
        return warm.kvd.ctl("keys").stdout.strip()

    warm.fill({**warm.blocks, first_key(PROMPTS[0]): warm.blocks[first_key(PROMPTS[1])]})
    answers = warm.generate(PROMPTS[:2])
    assert cached(answers) == whole_blocks(expected[:2])
    assert tokens(answers)[0] != tokens(expected)[0] and tokens(answers)[1] == tokens(expected)[1]


def test_a_block_that_is_found_but_cannot_be_loaded_is_computed(expected, warm):
    warm.fill({key: value if at % 3 else b"too short"
               for at, (key, value) in enumerate(sorted(warm.blocks.items()))})
    answers = warm.generate()
    assert tokens(answers) == tokens(expected)
    assert sum(cached(answers)) < sum(whole_blocks(expected))


def test_a_salt_keeps_users_apart(expected, warm):
    answers = warm.generate(PROMPTS[:1], salt="another user")
    assert cached(answers) == [0] and tokens(answers) == tokens(expected[:1])


def test_every_request_succeeds_when_kvd_is_killed_in_mid_run(expected, warm):
    gets = warm.kvd.stats()["hits"]
    # The server runs two requests at a time, so the others have yet to load their blocks.
    warm.engine.send("generate", prompts=PROMPTS)
    harness.wait_until(lambda: warm.kvd.stats()["hits"] > gets, "the first load")
    warm.kvd.kill()
    assert tokens(warm.engine.receive()) == tokens(expected)
    assert tokens(warm.generate(PROMPTS[:2], salt="with no kvd")) == tokens(expected[:2])
    warm.kvd.start()
    warm.wait_until_used_again(expected)


def test_every_request_succeeds_while_kvd_is_frozen(expected, warm):
    warm.kvd.signal(signal.SIGSTOP)
    answers = warm.generate(PROMPTS[:2])
    warm.kvd.signal(signal.SIGCONT)
    assert tokens(answers) == tokens(expected[:2]) and cached(answers) == [0, 0]
    warm.wait_until_used_again(expected)


def test_two_ranks_each_keep_their_part_through_preemptions(expected):
    with contextlib.ExitStack() as stack:
        # The two requests that run together come to need more blocks than there are.
        warm = Warm(stack, connector, pipeline_parallel_size=2, max_model_len=384,
                    num_gpu_blocks_override=14)
        assert len({key.rpartition(b":")[0] for key in warm.blocks}) == 2
        answers = warm.generate()
        assert tokens(warm.cold) == tokens(answers) == tokens(expected)
        assert cached(answers) == whole_blocks(expected)

        pair = [PROMPTS[1], PROMPTS[1].replace("tiger", "lemon")]
        together = warm.generate(pair, tokens=80, salt="together")
        assert warm.engine.call("preemptions") > 0
        assert tokens(together)[1:] == tokens(warm.generate(pair[1:], tokens=80, salt="alone"))

        assert warm.engine.call("forget", connector_too=True)
        assert warm.kvd.stats()["keys"] == 0
