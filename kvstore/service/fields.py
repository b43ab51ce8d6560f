"""Types of fields that state their limits for the API's description."""

from typing import Annotated

from msgspec import Meta

from kvstore.model.limits import KEY_BYTES_MAX, LABEL_LENGTH_MAX


def stated(description: str = "", **schema: object) -> Meta:
    """Decoding does not enforce these: a later check names the cause, and fails only the one operation."""
    return Meta(description=description or None, extra_json_schema=schema)


_KEY_RULE = f"1 to {KEY_BYTES_MAX} bytes of UTF-8 with no control character, and not `.` or `..`."
Key = Annotated[str, stated(_KEY_RULE, minLength=1, maxLength=KEY_BYTES_MAX)]
Label = Annotated[str, stated(maxLength=LABEL_LENGTH_MAX, pattern="^[ -~]*$")]
