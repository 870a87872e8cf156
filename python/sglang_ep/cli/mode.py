"""`sglang-ep mode`"""

from collections.abc import Sequence

import click

from sglang_ep.cli.client import Client, Fleet, one_by_one
from sglang_ep.cli.terminal import CommandError, Lines, Result
from sglang_ep.config import BASELINE, MODE_NUMBERS, MODES, OFF


def run(*, words: Sequence[str], api_key: str | None, admin_api_key: str | None) -> Result:
    urls, mode = words, None
    # A misspelt mode must not be taken for a host, and be sent the keys.
    if len(words) > 1 and not set(words[-1]) & set(":/."):
        urls, mode = words[:-1], click.Choice(MODES, case_sensitive=False)(words[-1])
    fleet = Fleet(urls, api_key, admin_api_key)
    return fleet.result(fleet.each(lambda client: set_mode(client, mode)))


def set_mode(client: Client, mode: str | None) -> Result:
    before = after = client.ep_status()
    if mode:
        if not all(client.set_state(ep_mode=MODE_NUMBERS[mode])):
            raise CommandError(f"{client.url}: it did not take the mode {mode}; its log says why")
        after = client.ep_status()
    modes = [status["mode"] for status in after]
    return {
        "ok": len(set(modes)) == 1,
        "url": client.url,
        "mode": modes[0],
        "previous": before[0]["mode"],
        "by_replica": modes,
        "in_effect": all(status["mode_since_step"] is not None for status in after),
    }


def describe(result: Result) -> Lines:
    return one_by_one(result, _describe)


def _describe(result: Result) -> Lines:
    if not result["ok"]:
        yield f"Its replicas differ: {', '.join(result['by_replica'])}. Set the mode again."
    elif result["previous"] == result["mode"]:
        yield result["mode"]
    else:
        when = "" if result["in_effect"] else ", from the next step"
        yield f"{result['mode']} (was {result['previous']}){when}. A restart goes back to the launch's --ep-mode."
        if result["mode"] == OFF:
            yield f"No expert moves now, so the balance may be poor. `{BASELINE}` serves as SGLang's EPLB does."
