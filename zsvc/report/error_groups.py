"""Groups a run's errors for display."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.export.run_tables import PartReader
from zsvc.store.run import Run

MAX_SHOWN_GROUPS = 15
MAX_TRACKED_GROUPS = 10_000  # errors that would start a further group are counted together
MAX_EXAMPLES = 5
_ITEM_SPECIFIC_TEXT = r"""\S+://\S+|(^|\s)/\S+|\B'[^']*'\B|\b\d[\d.,x]*"""  # URLs, paths, quotations and numbers
_OTHER_KEY = ("", "other causes")

type GroupKey = tuple[str, str]  # the stage, and the message without its item-specific text


class ErrorExample(NamedTuple):
    id: str
    message: str


@dataclass(frozen=True)
class ErrorGroup:
    stage: str
    message: str
    count: int
    examples: list[ErrorExample]


def group_errors(run: Run) -> list[ErrorGroup]:
    """The largest groups first, then one group for all remaining errors."""
    counts: Counter[GroupKey] = Counter()
    examples: defaultdict[GroupKey, list[ErrorExample]] = defaultdict(list)
    for key, example in _iter_errors(run):
        if key not in counts and len(counts) >= MAX_TRACKED_GROUPS:
            key = _OTHER_KEY
        counts[key] += 1
        if counts[key] <= MAX_EXAMPLES:
            examples[key].append(example)

    shown_keys = [key for key, _ in counts.most_common(MAX_SHOWN_GROUPS) if key != _OTHER_KEY]
    groups = [_make_group(key, counts[key], examples[key]) for key in shown_keys]
    if other_count := counts.total() - sum(group.count for group in groups):
        other_examples = [examples[key][0] for key in examples if key not in shown_keys]
        groups.append(ErrorGroup(*_OTHER_KEY, other_count, other_examples[:MAX_EXAMPLES]))
    return groups


def _iter_errors(run: Run) -> Iterator[tuple[GroupKey, ErrorExample]]:
    for part in PartReader(run.errors()).iter_parts(["id", "uri", "stage", "message"]):
        for batch in part.to_batches(16_384):
            ids, uris, stages, messages = (column.fill_null("").to_pylist() for column in batch.columns)
            without_uris = [text.replace(uri, "…") if uri else text for text, uri in zip(messages, uris, strict=True)]
            patterns = pc.replace_substring_regex(pa.array(without_uris, pa.string()), _ITEM_SPECIFIC_TEXT, r"\1…")
            patterns = pc.utf8_slice_codeunits(patterns, 0, 200).to_pylist()
            for item_id, stage, pattern, message in zip(ids, stages, patterns, messages, strict=True):
                yield (stage, pattern), ErrorExample(item_id, message[:1000])


def _make_group(key: GroupKey, count: int, examples: list[ErrorExample]) -> ErrorGroup:
    """A group whose messages are all equal shows that message in full."""
    stage, pattern = key
    is_uniform = count == len(examples) and len({example.message for example in examples}) == 1
    return ErrorGroup(stage, examples[0].message if is_uniform else pattern, count, examples)
