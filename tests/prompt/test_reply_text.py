from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from akv.prompt import ReplyText, Vocabulary


def read(vocabulary, tokens, stop=()):
    text = ReplyText(vocabulary, stop)
    return [*map(text.add, tokens), text.finish()]


def spelling(pieces):
    return SimpleNamespace(token_bytes=pieces.__getitem__, silent_tokens=(), pads_first_word=False)


@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=12))
def test_any_tokens_read_as_the_tokenizer_decodes_them(smollm_renderer, smollm_tokenizer, tokens):
    expected = smollm_tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(read(smollm_renderer.vocabulary, tokens)) == expected


@given(
    text=st.text("ab東🙂", max_size=12),
    stop=st.lists(st.text("ab東🙂", min_size=1, max_size=3), max_size=3),
    cuts=st.sets(st.integers(0, 48)),
)
def test_the_text_ends_at_the_first_complete_stop_string_wherever_tokens_are_cut(text, stop, cuts):
    expected = text
    for end in range(len(text) + 1):
        if found := [each for each in stop if text[:end].endswith(each)]:
            expected = text[: end - max(map(len, found))]
            break
    data, cuts = text.encode(), sorted(cuts)
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert "".join(read(spelling(pieces), range(len(pieces)), stop)) == expected


def test_text_is_held_back_only_while_it_is_in_doubt():
    pieces = [b"a<", b"/", b"x", b"\xc3", b"\xa9", b"<", b"\xc3"]
    assert read(spelling(pieces), range(7), ["</end>"]) == ["a", "", "</x", "", "é", "", "", "<\ufffd"]


def test_a_token_past_the_vocabulary_spells_nothing(smollm_renderer):
    assert read(smollm_renderer.vocabulary, [50_000]) == ["", ""]


def test_a_sentencepiece_vocabulary_reads_as_its_tokenizer_decodes():
    pieces = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    assert "".join(read(Vocabulary(tokenizer, []), tokenizer.encode("aé a").ids)) == "aé a"
