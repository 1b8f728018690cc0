"""Writes a profile for `twostroke plan` by measuring one `serve` worker with random weights.

It needs one GPU and no checkpoint. `twostroke plan --compare-devices` then simulates larger clusters from it.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from .servers import TWOSTROKE, serving
from .shapes import ANY_SHAPE


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `serve`.", allow_abbrev=False
    )
    parser.add_argument("--profile", required=True, help="the JSON file to write")
    parser.add_argument("--shape", choices=ANY_SHAPE, default="8B")
    parser.add_argument("--model", help="a model's folder, in place of a shape")
    options, serve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or str(ANY_SHAPE[options.shape].write(Path(folder)))
        serve = "serve", "--model", model, "--served-model-name", Path(model).name, "--load-format", "dummy"
        with serving(*TWOSTROKE, *serve, *serve_flags) as server:
            command = *TWOSTROKE, "plan", "--profile", options.profile, "--measure", server.url
            raise SystemExit(subprocess.call(command))


if __name__ == "__main__":
    main()
