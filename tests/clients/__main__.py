"""`make clients`: installs the real Codex, Claude Code and opencode, and runs them with no network.

Arguments narrow the run to some clients, families or cases, as in `codex kimi-k3 edit`.
"""

import os
import shutil
import subprocess
import sys
import tempfile

from tests.clients.stage import ENVIRONMENT, FOLDER

PACKAGES = ["@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358", "opencode-ai@1.19.5"]
# A network namespace of its own has nothing but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def install():
    stamp = FOLDER / "installed"
    if stamp.exists() and stamp.read_text().split() == PACKAGES:
        return
    npm = [shutil.which("npm"), "--prefix", FOLDER, "--no-audit", "--no-fund"]
    subprocess.run([*npm, "install", "--save-exact", "--ignore-scripts", *PACKAGES], check=True)
    # The packages' own scripts run the clients, so they get no network and no home either.
    with tempfile.TemporaryDirectory() as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home}
        subprocess.run([*ISOLATED, *npm, "rebuild"], env=ENVIRONMENT | environment, check=True)
    stamp.write_text(" ".join(PACKAGES))


if missing := [program for program in ("npm", "git", "unshare", "ip") if not shutil.which(program)]:
    sys.exit(f"This needs Linux, with {' and '.join(missing)} on PATH.")
install()
os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, "-m", "tests.clients.run", *sys.argv[1:]])
