"""DynamoDB's numbers: exact decimals of up to 38 digits."""

import re
from decimal import Context, Decimal

from kvstore.model.problems import BadRequest

DIGITS_MAX = 38
MAGNITUDE_MIN, MAGNITUDE_MAX = -130, 125  # Powers of ten, of the first digit.
SIZE_MAX = 21

_EXACT = Context(prec=MAGNITUDE_MAX - MAGNITUDE_MIN + 2 * DIGITS_MAX)  # No sum of two numbers is rounded.
_NUMBER = re.compile(r"([+-]?)(?=\.?[0-9])([0-9]*+)(?:\.([0-9]*+))?(?:[eE]([+-]?[0-9]{1,10}))?")
_OVERFLOW = "Number overflow. Attempting to store a number with magnitude larger than supported range"
_ZERO = Decimal(0)
_NEGATIVE, _NAUGHT, _POSITIVE = b"\x01", b"\x02", b"\x03"
_COMPLEMENT = bytes.maketrans(b"0123456789", b"9876543210")


def number_from(text: str) -> Decimal:
    """The number in its one form, which has no trailing zeros."""
    if not (found := _NUMBER.fullmatch(text)):
        raise BadRequest(f"The parameter cannot be converted to a numeric value: {text[:100]}")
    sign, whole, fraction, power = found.groups("")
    padded = (whole + fraction).lstrip("0")
    if not (digits := padded.rstrip("0")):
        return _ZERO
    exponent = int(power or 0) - len(fraction) + len(padded) - len(digits)
    if len(digits) > DIGITS_MAX:
        raise BadRequest("Attempting to store more than 38 significant digits in a Number")
    if (magnitude := exponent + len(digits) - 1) > MAGNITUDE_MAX:
        raise BadRequest(_OVERFLOW)
    if magnitude < MAGNITUDE_MIN:
        raise BadRequest(
            "Number underflow. Attempting to store a number with magnitude smaller than supported range"
        )
    return Decimal(f"{sign}{digits}e{exponent}")


def text_of(number: Decimal) -> str:
    return f"{number:f}"


def added(a: Decimal, b: Decimal) -> Decimal:
    if len((total := _EXACT.add(a, b).normalize(_EXACT)).as_tuple().digits) > DIGITS_MAX:
        raise BadRequest(_OVERFLOW)  # DynamoDB has these words for too many digits too.
    return number_from(str(total))


def size_of_number(number: Decimal) -> int:
    """A byte for each pair of digits, counted from the decimal point, one more, and one for a minus."""
    if not number:
        return 1
    first = number.adjusted()
    last = first - len(number.as_tuple().digits) + 1
    return min(SIZE_MAX, first // 2 - last // 2 + 2 + (number < 0))


def sortable(number: Decimal) -> bytes:
    """Bytes that sort as the numbers do."""
    if not number:
        return _NAUGHT
    magnitude = number.adjusted() - MAGNITUDE_MIN
    digits = "".join(map(str, number.as_tuple().digits)).encode()
    if number > 0:
        return _POSITIVE + bytes([magnitude]) + digits
    return _NEGATIVE + bytes([255 - magnitude]) + digits.translate(_COMPLEMENT) + b"~"  # So -1.5 < -1.
