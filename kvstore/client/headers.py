"""The headers that go with every request of a client."""

from collections.abc import Callable, Mapping

from kvstore.system.release import VERSION

Token = str | Callable[[], str]
CommonHeaders = Callable[[], Mapping[str, bytes]]

_ANONYMOUS = {"User-Agent": f"kvstore/{VERSION}".encode(), "Accept-Encoding": b"identity"}


def common_headers(token: Token | None) -> CommonHeaders:
    """A token that is a function is asked for before each request, so that it can be rotated."""
    if callable(token):
        _with_token(token())  # A bad one is refused at once.
        return lambda: _with_token(token())
    headers = _ANONYMOUS if token is None else _with_token(token)
    return lambda: headers


def _with_token(token: str) -> dict[str, bytes]:
    if not (token.strip() and token.strip().isprintable()):
        raise ValueError("the token must be one line of printable text")
    return _ANONYMOUS | {"Authorization": f"Bearer {token.strip()}".encode()}
