"""A model and batches for sequence parallelism, in which each row repeats its sample's id."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def token_rows(ids):
    tokens = torch.tensor([[sample] * 8 for sample in ids])
    return {"input_ids": tokens, "labels": tokens.clone(), "position_ids": torch.arange(8).repeat(len(ids), 1)}


def tiny_llama(size):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, use_cache=False, **sizes))
    model.seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: model.seen.append(given[0][:, 0].tolist()))
    return model
