"""Runs the jars that pycocoevalcap ships.

Its own wrappers write into site-packages and let one odd character shift every later caption to the wrong item.
"""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from pycocoevalcap.tokenizer import ptbtokenizer

from zsvc.errors import ZsvcError

JARS = Path(ptbtokenizer.__file__).parents[1]

# The tokeniser looks past the end of a line ("vitamin C." splits only before a word like "A"), and a quoted
# attribute in a tag may run over lines. This line between texts makes every text independent of its neighbours.
_SEPARATOR = "A \"'!"


def find_java(program: str = "java") -> str:
    if path := shutil.which(program):
        return path
    raise ZsvcError(
        f"Java is missing: there is no `{program}` to run. The PTB tokeniser and METEOR need it. "
        "Install a Java runtime, such as with `apt install default-jre-headless` or `brew install openjdk`."
    )


def run_java(arguments: Sequence[str | Path], lines: Sequence[str] = (), program: str = "java") -> list[str]:
    """Write `lines` to a Java program's standard input, and return the lines of its standard output."""
    command = [find_java(program), "-Dfile.encoding=UTF-8", "-Duser.language=en", *arguments]
    process = subprocess.run(command, input="".join(f"{line}\n" for line in lines).encode(), capture_output=True)
    if process.returncode:
        reason = " ".join(process.stderr.decode(errors="replace").splitlines()[:3])
        raise ZsvcError(f"Java exited with status {process.returncode}: {reason}")
    return [line.decode(errors="replace") for line in process.stdout.splitlines()]


class Tokenizer:
    """PTB tokenisation as pycocoevalcap does it. Results are cached, so Java starts only for new texts."""

    def __init__(self) -> None:
        self._cache: dict[str, str] = {}

    def fill_cache(self, texts: Iterable[str]) -> None:
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._cache]
        if not new_texts:
            return
        jar = JARS / "tokenizer" / ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR
        lines = run_java(
            ["-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"],
            [line for text in new_texts for line in (" ".join(text.splitlines()), _SEPARATOR)],
        )
        if len(lines) != 2 * len(new_texts):
            raise ZsvcError(
                f"The PTB tokeniser returned {len(lines)} lines for {2 * len(new_texts)}, so nothing was scored."
            )
        punctuation = set(ptbtokenizer.PUNCTUATIONS)
        for text, line in zip(new_texts, lines[::2], strict=True):
            self._cache[text] = " ".join(word for word in line.rstrip().split(" ") if word not in punctuation)

    def __call__(self, texts: Sequence[str]) -> list[str]:
        self.fill_cache(texts)
        return [self._cache[text] for text in texts]

    def tokenize_groups(self, groups: Sequence[Sequence[str]]) -> list[list[str]]:
        self.fill_cache(text for group in groups for text in group)
        return [self(group) for group in groups]
