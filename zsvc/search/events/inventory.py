"""Expands the event inventory in `data/inventory/`. docs/method.md describes its syntax."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from itertools import product

DATA_DIRECTORY = resources.files("zsvc.search.events") / "data"

# A template's `@name` stands for each of these subjects. Only the first is embedded: see `Event.anchor`.
SUBJECTS = {
    "person": ("a person", "a man", "a woman", "a boy", "a girl"),
    "adult": ("a person", "a man", "a woman"),
    "cook": ("a person", "a man", "a woman", "a chef"),
    "man": ("a man", "a person", "a boy", "a woman"),
    "woman": ("a woman", "a girl", "a person"),
    "child": ("a child", "a boy", "a girl", "a little boy", "a little girl"),
    "pair": ("two people", "two men", "two women", "a man and a woman"),
    "people": ("people", "a group of people", "men", "women", "children"),
    "anyone": ("a person", "a man", "a woman", "a boy", "a girl", "people", "a group of people"),
}
ALL_SUBJECTS = tuple(dict.fromkeys(subject for subjects in SUBJECTS.values() for subject in subjects))
_PLURAL_SUBJECTS = {*SUBJECTS["pair"], *SUBJECTS["people"]}
_CHOICES = re.compile(r"\{([^{}]*)\}")
_HEADING = re.compile(r"# (?P<name>[^\[]+?)(?: \[(?P<medium>video|photo)\])?")


@dataclass(frozen=True)
class Event:
    text: str  # in lower case, without a full stop
    subject: str  # one of ALL_SUBJECTS, or empty
    anchor: str  # the same sentence with the first of its subjects, whose embedding it shares but for an offset
    anchor_subject: str
    general_text: str  # with each choice replaced by its general option


@dataclass
class Topic:
    name: str
    medium: str | None  # "video" or "photo" when it suits only that
    summaries: list[list[Event]] = field(default_factory=list)  # each with all of its subjects
    events: list[Event] = field(default_factory=list)

    def list_summaries(self, subject: str) -> list[str]:
        """Each summary with `subject` if it can have that one, else with its first subject."""
        return [
            next((event for event in variants if event.subject == subject), variants[0]).text
            for variants in self.summaries
        ]


@cache
def load_topics() -> list[Topic]:
    paths = sorted((DATA_DIRECTORY / "inventory").iterdir(), key=lambda path: path.name)
    return [topic for path in paths for topic in parse_topics(path.read_text("utf-8"))]


def parse_topics(text: str) -> list[Topic]:
    topics: list[Topic] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if heading := _HEADING.fullmatch(line):
            topics.append(Topic(heading["name"], heading["medium"]))
            continue
        for variants in expand_template(line.removeprefix("= ")):
            topics[-1].events += variants
            if line.startswith("= "):
                topics[-1].summaries.append(variants)
    return topics


def expand_template(template: str) -> Iterator[list[Event]]:
    """For each combination of the template's choices, one event for each of its subjects."""
    subjects: tuple[str, ...] = ("",)
    if template.startswith("@"):
        name, template = template[1:].split(" ", 1)
        subjects = SUBJECTS[name]
    slots = [_parse_slot(part) if index % 2 else [(part, part)] for index, part in enumerate(_CHOICES.split(template))]
    for choices in product(*slots):
        specific, general = (" ".join("".join(parts).split()) for parts in zip(*choices, strict=True))
        anchor = add_subject(subjects[0], specific)
        yield [
            Event(add_subject(subject, specific), subject, anchor, subjects[0], add_subject(subject, general))
            for subject in subjects
        ]


def _parse_slot(text: str) -> list[tuple[str, str]]:
    """Each option with its general option: the one marked `*`, else the empty one (`-`), else itself."""
    options = ["*" if option == "-" else option for option in text.split(", ")]
    general = next((option[1:] for option in options if option.startswith("*")), None)
    return [(option.lstrip("*"), option if general is None else general) for option in options]


def add_subject(subject: str, predicate: str) -> str:
    """The sentence, with its auxiliary verb and possessive pronouns in agreement with `subject`."""
    if not subject:
        return predicate
    if subject in _PLURAL_SUBJECTS:
        predicate = re.sub(r"^is\b", "are", predicate)
    if "his " in predicate or "her " in predicate:
        pronoun = {"man": "his", "boy": "his", "woman": "her", "girl": "her"}.get(subject.split()[-1], "their")
        predicate = re.sub(r"\b(his|her)\b", "their" if subject in _PLURAL_SUBJECTS else pronoun, predicate)
    return f"{subject} {predicate}"


def generalize_subject(event: Event) -> str:
    """The sentence with "a person", "two people" or "people" as its subject."""
    if not event.subject:
        return event.text
    group = next((SUBJECTS[name] for name in ("pair", "people") if event.subject in SUBJECTS[name]), SUBJECTS["adult"])
    return add_subject(group[0], event.text.removeprefix(f"{event.subject} "))


@cache
def compute_revision() -> str:
    """A digest of the inventory and the nouns. A run resumes only with the same one."""
    content = repr((load_topics(), load_nouns()))
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()[:40]}"


@cache
def load_nouns() -> dict[str, list[str]]:
    """The word prior's noun phrases, by their general phrase."""
    lines = (DATA_DIRECTORY / "nouns.txt").read_text("utf-8").splitlines()
    pairs = (line.split(": ") for line in lines if line and not line.startswith("#"))
    return {general: phrases.split(", ") for general, phrases in pairs}
