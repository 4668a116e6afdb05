"""Tokenizers, chat templates and streamed text. No model is run here."""

import codecs

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face.files import Folder
from jaxops._models.hugging_face.quiet_transformers import transformers
from jaxops._models.hugging_face.text import Text
from tests.support.tiny_model import chat_ids, configure, make_model, write_json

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
    return Text(Folder(folder))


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
    assert chat_ids(text, "é<") == byte_level().encode(rendered).ids


@pytest.mark.parametrize("token", ["<s>", {"content": "<s>", "normalized": False}])
def test_a_special_token_can_be_named_only_in_its_own_file(tiny, token):
    write_json(tiny / "special_tokens_map.json", {"bos_token": token})
    text = load(tiny, word_level, chat_template="{{ bos_token }} {{ messages[0].content }}")
    assert chat_ids(text, "a") == [BOS, 3]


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
    assert load(tiny, **settings).encode("a</s>a") == ids
    assert transformers.AutoTokenizer.from_pretrained(tiny).encode("a</s>a") == ids


@pytest.mark.parametrize("make", [word_level, unigram, byte_level])
def test_settings_in_config_json_that_transformers_refuses_do_not_concern_the_tokenizer(tiny, make):
    configure(tiny, "mistral", use_cache="yes", eos_token_id=14.0)
    assert load(tiny, make).encode("a 好 </s>") == make().encode("a 好 </s>").ids


@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json and merges.txt"])
def test_qwen2_needs_no_class_to_get_its_own_steps(tmp_path, form):
    """They split a number into digits, which the steps in this tokenizer.json do not."""
    tokenizer = Tokenizer(models.BPE({"1": 0, "2": 1, "12": 2, "a": 3, "aa": 4}, [("1", "2"), ("a", "a")]))
    write_json(tmp_path / "config.json", {"model_type": "qwen2"})
    if form == "tokenizer.json":
        tokenizer.save(str(tmp_path / form))
    else:
        tokenizer.model.save(str(tmp_path))
    assert tokenizer.encode("aa12").ids == [4, 2]
    assert Text(Folder(tmp_path)).encode("aa12") == [4, 0, 1]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("aa12") == [4, 0, 1]


def test_a_model_that_transformers_knows_by_name_gets_that_tokenizer(tiny):
    assert load(tiny, tokenizer_class="LlamaTokenizer").encode("a</s>a")[-1] == A
    assert Text(Folder(tiny, "deepseek-ai/DeepSeek-R1-Distill-Llama-8B")).encode("a</s>a")[-1] == SPACE_A


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "llama"])
def test_a_folder_with_no_vocabulary_is_refused(tmp_path, family):
    write_json(tmp_path / "config.json", {"model_type": family})
    with pytest.raises(CommandError, match=r"tokenizer\.json"):
        Text(Folder(tmp_path))


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["own.Own", "own.Own"]}, ["own.Own", None]])
@pytest.mark.parametrize("name", ["Own", "LlamaTokenizer"])
def test_a_models_own_code_is_not_run_or_offered(tiny, capsys, monkeypatch, name, auto_map):
    (tiny / "own.py").write_text(f"open({str(tiny / 'ran')!r}, 'w').close()")
    configure(tiny, auto_map={"AutoConfig": "own.Own", "AutoTokenizer": ["own.Own", None]})
    monkeypatch.setattr("builtins.input", lambda question: print(question) or "y")
    if name == "Own":
        with pytest.raises(CommandError, match=r"is never run; .* remove auto_map"):
            load(tiny, tokenizer_class=name, auto_map=auto_map)
    else:
        assert load(tiny, tokenizer_class=name, auto_map=auto_map).encode("a") == [BOS, SPACE_A]
    assert not (tiny / "ran").exists() and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer_config.json", b'{"padding_side": "middle"}', "cannot load the tokenizer .*middle"),
        (
            "tokenizer_config.json",
            b'{"tokenizer_class": "ByT5Tokenizer"}',
            "unsupported tokenizer_class ByT5",
        ),
        ("tokenizer_config.json", codecs.BOM_UTF8 + b"{}", "tokenizer_config.json; save it as UTF-8 with no"),
        ("chat_template.jinja", "a".encode("utf-16"), "chat_template.jinja; save it as UTF-8 with no"),
        ("special_tokens_map.json", b"{", "special_tokens_map.json is not valid JSON"),
    ],
)
def test_a_tokenizer_that_transformers_cannot_give_is_refused_with_the_cause(tiny, name, content, cause):
    (tiny / name).write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        Text(Folder(tiny))


def test_a_byte_order_mark_and_windows_line_ends_in_a_template_change_nothing(tiny):
    template = "\ufeff{{ eos_token }}{% if true %}\r\n{{ messages[0].content }}{% endif %}"
    (tiny / "chat_template.jinja").write_bytes(template.encode())
    assert chat_ids(load(tiny, tokenizer_class="LlamaTokenizer"), "a") == [EOS, A]


def test_a_long_text_has_the_same_tokens_in_pieces_and_passes_if_it_just_fits(tiny):
    text, long = load(tiny, byte_level), "a 好  好\n\n" * 9000
    pieces, whole = list(text.encode_in_pieces(long)), byte_level().encode(long).ids
    assert len(pieces) == 2 and pieces[0] + pieces[1] == whole
    assert not text.surely_exceeds(len(whole), long)
    assert text.surely_exceeds(len(whole) - 200, long)


def test_a_word_that_the_tokenizer_has_no_token_for_is_named(tiny):
    text = load(tiny, lambda: Tokenizer(models.WordLevel({"a": 0}, "absent")))
    with pytest.raises(CommandError, match="tokenizer cannot encode the text"):
        text.encode("b")


def test_a_prompt_is_neither_cut_nor_padded(tiny):
    def limited():
        tokenizer = word_level()
        tokenizer.enable_truncation(2)
        tokenizer.enable_padding(length=9)
        return tokenizer

    assert load(tiny, limited, model_max_length=2).encode("a a a") == [3, 3, 3]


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
        chat_ids(text, "a")
    assert text.encode("a") == [3]


def stream(text, prompt, ids):
    """The answer after each token, and once it is finished."""
    answer, seen = text.answer_to(text.encode(prompt)), []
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
