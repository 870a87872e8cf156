"""Record the signatures of the installed SGLang's functions that the patches change: `python -m devtools.signatures`.

Run it in each supported release's environment, on a host with no GPU, after a hook is added or removed. For a new
release, the difference from the last one's file shows which patches to read again.
"""

import json

from sglang_ep import host
from sglang_ep.cli import doctor
from sglang_ep.patches import hooks

if __name__ == "__main__":
    if failed := [patch for patch in doctor.run()["patches"] if patch["state"] != "applies"]:
        raise SystemExit(f"Every patch must apply: {failed}")
    record = hooks.SIGNATURES / f"{host.installed_sglang()}.json"
    record.write_text(json.dumps(hooks.signatures(), indent=1) + "\n")
