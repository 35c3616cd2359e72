import pytest

from seqbayes.runner.builder import _Texts


@pytest.mark.parametrize("length", [2, 600])
@pytest.mark.parametrize("texts", [["a", "a", "a"], [None, "a", None], ["a", None, "a"], ["a", "a", "b"]])
def test_a_column_of_text_holds_what_each_piece_said(texts, length):
    column = _Texts(3 * length)
    for piece, text in enumerate(texts):
        column.put(slice(piece * length, (piece + 1) * length), text)
    column.add(length, "more")
    wanted = [text for text in texts for _ in range(length)]
    wanted[length] = "a more" if texts[1] else "more"
    assert column.column("warning").to_list() == wanted
