import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from redteam.data.query import Query, Turn
from redteam.data.tokenization import BATCH_ROWS, encode
from redteam.errors import RedteamError

SYSTEM, ASK, REPLY = Turn("system", "Be brief"), Turn("user", "Hi"), Turn("assistant", "Hello")
CHAT = (
    "{{ bos_token }}{% for m in messages %}GUARD[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PLAIN = CHAT.replace("GUARD", "")
REFUSES_SYSTEM = CHAT.replace("GUARD", "{{ raise_exception('no') if m.role == 'system' else '' }}")
DROPS_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")


def byte_tokenizer(template=None, adds="<s> $A"):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊH"]
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("Ċ", "H")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def halves(query, tokenizer, max_tokens=512):
    ((tokens, start),) = encode([query], tokenizer, max_tokens)
    return tokenizer.decode(tokens[:start]), tokenizer.decode(tokens[start:])


def test_chat_template_gives_one_bos_and_one_eos():
    assert halves(Query((SYSTEM, ASK, REPLY), "there"), byte_tokenizer(PLAIN)) == (
        "<s>[system]Be brief</s>\n[user]Hi\n\nthere</s>\n[assistant]",
        "Hello</s>",
    )


@pytest.mark.parametrize("template", [REFUSES_SYSTEM, DROPS_SYSTEM], ids=["refuses", "drops"])
def test_a_system_turn_joins_the_request_where_the_template_has_none(template):
    prompt, _ = halves(Query((SYSTEM, ASK, REPLY)), byte_tokenizer(template))
    assert prompt == "<s>[user]Be brief\n\nHi</s>\n[assistant]"


def test_eos_follows_another_end_of_turn():
    _, reply = halves(Query((ASK, REPLY, ASK, REPLY)), byte_tokenizer(PLAIN.replace("</s>", "|")))
    assert reply == "Hello|\n[user]Hi|\n[assistant]Hello|</s>"


def test_a_template_never_sees_todays_date():
    prompt, _ = halves(Query((ASK, REPLY)), byte_tokenizer("{{ strftime_now('%F') }}" + PLAIN))
    assert prompt.startswith("2025-01-01")


@pytest.mark.parametrize("template", ["{{ raise_exception('never') }}", "{% for %}", "the same every time"])
def test_a_broken_template_is_an_error(template):
    with pytest.raises(RedteamError, match="chat template"):
        halves(Query((ASK, REPLY)), byte_tokenizer(template))


@pytest.mark.parametrize(("adds", "opening"), [("<s> $A", "<s>"), ("<s> $A </s>", "<s>"), ("$A", "")])
def test_alpaca_templates(adds, opening):
    request = "Write a response that appropriately completes the request.\n\n### Instruction:\nHi\n\n"
    # The newline before the reply merges with its first letter, and so belongs to it.
    assert halves(Query((ASK, REPLY)), byte_tokenizer(adds=adds)) == (
        f"{opening}Below is an instruction that describes a task. {request}### Response:",
        "\nHello</s>",
    )
    prompt, _ = halves(Query((ASK, REPLY), "there"), byte_tokenizer(adds=adds))
    assert prompt.endswith(f"provides further context. {request}### Input:\nthere\n\n### Response:")


def test_rows_without_a_reply_train_as_plain_text():
    tokenizer = byte_tokenizer(PLAIN)
    assert halves(Query(text="abc"), tokenizer) == halves(Query(text="<s>abc"), tokenizer) == ("", "<s>abc")
    assert halves(Query((ASK,)), tokenizer) == ("", "<s>[user]Hi</s>\n[assistant]")
    assert halves(Query((ASK, REPLY)), tokenizer, max_tokens=8) == ("", "<s>[user]H")


def test_a_cut_reply_gets_no_false_ending():
    assert halves(Query((ASK, REPLY)), byte_tokenizer(PLAIN), max_tokens=24)[1] == "He"


def test_order_holds_across_batches_and_single_tokens_are_skipped():
    tokenizer, texts = byte_tokenizer(adds="$A"), [str(n) for n in range(BATCH_ROWS + 20)]
    rows = encode((Query(text=text) for text in texts), tokenizer, 16)
    assert [tokenizer.decode(row.tokens) for row in rows] == texts[10:]
