"""A store that shows its main table when it is printed, or is the last line of a notebook's cell."""

from html import escape

from sweep.analyses.answer import TITLE, Answer
from sweep.analyses.formats import to_display
from sweep.store.reader import Store
from sweep.terminal import table

_MOST_ROWS = 24


class ShownStore(Store):
    """The store that `sweep.open` gives."""

    def __repr__(self) -> str:
        header, rows, more = self._main_table()
        return "\n".join([f"{TITLE}:", table(header, rows), *more])

    def _repr_html_(self) -> str:
        header, rows, more = self._main_table()
        lines = [
            "".join(f"<{tag}>{escape(text)}</{tag}>" for text in row)
            for tag, row in (("th", header), *(("td", row) for row in rows))
        ]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<table><caption>{TITLE}</caption>{body}</table>{''.join(more)}"

    def _main_table(self) -> tuple[list[str], list[tuple[str, ...]], list[str]]:
        whole = Answer(self).table
        shown = to_display((whole if len(self.jobs) > 1 else whole.drop("job")).head(_MOST_ROWS))
        hidden = len(whole) - len(shown)
        return shown.columns, shown.rows(), [f"and {hidden:,} more rows, which the report has"] * bool(hidden)
