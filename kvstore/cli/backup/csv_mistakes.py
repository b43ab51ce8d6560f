"""Recognises what a spreadsheet or its user adds to a table, and nobody means to store."""

import re
from decimal import Decimal

_ERROR = re.compile(
    r"#(N/A|N/V|NV|N/D|(DIV/0|REF|VALUE|NUM|NULL|SPILL|CALC|ERROR|WERT|BEZUG|ZAHL|VALEUR|¡VALOR|¡REF)!"
    r"|(NAME|NOM|¿NOMBRE)\?)|Err:5[0-9]{2}"
)
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2}")
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?totals?|sum|(gesamt|zwischen)?summe|gesamt(ergebnis)?|ergebnis"
    r"|total (général|general)|sous-total|somme|suma|totale|totaal|summa|razem|итого|合計|合计|总计",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"-?[0-9]{1,20}([.,][0-9]{1,20})?")
_FIGURE = re.compile(r"[^\w]*[0-9][0-9\W]*|=.*|")  # A number in any notation, a formula, or nothing.


def mistake_in(key: str, value: str) -> str | None:
    for cell in (key, value):
        if _ERROR.fullmatch(cell):
            return f"{cell} is the error of a spreadsheet's formula; correct that cell"
    if _ROUNDED.fullmatch(key):
        return f"the key {key} is a long number that a spreadsheet has rounded; format the column as text"
    return None


class Totals:
    """Follows the rows of a table, to tell a row of totals from a key that happens to be named `total`."""

    def __init__(self) -> None:
        self._has_rows = False
        self._sum = self._subtotal = Decimal(0)
        self._numbers = 0

    def is_total(self, key: str, value: str) -> bool:
        """Whether the row is a label such as `Total` with a figure. In lower case, it must be the sum."""
        number = Decimal(value.replace(",", ".")) if _NUMBER.fullmatch(value) else None
        if self._has_rows and _TOTAL.fullmatch(key.rstrip(": ")):
            is_sum = self._numbers > 1 and number in (self._sum, self._subtotal)
            if is_sum or (not key.islower() and _FIGURE.fullmatch(value[:100].strip())):
                self._subtotal = Decimal(0)
                return True
        self._has_rows = True
        if number is not None:
            self._sum += number
            self._subtotal += number
            self._numbers += 1
        return False
