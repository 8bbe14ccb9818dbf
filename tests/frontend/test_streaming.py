import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from infercore.frontend.detokenizer import Detokenizer
from infercore.frontend.stops import StopFilter
from infercore.models import Checkpoint
from infercore.models.vocabulary import read_tokenizer


@pytest.fixture(scope="module")
def byte_level(tiny_llama):
    return Checkpoint(str(tiny_llama)).tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: a space belongs to the next token, and unknown characters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.json"
    tokenizer.save(str(path))
    return read_tokenizer(path.parent, [], len(pieces))


async def streamed(tokenizer, tokens, prompt=None):
    decoder = Detokenizer(tokenizer)
    if prompt:
        await decoder.follow(prompt)
    return [await decoder.push(token) for token in tokens]


@given(text=st.text("ab é😀中\n"))
def test_the_pieces_join_to_the_text(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        assert "".join(asyncio.run(streamed(tokenizer, asyncio.run(tokenizer.encode(text))))) == text


async def test_a_character_is_given_as_soon_as_it_is_whole_and_never_in_part(byte_level):
    tokens = await byte_level.encode("a😀中", add_special_tokens=False)
    assert await streamed(byte_level, tokens[:-1]) == ["a", "", "", "", "😀", "", ""]


async def test_a_continuation_keeps_its_leading_space(sentencepiece):
    word = await sentencepiece.encode("a")
    assert await streamed(sentencepiece, word) == ["a"]
    assert await streamed(sentencepiece, word, prompt=await sentencepiece.encode("b😀")) == [" a"]


@pytest.mark.parametrize("run", ["special", "invalid"])
async def test_a_long_run_of_tokens_without_text_takes_linear_work(byte_level, run):
    lengths = []

    async def decode(tokens):
        lengths.append(len(tokens))
        return await byte_level.decode(tokens)

    first, *rest = await byte_level.encode("😀", add_special_tokens=False)
    repeated = min(byte_level.eos_token_ids) if run == "special" else rest[0]
    tokens = [*await byte_level.encode("a"), *[repeated] * 3000, first, *rest]
    assert "".join(await streamed(SimpleNamespace(decode=decode), tokens)) == await byte_level.decode(tokens)
    assert max(lengths) < 64


@given(st.lists(st.tuples(st.sampled_from([0x80, 0xF0, 0x9F, 0xE4, 0x61, 256]), st.integers(1, 70)), max_size=8))
def test_runs_of_broken_bytes_stream_as_they_decode(byte_level, runs):
    async def check():
        ids = {await byte_level.token_bytes(token): token for token in range(256)}
        tokens = [
            ids[bytes([byte])] if byte < 256 else byte for byte, count in [*runs, (0x61, 1)] for _ in range(count)
        ]
        assert "".join(await streamed(byte_level, tokens)) == await byte_level.decode(tokens)

    asyncio.run(check())


async def test_token_bytes_spell_the_text(byte_level, sentencepiece):
    for tokenizer, spelt in ((byte_level, "<s>a é😀\n"), (sentencepiece, " a é😀\n")):
        pieces = [await tokenizer.token_bytes(token) for token in await tokenizer.encode("a é😀\n")]
        assert b"".join(pieces) == spelt.encode()


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_ends_where_the_stop_string_begins_however_it_is_cut(pieces, stop):
    stops, text = StopFilter([stop]), ""
    for piece in pieces:
        text += "" if stops.matched else stops.push(piece)
    assert text + stops.flush() == "".join(pieces).partition(stop)[0]
    assert bool(stops.matched) == (stop in "".join(pieces))


def test_only_a_possible_beginning_is_held_back():
    stops = StopFilter(["END", "\n\n"])
    assert [stops.push(piece) for piece in ("the E", "N", "T\n", "x\n\nEND")] == ["the ", "", "ENT", "\nx"]


async def test_an_answer_can_finish_the_prompts_last_character(byte_level):
    tokens = await byte_level.encode("😀" * 9 + "!")
    assert await streamed(byte_level, tokens[-2:], prompt=tokens[:-2]) == ["😀", "!"]


@pytest.fixture(scope="module")
def other_decoders(tmp_path_factory):
    """The last three look at a token's neighbours."""
    pieces = ["▁", "a", "b", "▁a", "##a", "a</w>", " ", "'", ".", "ab"]
    joined = decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "X")])
    found = []
    for decoder in (decoders.Metaspace(), decoders.WordPiece(), decoders.BPEDecoder("</w>"), joined):
        tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, []))
        tokenizer.decoder = decoder
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.save(str((folder := tmp_path_factory.mktemp("decoder")) / "tokenizer.json"))
        found.append(read_tokenizer(folder, [], len(pieces) + 1))
    return found


@given(st.data())
def test_the_table_of_plain_texts_changes_no_piece_of_any_tokens(byte_level, sentencepiece, other_decoders, data):
    for tokenizer in (byte_level, sentencepiece, *other_decoders):
        likely = asyncio.run(tokenizer.encode("a b  é😀\n\ufffd"))
        tokens = st.lists(st.sampled_from(likely) | st.integers(0, tokenizer.vocab_size - 1), max_size=12)
        prompt, answer, without_table = data.draw(tokens), data.draw(tokens), SimpleNamespace(decode=tokenizer.decode)
        assert asyncio.run(streamed(tokenizer, answer, prompt)) == asyncio.run(streamed(without_table, answer, prompt))


async def test_plain_tokens_in_mid_answer_are_not_decoded(byte_level, sentencepiece):
    for tokenizer in (byte_level, sentencepiece):
        decoder, (first, *rest) = Detokenizer(tokenizer), await tokenizer.encode("a b a", add_special_tokens=False)
        assert await decoder.push(first) + decoder.push_plain(rest) == "a b a"
