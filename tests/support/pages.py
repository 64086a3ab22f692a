import re
from pathlib import Path


def run_page(name, replacing=()):
    """Runs the Python blocks of a page of the manual, and gives the names that they define."""
    text = (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text("utf-8")
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", text))
    for old, new in replacing:
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {"__name__": __name__})
    return names
