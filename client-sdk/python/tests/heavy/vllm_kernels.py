"""Plain torch in place of vLLM's CPU kernels, which its own wheels lack. The rest of an engine then runs as it is.

They do only what the tests' model needs: causal attention, greedy sampling and no drafts.
"""

import itertools

import torch
from vllm import _cpu_ops
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


def spans(states, starts):
    """Each request's row in the runner's state, and its place among the step's tokens."""
    return zip(states.tolist(), itertools.starmap(slice, itertools.pairwise(starts.tolist())), strict=False)


def gather_block_table_cpu(table, output, states, *_):
    output[: len(states)] = table[states]


def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, _is_enabled, padding):
    slots.fill_(padding)
    for state, span in spans(states, starts):
        slots[span] = table[state, positions[span] // block_size] * block_size + positions[span] % block_size


def prepare_prefill_inputs_cpu(inputs, _next_tokens, states, starts, all_tokens, prefill_lengths, computed):
    for state, span in spans(states, starts):
        if computed[state] < prefill_lengths[state]:
            inputs[span] = all_tokens[state, computed[state] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (state, span) in enumerate(spans(states, starts)):
        lengths[row] = computed[state] + span.stop - span.start
        positions[span] = torch.arange(computed[state], lengths[row])


def combine_sampled_and_draft_tokens_cpu(inputs, states, sampled, starts, lengths, prefill_lengths, *_):
    for row, (state, span) in enumerate(spans(states, starts)):
        if lengths[row] > prefill_lengths[state]:
            inputs[span.stop - 1] = sampled[state].item()
    return starts[1 : len(states) + 1].long() - 1


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def post_update_cpu(states, computed, last_sampled, _counts, sampled, counts, _rejected, starts, all_tokens, lengths):
    for row, (state, span) in enumerate(spans(states, starts)):
        computed[state] += span.stop - span.start
        if counts[row]:
            last_sampled[state] = all_tokens[state, lengths[state]] = sampled[row, 0]
            lengths[state] += 1


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = keys
    value_cache[slots // block_size, :, slots % block_size] = values


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **given):
    for row, span in spans(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distances = torch.arange(length - (span.stop - span.start), length)[:, None] - torch.arange(length)
        is_seen = (distances >= 0) & (distances < (given["sliding_window"] if given["sliding_window"] > 0 else length))
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, is_seen, scale=given["scale"], enable_gqa=True
        ).transpose(0, 1)


def install():
    # On x86, vLLM insists on a runner that needs Triton.
    CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    for name, function in globals().items():
        if name.endswith("_cpu") or name.startswith("cpu_"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, function)
