"""examples/gallery.py: each cell learns under `fuse(implementation="native")`."""

import re

import pytest

from examples import gallery, recall


@pytest.mark.parametrize("name", gallery.CELLS)
def test_it_learns(name, capsys):
    gallery.main(["--cells", name, "--steps", "25", "--hidden", "32"])
    (bits,) = re.findall(r"fused: ([\d.]+) bits", capsys.readouterr().out)
    assert float(bits) < 6.1  # guessing takes 6.6 bits


@pytest.mark.parametrize("name", recall.RULES)
def test_a_matrix_state_learns_to_recall(name, capsys):
    recall.main(["--rules", name, "--steps", "150", "--pairs", "4"])
    (share,) = re.findall(r"recalls ([\d.]+)%", capsys.readouterr().out)
    assert float(share) > 80  # guessing among the four values gets about 35%


@pytest.mark.parametrize("options", ["--steps 0", "--hidden 30"])
def test_bad_options_are_named(options, capsys):
    with pytest.raises(SystemExit):
        gallery.main(options.split())
    assert f"error: {options.split()[0]}" in capsys.readouterr().err
