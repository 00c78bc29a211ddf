"""`modelkiln estimate`: prints the memory that one rank needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from modelkiln.cli import options
from modelkiln.cli.estimate_options import EstimateOptions
from modelkiln.cli.options import DtypeOption, JsonOption, ServerOptions, SizeOption, SpecArgument, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_json, print_line, reporting_failure
from modelkiln.estimate import PARTS, BlockMemory, Estimate, MemoryUse
from modelkiln.text import TIMES, format_bytes, plural, printable

_Row = tuple[str, str, tuple[int, ...]]
"""A block's indented name, its type and its parts."""


def estimate(
    spec: SpecArgument,
    source: SpecOptions,
    step: EstimateOptions,
    server: ServerOptions,
    size: SizeOption = None,
    dtype: DtypeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the memory that one rank needs to train a model, or to run it. No weights are read or made.

    Give every symbol of the inputs a --size. The batch is that of one rank, and of one microbatch.
    """
    sizes, arguments = options.parse_sizes(size), step.arguments()
    with reporting_failure(spec, as_json), server.connect() as kiln:
        result = kiln.estimate(options.read_spec(spec), sizes=sizes, dtype=dtype, **arguments, **source.arguments())
    print_diagnostics(result.report.diagnostics)
    if as_json:
        print_json({"file": spec, "ok": True, **result.to_dict()})
        return
    setting = ", ".join(f"{name}={value}" for name, value in (sizes | arguments["mesh"]).items())
    title = f"{result.report.name or spec}: {plural(result.report.parameter_count, 'parameter')}"
    is_pipeline = arguments["mesh"].get("pp", 1) > 1
    sections = [
        [f"{title}; one rank at {setting}" if setting else title],
        _totals(result, is_pipeline),
        _blocks(result.blocks, is_pipeline),
        _verdicts(result, step.memory, arguments["memory"]),
        result.assumptions,
    ]
    for line in [line for section in sections if section for line in ("", *section)][1:]:
        print_line(line)


def _totals(result: Estimate, is_pipeline: bool) -> list[str]:
    uses = result.training, result.inference
    rows = [
        ["", "training", "inference"],
        *([label, *(_bytes(getattr(use, name)) for use in uses)] for name, label in PARTS.items()),
        ["peak", *(_bytes(use.peak_bytes) for use in uses)],
        ["  during", *(use.peak_phase for use in uses)],
    ]
    if is_pipeline:
        rows.append(["  on stage", *(str(use.stage) for use in uses)])
    return _table(rows, text_columns=1)


def _blocks(blocks: Sequence[BlockMemory], is_pipeline: bool) -> list[str]:
    within: dict[str, list[BlockMemory]] = defaultdict(list)
    for block in blocks:
        within[block.parent].append(block)
    rows = [[name, kind, *map(_bytes, parts)] for name, kind, parts in _rows(within, "") if any(parts)]
    table = _table([["block", "type", *PARTS.values()], *rows], text_columns=2)
    return [
        "In training, over all stages, for one microbatch:" if is_pipeline else "In training, for one microbatch:",
        *table,
    ]


def _rows(within: dict[str, list[BlockMemory]], parent: str) -> Iterator[_Row]:
    """Neighbouring copies that are equal share a row, which has their sums. The rows under it are those of one copy."""

    def name(block: BlockMemory) -> str:
        return block.path.removeprefix(f"{parent}.") if parent else block.path

    def likeness(block: BlockMemory) -> tuple[str, str, tuple[int, ...], list[_Row]]:
        return "" if name(block).isdecimal() else block.path, block.type, block.parts, list(_rows(within, block.path))

    for (_, kind, parts, contents), equal in groupby(within.get(parent, ()), likeness):
        names = list(map(name, equal))
        label = names[0] if len(names) == 1 else f"{names[0]}..{names[-1]} {TIMES}{len(names)}"
        yield label, kind, tuple(part * len(names) for part in parts)
        yield from ((f"  {inner}", *rest) for inner, *rest in contents)  # type: ignore[misc]


def _verdicts(result: Estimate, typed: str | None, memory_bytes: int | None) -> list[str]:
    if memory_bytes is None:
        return []
    # Figures are in decimal units, and a device's memory is usually given in binary ones.
    memory = f"{typed} ({format_bytes(memory_bytes)})" if "i" in str(typed).lower() else format_bytes(memory_bytes)
    uses = {"Training": result.training, "Inference": result.inference}
    return [
        f"{label} {'fits' if use.fits else 'does not fit'} in {memory}.{_largest_batch(use, result.batch_symbol)}"
        for label, use in uses.items()
    ]


def _largest_batch(use: MemoryUse, symbol: str) -> str:
    if use.largest_batch is None:
        return ""
    return f" The largest batch that fits is {symbol}={use.largest_batch}." if use.largest_batch else " No batch fits."


def _bytes(count: int) -> str:
    return format_bytes(count) if count else "-"


def _table(rows: list[list[str]], text_columns: int) -> list[str]:
    """The first columns hold text, and the others figures, which are aligned at the right."""
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        shown = list(map(printable, cells))
        width = max(map(len, shown))
        columns.append([cell.ljust(width) if index < text_columns else cell.rjust(width) for cell in shown])
    return ["  ".join(row) for row in zip(*columns, strict=True)]
