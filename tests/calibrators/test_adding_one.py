import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_file_in_the_architecture_page_makes_a_calibrator(python, tmp_path):
    shutil.copytree(ROOT / "tsmix", tmp_path / "tsmix")
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    files = re.findall(r"(?s)```python\n# (\w+/uniform\.py)\n(.*?)```", page)
    for name, source in files:
        (tmp_path / "tsmix/_src/calibrators" / name).write_text(source)
    script = """
import numpy as np, tsmix
fit = tsmix.fit_calibrator([[99.0, 0.0]] * 4, [0, 0, 0, 1], method="uniform")
tsmix.save_calibrator("c.json", fit)
print(*tsmix.CALIBRATORS[-2:], np.exp(tsmix.serve.load("c.json")([99.0, 0.0]))[1].round(3))
"""
    run = python("-c", script, cwd=tmp_path)
    assert len(files) == 1 and run.stdout.split() == ["uniform", "auto", "0.125"], run.stderr
