"""Markdown tables, printed a row at a time since each takes a while."""


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *("---:" for _ in cells[1:]))


def starred(text: str, is_met: bool) -> str:
    return text if is_met else f"{text} *"
