"""Run a command on several servers at once. One that fails is named, and the rest are done."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sglang_ep.cli.client import Client
from sglang_ep.cli.terminal import CommandError, Lines, Result
from sglang_ep.formats.faults import FileError

Value = TypeVar("Value")
_MOST_AT_ONCE = 32


class Fleet:
    """The servers that some URLs name. alone: there is one URL, and it is no router, so that a failure is raised."""

    def __init__(self, urls: Sequence[str], api_key: str | None, admin_api_key: str | None = None) -> None:
        named = [Client(url, api_key, admin_api_key) for url in urls]
        self._clients = {client.url: client for client in named}
        self._errors: dict[str, str] = {}
        self.alone = len(self._clients) == 1
        found = self.each(Client.servers)
        self._clients = {each.url: each for url, own in self._clients.items() for each in found.get(url, [own])}
        self.alone &= list(self._clients) == [named[0].url]

    @property
    def urls(self) -> list[str]:
        return list(self._clients)

    def each(self, work: Callable[[Client], Value]) -> dict[str, Value]:
        """Do it for each server that has not failed. Returns the results of those that still have not, by URL."""
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            running = {url: pool.submit(work, own) for url, own in self._clients.items() if url not in self._errors}
        results = {}
        for url, future in running.items():
            try:
                results[url] = future.result()
            except (CommandError, FileError) as error:
                if self.alone:
                    raise
                self._errors[url] = str(error).removeprefix(f"{url}: ")
        return results

    def result(self, results: dict[str, Result]) -> Result:
        """Return one server's own result, or a list of all under `servers`."""
        if self.alone:
            return results[self.urls[0]]
        servers = [results.get(url) or {"ok": False, "url": url, "error": self._errors[url]} for url in self._clients]
        return {"ok": all(server.get("ok", True) for server in servers), "servers": servers}


def answered(result: Result) -> list[Result]:
    return [server for server in result["servers"] if "error" not in server]


def failures(result: Result) -> Iterator[str]:
    return (f"Failed: {server['url']}: {server['error']}" for server in result["servers"] if "error" in server)


def one_by_one(result: Result, describe: Callable[[Result], Lines]) -> Lines:
    """Describe a lone server, or each of a fleet under its URL."""
    if "servers" not in result:
        yield from describe(result)
        return
    for server in answered(result):
        yield f"{server['url']}:"
        yield from (f"  {line}" if isinstance(line, str) else line for line in describe(server))
    yield from failures(result)
