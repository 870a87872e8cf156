"""Talk to an SGLang server."""

from typing import Any

import requests

from sglang_ep.cli.terminal import CommandError

# Seconds to connect, and to wait for an answer.
_TIMEOUTS = (10, 1800)


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def server_info(self) -> dict[str, Any]:
        info = self._json(self._request("GET", "/server_info"))
        if not isinstance(info, dict) or "model_path" not in info:
            raise CommandError(f"{self.url}: it is not an SGLang server; behind a router, name one of its workers")
        return info

    def post(self, route: str) -> None:
        self._request("POST", route)

    def generate(self, **body: object) -> Any:
        return self._json(self._request("POST", "/generate", json=body))

    def _request(self, method: str, route: str, **options: Any) -> requests.Response:
        try:
            response = requests.request(method, self.url + route, headers=self._headers, timeout=_TIMEOUTS, **options)
        except requests.Timeout:
            raise CommandError(f"{self.url}: it did not answer {route} in time") from None
        except requests.ConnectionError:
            raise CommandError(f"{self.url}: cannot connect for {route}; is the server running?") from None
        except (requests.RequestException, ValueError) as error:
            raise CommandError(f"{self.url}: the request cannot be made ({type(error).__name__})") from None
        if response.status_code in (401, 403):
            raise CommandError(f"{self.url}: it refused {route}; give its key with --api-key")
        if not response.ok:
            raise CommandError(
                f"{self.url}: {route} failed with {response.status_code}: {' '.join(response.text.split())[:200]}"
            )
        return response

    def _json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise CommandError(f"{self.url}: it is not an SGLang server, since its answer is not JSON") from None
