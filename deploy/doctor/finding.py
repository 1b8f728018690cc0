"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]  # a note limits what is possible here, and breaks nothing
    subject: str
    text: str  # unless all is well, it says what to do
