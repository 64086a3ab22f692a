import re
from pathlib import Path


def test_control_characters_do_not_reach_the_terminal(run):
    Path("x.csv").write_text("prob_a\x1b[2J,prob_b,label\n0.5,0.5,c\n")
    assert "\x1b" not in run("evaluate", "x.csv", code=2)


def test_standard_streams_and_a_light_help(python, run):
    run("fit", "named.csv", "--out", "c.json")
    piped = python(
        "-m", "tsmix", "apply", "c.json", "-", "--out", "-", input=Path("named.csv").read_text()
    )
    run("apply", "c.json", "named.csv", "--out", "out.csv")
    assert piped.stdout == Path("out.csv").read_text() and "standard input" in piped.stderr
    helped = python("-X", "importtime", "-m", "tsmix", "--help")
    assert "diagnose" in helped.stdout and not re.search(r"\| +(jax|numpy)\n", helped.stderr)
