"""Two engines share the KV blocks of a common prefix:  python share_kv_blocks.py"""

import contextlib
import hashlib

import headrace

BLOCK_TOKENS = 16
BLOCK_BYTES = 128 << 10
POOL_BLOCKS = 64
# Everything besides the tokens that changes a block's bytes. A model's name alone would outlive its weights.
IDENTITY = {"weights": "example-model@0e9e39f", "dtype": "bfloat16", "layout": "layer,kv,token,head", "rank": "0/1"}
# An engine can compute a block again, so it goes on without the cache.
OUTAGES = (headrace.UnavailableError, headrace.UnconfirmedError, headrace.TimedOutError)


def block_keys(identity: dict[str, str], tokens: list[int]) -> list[str]:
    """Each key covers the identity and all tokens up to its block's end, so it always means the same bytes."""
    keys, chain = [], hashlib.sha256(repr(sorted(identity.items())).encode())
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        chain.update(repr(tokens[end - BLOCK_TOKENS : end]).encode())
        keys.append(chain.hexdigest())
    return keys


class Engine:
    def __init__(self) -> None:
        client = headrace.Client()
        self.bucket = client.bucket("kv", time_limit=5)
        pool = client.allocate(POOL_BLOCKS * BLOCK_BYTES)
        self.blocks = [pool[start : start + BLOCK_BYTES] for start in range(0, len(pool), BLOCK_BYTES)]

    def prefill(self, tokens: list[int]) -> int:
        """Returns how many blocks it did not have to compute."""
        keys = block_keys(IDENTITY, tokens)
        try:
            lengths = self.bucket.get_many_into(keys, self.blocks[: len(keys)])
        except OUTAGES as error:
            lengths = error.results or []
        reused = [*(length == BLOCK_BYTES for length in lengths), False].index(False)
        computed = dict(zip(keys[reused:], self.blocks[reused:], strict=False))
        for key, block in computed.items():
            block[:] = hashlib.shake_128(key.encode()).digest(BLOCK_BYTES)  # Stands in for the model.
        with contextlib.suppress(*OUTAGES):
            self.bucket.put_many(computed, if_absent=True)
        return reused


def main() -> None:
    client = headrace.Client()
    if "kv" not in [bucket["name"] for bucket in client.list_buckets()]:
        client.create_bucket("kv", immutable=True)
    first, second, system_prompt = Engine(), Engine(), list(range(8 * BLOCK_TOKENS))
    print(f"the first engine reused {first.prefill(system_prompt + [1] * 40)} blocks")
    print(f"the second engine reused {second.prefill(system_prompt + [2] * 40)} blocks")
    assert first.blocks[:8] == second.blocks[:8]


if __name__ == "__main__":
    main()
