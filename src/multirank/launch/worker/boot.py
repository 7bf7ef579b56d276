"""Entry point of the helper processes: `python boot.py ROLE FOLDER`.

It is run by path, so that they use the same multirank as pytest even where none is installed.
"""

import importlib
import importlib.util
import sys
from pathlib import Path


def main() -> None:
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("multirank", here.parents[1] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["multirank"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    module, function = sys.argv[1].split(":")
    role = getattr(importlib.import_module(f"multirank.launch.worker.{module}"), function)
    role(Path(sys.argv[2]))


if __name__ == "__main__":
    main()
