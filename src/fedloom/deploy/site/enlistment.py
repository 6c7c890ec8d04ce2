"""What a site remembers of the run that it is in."""

from pathlib import Path

from fedloom import codec
from fedloom.deploy.protocol import Columns, Labels, Setup
from fedloom.deploy.terms import Terms
from fedloom.messages import Record
from fedloom.storage import write_atomically


class Enlistment(Record):
    run: str
    rows: str  # a digest of the site's files, and of how they are read
    terms: Terms
    briefings: tuple[Columns, Labels, Setup]  # enough to finish the report without the server

    @staticmethod
    def read(private: Path) -> Enlistment | None:
        return codec.read(private / "enlistment") if (private / "enlistment").exists() else None

    def write(self, private: Path) -> None:
        write_atomically(private / "enlistment", codec.encode(self))
