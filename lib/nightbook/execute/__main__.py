"""The entry of a job's child process."""

import sys
from typing import Any

if __name__ == "__main__":
    # Jsonschema takes this package if it is there, and its import builds a parser, which is half of an idle job's
    # time. No notebook needs it, and None makes the import fail.
    modules: dict[str, Any] = sys.modules
    modules["rfc3987_syntax"] = None

    from nightbook.execute.kernel import main

    main()
