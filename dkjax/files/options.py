"""What a user can tell the table reader."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """Settles what a file leaves ambiguous. Each field is the command-line option of the same name."""

    decimal: str | None = None
    """The decimal mark, "." or ",". By default the numbers have to show it."""
    names: tuple[str, ...] = ()
    """The column names of a file that has no header."""
    sheet: str | None = None
    """The worksheet to read. By default, the one that names the columns asked for."""
    encoding: str | None = None
    """The encoding of a text file that is not UTF-8, UTF-16 or Windows-1252."""
    missing: tuple[str, ...] = ()
    """More spellings of a missing value."""
    not_missing: tuple[float, ...] = ()
    """Real values that look like codes for a missing value."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, whatever they hold."""
    drop: tuple[str, ...] = ()
    """Columns to leave out."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
