"""Programs on other people's clients, which tests run as processes so that they can kill them."""

import sys
from pathlib import Path
from types import ModuleType


def command(application: ModuleType, *arguments: object) -> list[object]:
    search_path = f"PYTHONPATH={Path(__file__).parents[1]}"
    return ["env", search_path, sys.executable, "-m", application.__name__, *arguments]
