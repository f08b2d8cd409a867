"""The source keeps to the table in `docs/architecture.md`."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def modules_in_order():
    text = (ROOT / "docs/architecture.md").read_text()
    rows = text.split("## The source\n")[1].split("\n## ")[0].splitlines()
    places = "".join(row.split("|")[1] for row in rows if row.startswith("|"))
    return re.findall(r"`src/(\w+)(?:/|\.rs)`", places)


def imports(file):
    """The top-level modules that a file names, as `crate::a::b` or as `crate::{a, b}`."""
    code = re.sub(r"//.*", "", file.read_text())
    grouped = re.findall(r"\bcrate::\{([^;]*)\};", code)
    first_words = [re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{.*?\}", "", it)) for it in grouped]
    return set(re.findall(r"\bcrate::(\w+)", code)).union(*first_words)


def test_the_table_names_every_folder_and_nothing_that_is_gone():
    listed = set(modules_in_order())
    assert {each.name for each in (ROOT / "src").iterdir() if each.is_dir()} <= listed
    assert listed <= {each.stem for each in (ROOT / "src").iterdir()}


def test_imports_point_up_the_table():
    order = modules_in_order()
    downward = [
        f"{file.relative_to(ROOT)} imports {later}"
        for place, module in enumerate(order)
        for file in [*ROOT.glob(f"src/{module}.rs"), *ROOT.glob(f"src/{module}/**/*.rs")]
        for later in sorted(imports(file).intersection(order[place + 1 :]))
    ]
    assert downward == []
