"""Encodings and size limits of configuration files."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from zsvc import ZsvcError, load_settings
from zsvc.settings.load import parse_assignment, read_config
from zsvc.settings.parsing import MAX_DEPTH, parse_json, parse_yaml


def make_alias_chain(template, level_count):
    """Each level is `template` with `ALIAS` replaced by an alias of the level before."""
    levels = [f"k{i}: &a{i} " + template.replace("ALIAS", f"*a{i - 1}") for i in range(1, level_count)]
    return "\n".join(["k0: &a0 {key: value}", *levels])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_accents_survive_each_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_text('{"prompts": ["Un café à 5 €, d’été"]}\r\n', encoding=encoding)
    assert load_settings("paper", tmp_path / name).prompts == ("Un café à 5 €, d’été",)


REFUSED_FILES = {
    "lists.json": ("[" * 500_000, "32 levels"),
    "objects.json": ('{"a":' * 33 + "1" + "}" * 33, "32 levels"),
    "lists.yaml": ("a: " + "[" * 500_000, "32 levels"),
    "blocks.yaml": ("- " * 500_000, "32 levels"),
    "deep_aliases.yaml": (make_alias_chain("[ALIAS]", 100), "32 levels"),
    "aliases.yaml": (make_alias_chain("[ALIAS, ALIAS, ALIAS, ALIAS]", 25), "20,000 keys and values"),
    "merges.yaml": (make_alias_chain("{<<: [ALIAS, ALIAS, ALIAS, ALIAS]}", 14), "20,000 keys and values"),
    "long_text.yaml": (f"a: &a {'x' * 2000}\nb: [{'*a, ' * 1000}]", "1,048,576 characters"),
    "cycle.yaml": ("a: &a [*a]", r"alias \*a"),
    "large.yaml": ("#" * (2**20 + 1), "1,048,576 bytes"),
    "python_tag.yaml": ("a: !!python/tuple [1]", "line 1"),
    "nul.yaml": ("a: \0", "cannot be read"),
    "truncated.json": ('{"a":\n[', "line 2"),
}


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_a_refused_file_is_named_with_the_limit(tmp_path, name):
    text, message = REFUSED_FILES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ZsvcError, match=f"{name} .*{message}"):
        read_config(tmp_path / name)


def test_assignments_have_the_same_limits():
    with pytest.raises(ZsvcError, match="32 levels"):
        parse_assignment("prompts=" + "[" * 10_000)


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
def test_the_depth_limit_is_exact(parse):
    text = "[" * MAX_DEPTH + '"a"' + "]" * MAX_DEPTH
    assert parse(text) == json.loads(text)
    with pytest.raises(ValueError, match="levels deep"):
        parse(f"[{text}]")


def test_aliases_and_merges_within_the_limits_are_expanded():
    document = parse_yaml("a: &a {x: 1, y: 2}\nnested: {b: &b {<<: *a, x: 010}}\nc: {<<: *b, y: off}")
    assert document["c"] == {"x": "010", "y": "off"}


documents = st.recursive(
    st.none() | st.text(max_size=5),
    lambda children: st.lists(children) | st.dictionaries(st.text(max_size=3), children),
    max_leaves=10,
)


@given(documents)
@settings(derandomize=True, max_examples=50, deadline=None)
def test_a_document_of_text_survives_yaml_and_json(document):
    repeated = [document, document]  # dumped with an alias
    assert parse_yaml(yaml.safe_dump(repeated)) == parse_json(json.dumps(repeated)) == repeated


def test_a_message_has_no_credentials(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\n  bank: s3://user:hunter2@bucket/bank")
    for url in (tmp_path / "c.yaml", "memory://user:hunter2@host/missing.yaml"):
        with pytest.raises(ZsvcError) as error:
            read_config(url)
        assert "hunter2" not in str(error.value)
