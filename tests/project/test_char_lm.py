"""examples/char_lm.py, on files as people save them."""

import re

import numpy as np
import pytest

from examples import char_lm

TEXT = (
    "Zoë’s café serves crème brûlée for 5 €.\nThe quick brown fox jumps over the lazy dog.\n" * 20
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("\ufeff", "utf-8"),
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("", "utf-16-le"),
        ("\ufeff", "utf-32-le"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "my text.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert char_lm.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b" \r\n" * 1000, "is empty"),
        (b"Too short.", "it has 10 characters"),
        (np.random.default_rng(0).bytes(5000), "not a text file"),
        (bytes(5000), "not a text file"),
    ],
    ids=["missing", "empty", "utf-8 mark", "utf-16 mark", "blank", "short", "binary", "zeros"],
)
def test_an_unusable_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as stopped:
        char_lm.main([str(path)])
    assert str(path) in stopped.value.code
    assert "\n" not in stopped.value.code


def test_it_learns_on_the_kernels_as_it_does_on_xla(tmp_path, capsys):
    path = tmp_path / "input.txt"
    path.write_text(TEXT, encoding="utf-8")
    curves = []
    for implementation in ("native", "xla"):
        curve = tmp_path / f"{implementation}.csv"
        options = f"--steps 30 --hidden 32 --implementation {implementation}".split()
        char_lm.main([str(path), *options, "--curve", str(curve)])
        output = capsys.readouterr().out
        assert len(re.findall(rf"^lstm.*?  {implementation} ", output, re.MULTILINE)) >= 1
        bits, baseline = map(float, re.search(r"Held out: (\S+) .*: (\S+)\)", output).groups())
        assert bits < 0.6 * baseline
        assert len(output.split("Sample:\n")[1]) == char_lm.SAMPLE_LENGTH + 1
        curves.append(np.loadtxt(curve, delimiter=",", skiprows=1)[:, 1])
    assert len(curves[0]) == 30
    np.testing.assert_allclose(*curves, rtol=1e-2)
