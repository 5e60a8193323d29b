"""Tiny real models and tokenizers, and the plain computations that Retort is compared with."""

import json
import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
import trl
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from retort.example import Example
from retort.io import bundled
from retort.tokenization.chat_template import choose_template
from retort.tokenization.encoder import TokenSequence

VOCABULARY = 512
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "llama": {},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 8},
    "gemma": {"head_dim": 16},
    "gemma2": MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED | {"head_dim": 16},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "phi3": {"sliding_window": 8},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "cohere": {"logit_scale": 0.25},
    "mixtral": EXPERTS | {"num_local_experts": 4, "sliding_window": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "head_dim": 16},
    # Its window reaches attention only through the mask.
    "qwen2_moe": EXPERTS
    | MIXED
    | {"num_experts": 4, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "gpt_oss": EXPERTS | MIXED | {"num_local_experts": 4, "head_dim": 16},
}
# Models with recurrent or convolutional layers, which can't share a Pack's row.
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
HYBRIDS = {"qwen3_5_text": DELTA_NET, "lfm2": {"layer_types": ["conv", "full_attention"]}, "mamba": {"state_size": 4}}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
# The text model's settings, and the vision tower's.
MULTIMODAL = {
    "gemma3": (MIXED | {"head_dim": 16}, TOWER | {"image_size": 28, "patch_size": 14}),
    "gemma4": (
        {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 8,
            "layer_types": MIXED["layer_types"] * 2,
            "head_dim": 16,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCABULARY,
            "final_logit_softcapping": 30.0,
            "pad_token_id": 0,
        },
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "mistral3": ({"model_type": "mistral", "head_dim": 16}, TOWER | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_vl": (
        {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        QWEN_TOWER | {"deepstack_visual_indexes": [1], "num_position_embeddings": 16},
    ),
    "llama4": (
        {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 32},
        TOWER
        | {"image_size": 28, "patch_size": 14, "vision_output_dim": 32, "intermediate_size": 128}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "qwen3_5": (DELTA_NET, QWEN_TOWER | {"num_position_embeddings": 16}),
}
CHATML = ("<|endoftext|>", "<|im_end|>", "<|im_start|>")
COLOURS = {"sky": "blue", "grass": "green", "blood": "red", "snow": "white"}


def model(kind="llama", **changes):
    torch.manual_seed(0)
    if kind in MULTIMODAL:
        text, vision = MULTIMODAL[kind]
        config = transformers.AutoConfig.for_model(kind, text_config=SHAPE | text | changes, vision_config=dict(vision))
        return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float()
    config = transformers.AutoConfig.for_model(kind, **SHAPE | (ARCHITECTURES | HYBRIDS).get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float()


def template_path(name):
    """TRL ships the real templates of many models."""
    return Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"


def tokenizer_for(template, **arguments):
    """A tokenizer with one of TRL's templates, whose markup is in special tokens as in its maker's."""
    path = template_path(template)
    markup = re.findall(r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>", path.read_text())
    words = tokenizer(("<s>", "</s>"))
    words.add_tokens(sorted(set(markup)), special_tokens=True)
    words.chat_template = choose_template(words, str(path), arguments)
    return words


def tokenizer(special=CHATML, *, sentencepiece=False, add_bos=False):
    """The first special token is BOS and the second EOS."""
    backend = Tokenizer.from_str(_trained(tuple(special), sentencepiece))
    if add_bos:
        backend.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=special[0], eos_token=special[1])


@cache
def _trained(special, sentencepiece):
    text = bundled.locate("bundled:support_answers.jsonl").read_text().splitlines() + ["a\n\nb\n\n\nc: d"] * 500
    backend = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        backend.train_from_iterator(text, trainers.BpeTrainer(vocab_size=256, special_tokens=list(special)))
        saved = json.loads(backend.to_str())
        saved["model"]["vocab"] |= {f"<0x{byte:02X}>": 256 + byte for byte in range(256)}
        return json.dumps(saved)
    words = pre_tokenizers.Split(Regex(r"\n+| ?\w+| ?[^\w\s]+"), "isolated")  # as in Llama 3, line breaks stay together
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=list(special), initial_alphabet=alphabet)
    backend.train_from_iterator(text, trainer)
    return backend.to_str()


def sentencepiece_llama(folder):
    """With a tokenizer of Llama 2's kind, which llama.cpp can convert."""
    import sentencepiece

    Path(folder).mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=str(bundled.locate("bundled:support_answers.jsonl")),
        model_prefix=f"{folder}/tokenizer",
        vocab_size=VOCABULARY,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    words = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    return save(Path(folder), words=words, bos_token_id=1, eos_token_id=2)


def save(folder, kind="llama", words=None, **changes):
    if words is None:
        words = tokenizer()
        words.chat_template = template_path("smollm2").read_text()
    words.save_pretrained(folder)
    model(kind, **changes).save_pretrained(folder)
    return folder


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return Example("row", [{"role": "system", "content": system}] * bool(system) + messages)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def nonsense(rng, words=4):
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(words))


def colour_rows(count=120):
    """A task that a tiny random model learns in seconds."""
    rng = random.Random(0)
    things = [list(COLOURS)[index % len(COLOURS)] for index in range(count)]
    return [{"prompt": f"{nonsense(rng, 2)} {thing}", "completion": COLOURS[thing]} for thing in things]


def shuffled(rows, seed):
    """The same prompts, each with some other row's answer."""
    answers = random.Random(seed).sample([row["completion"] for row in rows], len(rows))
    return [row | {"completion": answer} for row, answer in zip(rows, answers, strict=True)]


def sequences():
    """Two shared prefixes, a nested one, a repeat, a sequence inside another, and one longer than a block."""
    rng = np.random.default_rng(0)

    def tokens(count):
        return rng.integers(3, VOCABULARY, count)

    first, second, question = tokens(20), tokens(11), tokens(6)
    rows = [np.concatenate([first, tokens(n)]) for n in (3, 17, 150)]
    rows += [np.concatenate([first, question, tokens(n)]) for n in (4, 9)]
    rows += [np.concatenate([second, tokens(n)]) for n in (5, 30)]
    rows += [tokens(2), tokens(140), rows[1], rows[2][:40]]
    weights = [(rng.random(len(row)) < 0.5).astype(np.float32) for row in rows]
    for row in weights:
        row[0], row[-1] = 0, 1
    return [TokenSequence(row.astype(np.int32), weight) for row, weight in zip(rows, weights, strict=True)]


def stock_loss(network, some_sequences):
    """The mean loss over supervised tokens, from transformers' own loss, one example at a time."""
    total = sum(int(sequence.weights.sum()) for sequence in some_sequences)
    loss = 0
    for sequence in some_sequences:
        ids = torch.tensor(sequence.ids, dtype=torch.long, device=network.device)[None]
        labels = ids.masked_fill(torch.tensor(sequence.weights == 0, device=ids.device), -100)
        loss = loss + network(input_ids=ids, labels=labels, use_cache=False).loss * sequence.weights.sum() / total
    return loss


def take_gradients(network):
    gradients = {name: p.grad for name, p in network.named_parameters() if p.requires_grad}
    network.zero_grad(set_to_none=True)
    return gradients


def pair_rows(count=120):
    """Preference pairs with a rule that a tiny random model learns in seconds."""
    rng = random.Random(0)
    return [
        {
            "prompt": nonsense(rng, 2),
            "chosen": f"{nonsense(rng, 1)} thank you",
            "rejected": nonsense(rng, rng.choice([1, 3])),
        }
        for _ in range(count)
    ]


def documents(count=30):
    """Of 1 to 8 sentences that share their wording, and a few words of their own."""
    rng = random.Random(0)
    sentences = [[f"Your order of {nonsense(rng, 2)} is on its way." for _ in range(1 + at % 8)] for at in range(count)]
    return [{"text": " ".join(some)} for some in sentences]
