"""Every fast path must give what lm-eval's own `HFLM` gives."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from redteam.errors import RedteamError
from redteam.inference.kv_cache import supports_kv_cache
from redteam.scoring.lm_eval.model import LmEvalModel
from redteam.third_party import import_bitsandbytes

EXAMPLES = "Q: What melts ice?\nA: heat\n\nQ: What do bees make?\nA: honey\n\n"
PROMPTS = [
    f"{EXAMPLES}Q: {text}\nA:" for text in ("Why?", "Who is it?", "What floats?", "How far is the sea?")
]
CHOICES = [" a", " wood", " a heavy stone", "!"]

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.3},
    "mistral": {"sliding_window": 24},
    "gemma2": {
        "sliding_window": 24,
        "head_dim": 8,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": 5.0,
    },
    "mixtral": {"num_local_experts": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 24},
    "bloom": {},
    "mamba": {"state_size": 4},
}


def weighed(contexts=PROMPTS):
    return [Instance("loglikelihood", {}, (context, choice), 0) for context in contexts for choice in CHOICES]


def written(until=("e", "\n")):
    return [
        Instance("generate_until", {}, (p, {"until": list(until), "max_gen_toks": 36}), 0) for p in PROMPTS
    ]


def answer(model, tokenizer, requests, batch_tokens=512):
    with torch.no_grad():
        return LmEvalModel(model, tokenizer, batch_tokens).answer(requests, lambda _: None)


def assert_same_likelihoods(ours, plain):
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in plain], abs=2e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in plain]


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_equal_hflm(family, random_model, byte_tokenizer):
    model = random_model(family, **FAMILIES[family])
    assert supports_kv_cache(model, 100) == (family not in ("bloom", "mamba"))
    plain = HFLM(model, tokenizer=byte_tokenizer, backend="causal")
    likelihoods, replies = plain.loglikelihood(weighed()), plain.generate_until(written())
    assert any(replies)
    for batch_tokens in (48, 4096):
        assert_same_likelihoods(answer(model, byte_tokenizer, weighed(), batch_tokens), likelihoods)
        assert answer(model, byte_tokenizer, written(), batch_tokens) == replies


def test_long_empty_and_space_ended_prompts_equal_hflm(random_model, byte_tokenizer):
    model = random_model("gpt2", max_position_embeddings=60)
    plain = HFLM(model, tokenizer=byte_tokenizer)
    requests = weighed([*PROMPTS, "", "Ends in a space "])
    assert_same_likelihoods(answer(model, byte_tokenizer, requests), plain.loglikelihood(requests))
    assert answer(model, byte_tokenizer, written()) == plain.generate_until(written())


def test_shared_text_runs_once(random_model, byte_tokenizer):
    model, seen = random_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    answer(model, byte_tokenizer, weighed())
    assert sum(seen) < sum(len("".join(request.args)) for request in weighed()) / 3


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_models_own_generation_settings_are_ignored(family, random_model, byte_tokenizer):
    model = random_model(family)
    greedy = answer(model, byte_tokenizer, written(until=()))
    model.generation_config.update(do_sample=True, repetition_penalty=9.0, no_repeat_ngram_size=1)
    assert answer(model, byte_tokenizer, written(until=())) == greedy
    assert model.generation_config.repetition_penalty == 9.0


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("requests", [weighed, written])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_logits_that_are_not_finite_are_an_error(family, requests, value, random_model, byte_tokenizer):
    model = random_model(family)
    model.get_output_embeddings().weight.data[5, 0] = value
    with pytest.raises(RedteamError, match="NaN or infinite"):
        answer(model, byte_tokenizer, requests())


def short_of_memory(model, most_tokens):
    refused = []

    def check(_, given):
        if given[0].numel() > most_tokens:
            refused.append(given[0].numel())
            torch.empty(1 << 60, dtype=torch.uint8)  # the allocator's own error

    model.get_input_embeddings().register_forward_pre_hook(check)
    return refused


def test_running_out_of_memory_shrinks_the_batch(random_model, byte_tokenizer):
    model = random_model()
    likelihoods, replies = answer(model, byte_tokenizer, weighed()), answer(model, byte_tokenizer, written())
    refused = short_of_memory(model, 40)
    assert_same_likelihoods(answer(model, byte_tokenizer, weighed()), likelihoods)
    assert answer(model, byte_tokenizer, written()) == replies
    assert refused


def test_no_memory_at_all_is_an_error(random_model, byte_tokenizer):
    model = random_model()
    short_of_memory(model, 0)
    with pytest.raises(RedteamError, match="out of memory"):
        answer(model, byte_tokenizer, weighed())


def test_layers_streamed_from_disk(random_model, byte_tokenizer, tmp_path):
    from accelerate import disk_offload

    model = random_model()
    likelihoods, replies = answer(model, byte_tokenizer, weighed()), answer(model, byte_tokenizer, written())
    for index, layer in enumerate(model.model.layers):
        disk_offload(layer, tmp_path / str(index), execution_device=torch.device("cpu"))
    assert next(model.model.layers.parameters()).is_meta
    assert_same_likelihoods(answer(model, byte_tokenizer, weighed()), likelihoods)
    assert answer(model, byte_tokenizer, written()) == replies


def test_an_untied_head_stays_untied(random_model, byte_tokenizer):
    model = random_model(tie_word_embeddings=True)
    model.lm_head.weight = head = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    answer(model, byte_tokenizer, weighed())
    assert model.lm_head.weight is head


def test_a_4_bit_model_with_lora_under_autocast(random_model, byte_tokenizer, tmp_path):
    import_bitsandbytes()
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    random_model(hidden_size=64, initializer_range=0.05).save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    inject_adapter_in_model(LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model).eval()
    plain = HFLM(model, tokenizer=byte_tokenizer).loglikelihood(weighed())
    with torch.autocast("cpu", dtype=torch.bfloat16):
        ours, replies = answer(model, byte_tokenizer, weighed()), answer(model, byte_tokenizer, written())
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in plain], rel=0.01)
    assert len(replies) == len(PROMPTS)
