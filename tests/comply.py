"""`make comply`: installs llm-comply, and runs it on all three APIs against the real Granite.

Arguments go to llm-comply, as in `--verbose --filter tool-calling`.
"""

import subprocess
import sys
from pathlib import Path

from tests.command import serving
from tests.families import GRANITE

FOLDER = Path(__file__).resolve().parent.parent / ".cache" / "comply"
FORMATS = ["open-responses", "openai-chat", "anthropic"]
KEY = "dummy-key"


def main():
    if not (FOLDER / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER], check=True)
    subprocess.run([FOLDER / "bin/pip", "install", "--quiet", "llm-comply==0.5.0"], check=True)
    with (
        (FOLDER / "gateway.log").open("w") as log,
        serving(GRANITE, env={"SIDEBAND_API_KEY": KEY}, stderr=log) as gateway,
    ):
        target = ["-u", f"{gateway.url}/v1", "-k", KEY, "-m", GRANITE, "--timeout", "600", *sys.argv[1:]]
        command = [FOLDER / "bin/llm-comply", *target, "--format"]
        failed = [name for name in FORMATS if subprocess.run([*command, name], env={}).returncode]
    if failed:
        sys.exit(f"Checks failed in: {' '.join(failed)}")


if __name__ == "__main__":
    main()
