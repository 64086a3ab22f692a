import re
import shlex
from pathlib import Path

from tsmix._src.cli.main import main


def run_page(name, replacing=(), commands=False):
    """Runs a page's Python, in turn with its `commands`, and gives the names that it defines."""
    text = (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text("utf-8")
    for old, new in replacing:
        assert old in text
        text = text.replace(old, new)
    names = {"__name__": __name__}
    for language, code in re.findall(r"(?s)```(python|sh)\n(.*?)```", text):
        if language == "python":
            exec(code, names)
        elif commands:
            for arguments in re.findall(r"(?m)^tsmix (.*)", code):
                assert main(shlex.split(arguments)) == 0
    return names
