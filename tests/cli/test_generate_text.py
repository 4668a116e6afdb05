"""Tokenizers, chat templates and streamed text. No model is run here."""

import codecs
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.quiet_transformers import transformers
from jaxops._models.hugging_face.text import Text
from tests.support.tiny_model import DATA, configure, make_model, write_json

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS, SPACE, A, SPACE_A = 1, 2, 259, 260, 261


def llama2():
    """Byte fallback, and a normalizer that puts a space before every stretch between special tokens."""
    words = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def byte_level():
    words = [
        *SPECIAL,
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        "Ġå",
    ]  # A space and the first byte of 好.
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("Ġ", "å")]))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def word_level():
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "好": 4}, "<unk>"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def unigram():
    tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in [*SPECIAL, "▁", "a", "▁a", "好"]], 0))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def load(folder, make=llama2, **settings):
    make().save(str(folder / "tokenizer.json"))
    if settings:
        write_json(folder / "tokenizer_config.json", settings)
    return Text(folder)


def as_bytes(text):
    """In the tokens of `llama2`."""
    return [3 + byte for byte in (text.encode() if isinstance(text, str) else text)]


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path)


@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "é<"),
        ("{% if tools is not none %}tools{% else %}plain{% endif %}", "plain"),
        ("{% if documents is defined and documents is none %}plain{% endif %}", "plain"),
        ("{{ messages[0].content | tojson(ensure_ascii=False) }}", '"é<"'),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é<"}'),
        ("{{ eos_token }}{{ turn_token }}{{ add_generation_prompt }}", "</s><s>True"),
        ([{"name": "rag", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
    ],
)
def test_a_template_is_rendered_as_transformers_renders_it(tiny, template, rendered):
    text = load(tiny, byte_level, chat_template=template, eos_token="</s>", turn_token="<s>")
    assert text.encode("é<", raw=False) == byte_level().encode(rendered).ids


@pytest.mark.parametrize("token", ["<s>", {"content": "<s>", "normalized": False}])
def test_a_special_token_can_be_named_only_in_its_own_file(tiny, token):
    write_json(tiny / "special_tokens_map.json", {"bos_token": token})
    text = load(tiny, word_level, chat_template="{{ bos_token }} {{ messages[0].content }}")
    assert text.encode("a", raw=False) == [BOS, 3]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({"tokenizer_class": "LlamaTokenizer", "legacy": False}, [BOS, SPACE_A, EOS, A]),
        ({"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, [BOS, SPACE_A, EOS, SPACE_A]),
        ({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, [BOS, A, EOS, A]),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, [BOS, SPACE_A, EOS, SPACE_A]),
        ({}, [BOS, SPACE_A, EOS, SPACE_A]),
    ],
)
def test_llama_2s_form_gives_the_ids_of_transformers(tiny, settings, ids):
    assert load(tiny, **settings).encode("a</s>a", raw=True) == ids
    assert transformers.AutoTokenizer.from_pretrained(tiny).encode("a</s>a") == ids


CLASSES = [None, "LlamaTokenizer", "NoSuchTokenizer", "ByT5Tokenizer", "LlamaForCausalLM", 5]


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("make", [word_level, unigram, byte_level])
@pytest.mark.parametrize("family", ["llama3", "mistral"])
def test_a_class_that_is_absent_or_does_not_fit_leaves_the_file_as_it_is(tiny, family, make, name):
    configure(tiny, family, use_cache="refused by transformers")
    text = load(tiny, make, **({} if name is None else {"tokenizer_class": name}))
    assert text.encode("a 好 </s>", raw=True) == make().encode("a 好 </s>").ids


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["own.Own", "own.Own"]}, ["own.Own", None]])
@pytest.mark.parametrize("name", ["Own", "LlamaTokenizer"])
def test_a_models_own_code_is_not_run_or_offered(tiny, capsys, monkeypatch, name, auto_map):
    (tiny / "own.py").write_text(f"open({str(tiny / 'ran')!r}, 'w').close()")
    configure(tiny, auto_map={"AutoConfig": "own.Own", "AutoTokenizer": ["own.Own", None]})
    monkeypatch.setattr("builtins.input", lambda question: print(question) or "y")
    text = load(tiny, byte_level, tokenizer_class=name, auto_map=auto_map)
    assert text.encode("a 好", raw=True) == byte_level().encode("a 好").ids
    assert not (tiny / "ran").exists() and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "settings",
    [
        {"padding_side": "middle"},
        {"model_max_length": "long"},
        {"added_tokens_decoder": None},
        {"bos_token": {"content": "<s>"}},
        {"pad_token": 5},
    ],
)
def test_a_setting_that_transformers_refuses_is_left_out_with_a_warning(tiny, capsys, settings):
    template = [{"name": "default", "template": "{{ bos_token }} {{ messages[0].content }}"}]
    text = load(tiny, word_level, **{"bos_token": "<s>", "chat_template": template} | settings)
    assert text.encode("a", raw=False) == [BOS, 3]
    assert "transformers refuses its tokenizer's settings" in capsys.readouterr().err


def test_a_damaged_list_of_special_tokens_is_left_out_with_a_warning(tiny, capsys):
    (tiny / "special_tokens_map.json").write_text("{")
    assert load(tiny, word_level).encode("a", raw=True) == [3]
    assert "JSONDecodeError" in capsys.readouterr().err


def test_byte_order_marks_and_windows_line_ends_change_nothing(tiny, capsys):
    (tiny / "chat_template.jinja").write_text(
        "{{ pad_token }}{% if true %}\n{{ messages[0].content }}{% endif %}"
    )
    write_json(tiny / "special_tokens_map.json", {"pad_token": "</s>"})
    assert load(tiny, tokenizer_class="LlamaTokenizer").encode("a", raw=False) == [EOS, A]
    for path in [*tiny.glob("*.json"), tiny / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Text(tiny).encode("a", raw=False) == [EOS, A]
    assert capsys.readouterr().err == ""


def test_a_named_token_that_the_model_has_no_embedding_for_is_text(tiny):
    text = load(tiny, bos_token="<go>", chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert text.encode("a", raw=False) == [SPACE, *as_bytes("<go>"), A]
    configure(tiny, vocab_size=263)
    assert Text(tiny).encode("a", raw=False) == [262, SPACE_A]


def test_a_word_that_the_tokenizer_has_no_token_for_is_named(tiny):
    text = load(tiny, lambda: Tokenizer(models.WordLevel({"a": 0}, "absent")))
    with pytest.raises(CommandError, match="tokenizer cannot encode the text"):
        text.encode("b", raw=True)


def test_a_prompt_is_neither_cut_nor_padded(tiny):
    def limited():
        tokenizer = word_level()
        tokenizer.enable_truncation(2)
        tokenizer.enable_padding(length=9)
        return tokenizer

    assert load(tiny, limited, model_max_length=2).encode("a a a", raw=True) == [3, 3, 3]


SAVED_BY_TOKENIZERS_1 = json.loads((DATA / "tokenizers_format_2.json").read_text("utf-8"))["cases"]


@pytest.mark.parametrize("case", SAVED_BY_TOKENIZERS_1.values(), ids=list(SAVED_BY_TOKENIZERS_1))
def test_a_file_of_format_2_gives_the_ids_of_the_library_that_saved_it(tiny, case):
    write_json(tiny / "tokenizer.json", case["tokenizer"])
    write_json(tiny / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    text = Text(tiny)
    assert {prompt: text.encode(prompt, raw=True) for prompt in case["ids"]} == case["ids"]


def test_a_step_may_omit_the_options_that_have_defaults(tiny):
    definition = json.loads(byte_level().to_str())
    steps = {"pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"}}
    write_json(tiny / "tokenizer.json", {"model": definition["model"], **steps})
    assert Text(tiny).encode("a 好", raw=True) == byte_level().encode("a 好").ids


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('a system turn comes first') }}", "a system turn comes first"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages + 1 }}", "can only concatenate"),
        ([{"name": "rag", "template": "a"}], "no default"),
    ],
)
def test_a_template_that_fails_is_named_and_raw_prompts_still_work(tiny, template, cause):
    text = load(tiny, word_level, chat_template=template)
    with pytest.raises(CommandError, match=f"chat template failed .*{cause}.*--raw"):
        text.encode("a", raw=False)
    assert text.encode("a", raw=True) == [3]


def stream(text, prompt, ids):
    """The answer after each token, and once it is finished."""
    answer, seen = text.answer_to(text.encode(prompt, raw=True)), []
    for token in ids:
        answer.add(token)
        seen.append(answer.text)
    answer.finish()
    return [*seen, answer.text]


def test_a_character_appears_whole_with_its_last_byte(tiny):
    assert stream(load(tiny), "ラーメン", as_bytes("好き")) == ["", "", "好", "好", "好", "好き", "好き"]


@pytest.mark.parametrize(
    ("prompt", "ids", "want"),
    [
        ("a", [SPACE_A, EOS, SPACE_A], " a a"),
        ("", [SPACE_A, SPACE_A], "a a"),
        ("a</s></s></s></s></s>", [SPACE_A], " a"),
        ("a\ufffd", [SPACE_A, *as_bytes("好")], " a好"),
        ("好", as_bytes("き好")[:4], "き\ufffd"),
        ("好", [*as_bytes("き"), *as_bytes(b"\xff"), SPACE_A, *as_bytes("好"), SPACE_A], "き\ufffd a好 a"),
        ("a", [*as_bytes("\ufffd"), A, 999, *as_bytes("\ufffd")], "\ufffda\ufffd"),
    ],
    ids=[
        "spaces",
        "an opening",
        "special tokens",
        "U+FFFD first",
        "cut",
        "a stray byte",
        "U+FFFD and no word",
    ],
)
def test_an_answer_has_all_of_its_own_text_and_none_of_the_prompts(tiny, prompt, ids, want):
    assert stream(load(tiny), prompt, ids)[-1] == want


def test_any_bytes_stream_to_the_text_that_the_tokenizer_decodes(tiny):
    text, tokenizer, random = load(tiny, byte_level), byte_level(), np.random.default_rng(0)
    tokens = [*tokenizer.encode("a 好き😀\ufffd").ids, EOS]
    for _ in range(300):
        ids = random.choice(tokens, 8).tolist()
        assert stream(text, "ラーメン", ids)[-1] == tokenizer.decode(ids), ids
