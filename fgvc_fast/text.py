"""Class and file names, made safe for the places that would otherwise act on them."""

import re

# Control characters, changes of writing direction, and the undecodable bytes of a file name.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` on one line, with backslash escapes for whatever a terminal would obey or could not show."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def spreadsheet_cell(text: object) -> str:
    """`printable(text)`, after an apostrophe if a spreadsheet would take it for a formula."""
    cell = printable(text)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
