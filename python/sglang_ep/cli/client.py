"""Talk to an SGLang server."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

import requests

from sglang_ep.cli.terminal import CommandError, Lines, Result
from sglang_ep.formats.faults import FileError

# Seconds to connect, and to wait for an answer.
_TIMEOUTS = (10, 1800)
# A server that hangs must not hold up the others of a fleet for long.
_TIMEOUTS_TO_ASK = (10, 60)


class NoSuchRouteError(CommandError):
    """The answer was a 404."""


class Client:
    def __init__(
        self, url: str, api_key: str | None, admin_api_key: str | None = None, router: str | None = None
    ) -> None:
        """router: where prompts go, if the server is only a prefill or a decode server."""
        self.router: Client | None = Client(router, api_key) if router else None
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._api_key, self._admin_api_key = api_key, admin_api_key

    def server_info(self) -> dict[str, Any]:
        with suppress(NoSuchRouteError):
            info = self._json(self._request("GET", "/server_info"))
            if isinstance(info, dict) and "model_path" in info:
                return info
        raise NoSuchRouteError(f"{self.url}: it is not an SGLang server; behind a router, name one of its workers")

    def servers(self) -> list["Client"]:
        """Return this server, or its workers if it is SGLang's router. They are given the same keys."""
        with suppress(NoSuchRouteError):
            self.server_info()
            return [self]
        try:
            # A router that knows of DP lists each rank of a server, as URL@RANK.
            listed = self._json(self._request("GET", "/workers"))["workers"]
            urls = sorted({re.sub(r"@\d+$", "", worker["url"]) for worker in listed})
        except (NoSuchRouteError, KeyError, TypeError):
            raise CommandError(f"{self.url}: it is neither an SGLang server nor SGLang's router") from None
        if not urls:
            raise CommandError(f"{self.url}: it is a router that has no workers")
        return [Client(url, self._api_key, self._admin_api_key) for url in urls]

    def ep_status(self, info: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """What each DP replica says under `sglang_ep`, in order."""
        states = (info or self.server_info()).get("internal_states") or [{}]
        if not all("replica" in state.get("sglang_ep", ()) for state in states):
            raise CommandError(
                f"{self.url}: it does not run an MoE model under this sglang-ep or a later one. A launch with none of "
                "our flags is plain SGLang; --enable-expert-distribution-metrics is the least that changes that"
            )
        return sorted((state["sglang_ep"] for state in states), key=itemgetter("rank", "replica"))

    def post(self, route: str) -> bytes:
        """For a control route."""
        return self._request("POST", route, control=True).content

    def set_state(self, **values: float) -> list[bool]:
        """Whether each DP replica took them."""
        response = self._request("POST", "/set_internal_state", control=True, json={"server_args": values})
        return list(self._json(response))

    def generate(self, **body: object) -> Any:
        if self.router:
            return self.router.generate(**body)
        return self._json(self._request("POST", "/generate", json=body))

    def _request(self, method: str, route: str, control: bool = False, **options: Any) -> requests.Response:
        key = (control and self._admin_api_key) or self._api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            timeouts = _TIMEOUTS_TO_ASK if method == "GET" else _TIMEOUTS
            response = requests.request(method, self.url + route, headers=headers, timeout=timeouts, **options)
        except requests.Timeout:
            raise CommandError(f"{self.url}: it did not answer {route} in time") from None
        except requests.ConnectionError:
            raise CommandError(f"{self.url}: cannot connect for {route}; is the server running?") from None
        except (requests.RequestException, ValueError) as error:
            raise CommandError(f"{self.url}: the request cannot be made ({type(error).__name__})") from None
        if control and response.status_code == 403:
            raise CommandError(
                f"{self.url}: it refuses {route} to everyone, since it was launched with no --admin-api-key"
            )
        if response.status_code in (401, 403):
            option = "--admin-api-key, or with --api-key if it has only that" if control else "--api-key"
            raise CommandError(f"{self.url}: it refused {route}; give its key with {option}")
        if not response.ok:
            raise (NoSuchRouteError if response.status_code == 404 else CommandError)(
                f"{self.url}: {route} failed with {response.status_code}: {' '.join(response.text.split())[:400]}"
            )
        return response

    def _json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise CommandError(f"{self.url}: it is not an SGLang server, since its answer is not JSON") from None


# Run a command on several servers at once. One that fails is named, and the rest are done.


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
