from hypothesis import given
from hypothesis import strategies as st

from perdure.core.text import clean, clip, estimate_tokens

any_text = st.text(st.characters(codec=None, exclude_categories=()))


@given(any_text)
def test_clean_text_can_be_stored_and_is_left_alone_a_second_time(text):
    cleaned = clean(text)
    assert b"\0" not in cleaned.encode()
    assert clean(cleaned) == cleaned


def test_strays_are_replaced_and_emoji_are_kept():
    assert clean("a\0b\ud83dc 😀 👩‍👩‍👧 \ud83d\ude00 \ude00") == "a�b�c 😀 👩‍👩‍👧 😀 �"


@given(st.text(min_size=1), st.integers(100, 400))
def test_a_clip_fits_its_limit_and_says_how_much_is_missing(unit, limit):
    text = unit * 401
    clipped = clip(text, limit)
    head, _, rest = clipped.rpartition("\n[... ")
    notice, _, tail = rest.partition(" ...]\n")
    assert len(clipped) <= limit
    assert text.startswith(head) and text.endswith(tail)
    assert notice.startswith(f"{len(text) - len(head) - len(tail):,} of {len(text):,} ")


def test_scripts_with_denser_tokens_count_for_more():
    assert [estimate_tokens(letter * 100) for letter in "aя字"] == [25, 75, 125]
