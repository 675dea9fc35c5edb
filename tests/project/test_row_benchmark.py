import json

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import row_kernels


def test_a_run_gives_a_table_and_a_chart(tmp_path, capsys):
    saved, chart = tmp_path / "rows.json", tmp_path / "rows.png"
    options = ["--loops", "viterbi", "--processes", "1", "--json", saved, "--chart", chart]
    row_kernels.main(list(map(str, options)))
    (record,) = json.loads(saved.read_text())["results"]
    assert min(record[f"{way}_ms"] for way in row_kernels.WAYS) > 0
    assert record["error"] < 1e-6
    assert "`viterbi`, forward" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_unrolled_peer_is_unrolled():
    total = jax.jit(lambda xs: lax.scan(lambda s, x: (s + x, s), 0.0, xs))
    assert "unroll=8" in str(jax.make_jaxpr(row_kernels.unrolled(total))(jnp.ones(20)))
